"""What the job's source says of where a value comes from. It goes by names, so it errs wide."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from functools import cache

from trainworthy.agent.events import Frame

_COLLECTS = ("append", "extend", "add", "update", "insert", "setdefault", "write", "add_batch")
_JOINS = ("append", "cat", "concat", "concatenate", "hstack", "vstack")
_OF_TRAINING = ("backward", "zero_grad", "train", "eval")  # methods
_TRAINED = re.compile(r"model|net$|policy|loss$|optim|^opt$|sched|scaler|params|state$")


@cache
def _parsed(file: str) -> ast.AST:
    try:
        with open(file, "rb") as source:
            return ast.parse(source.read())
    except (OSError, SyntaxError, ValueError):  # the job wrote it itself, inside the sandbox
        return ast.Module([], [])


def end_of_function(frame: Frame) -> int | None:
    functions = (n for n in ast.walk(_parsed(frame.file)) if isinstance(n, ast.FunctionDef))
    ends = (node.end_lineno or 0 for node in functions if node.lineno <= frame.line)
    return min((end for end in ends if end >= frame.line), default=None)


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def name_of(node: ast.AST) -> str:
    while isinstance(node, ast.Subscript):
        node = node.value
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    return set(map(name_of, walk(nodes))) - {"", "self"}


def branch_at(frame: Frame) -> list[ast.stmt]:
    """The body of the `if` whose test is on this line."""
    for node in ast.walk(_parsed(frame.file)):
        if isinstance(node, ast.If) and node.lineno <= frame.line <= (node.test.end_lineno or 0):
            return node.body
    return []


def assigned_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {name_of(n) for n in walk(nodes) if isinstance(getattr(n, "ctx", None), ast.Store)}


def _run_by(loop: Frame) -> Iterator[ast.AST]:
    """A loop's nodes, and those of the functions of its file that it calls."""
    nodes = list(ast.walk(_parsed(loop.file)))
    loops = [n for n in nodes if isinstance(n, ast.For | ast.While) and n.lineno == loop.line]
    called = _names(loops)
    functions = [n for n in nodes if isinstance(n, ast.FunctionDef) and n.name in called]
    return walk([*loops, *functions])


def collected_in(loop: Frame, by_index: bool = True) -> Iterator[str]:
    """What a loop adds to in each round, `by_index` too as in `losses[step] = loss`."""
    nodes = list(_run_by(loop))
    if not nodes:  # a comprehension
        yield from assigned_in(_statements_at(loop))
    for node in nodes:
        if isinstance(node, ast.AugAssign):
            yield name_of(node.target)
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            if by_index and not isinstance(node.slice, ast.Constant):
                yield name_of(node)
        elif isinstance(node, ast.Call) and name_of(node.func) in _COLLECTS:
            yield name_of(getattr(node.func, "value", node))
        elif isinstance(node, ast.Assign):  # `losses = np.append(losses, loss)`
            is_joined = isinstance(node.value, ast.Call) and name_of(node.value.func) in _JOINS
            yield from assigned_in(node.targets) & _names([node.value]) if is_joined else ()


def acted_on_in(loop: Frame) -> Iterator[str]:
    """The objects that a loop may fill or empty through a method, the model's own parts aside."""
    nodes = list(_run_by(loop))
    for_effect = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            owner = name_of(node.func.value)
            is_trained = _TRAINED.search(owner) or node.func.attr in _OF_TRAINING
            if (node in for_effect or "pop" in node.func.attr) and not is_trained:
                yield owner


def computed_in(loop: Frame) -> Iterator[str]:
    """The models that a loop calls, and the losses that it gets."""
    for node in _run_by(loop):
        if isinstance(node, ast.Call | ast.Assign):
            names = _names([node.func]) if isinstance(node, ast.Call) else assigned_in(node.targets)
            yield from filter(_TRAINED.search, names)


def imported_in(frames: list[Frame]) -> set[str]:
    nodes = walk(_parsed(frame.file) for frame in frames if frame.is_users)
    return {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}


def is_in_else_of_loop(frame: Frame, test: Frame) -> bool:
    """Whether a line runs only if the loop around this test never breaks."""
    return frame.file == test.file and any(
        node.lineno < test.line < node.orelse[0].lineno <= frame.line <= (node.end_lineno or 0)
        for node in ast.walk(_parsed(frame.file))
        if isinstance(node, ast.For | ast.While) and node.orelse
    )


def is_caught_in_loop(frame: Frame) -> bool:
    """Whether a line is in a `try` inside a loop, which goes on after any error."""
    loops = (n for n in ast.walk(_parsed(frame.file)) if isinstance(n, ast.For | ast.While))
    return any(
        not re.search("Stop|Keyboard|raise", ast.unparse(handler))
        for node in walk(loops)
        if isinstance(node, ast.Try)
        and node.lineno <= frame.line <= (node.body[-1].end_lineno or 0)
        for handler in node.handlers
    )


def _statements_at(frame: Frame) -> list[ast.AST]:
    """The statement on a line, and the test of an `if` that leads straight to its raise or exit."""
    found: list[ast.AST] = []
    for node in ast.walk(_parsed(frame.file)):
        if isinstance(node, ast.stmt) and node.lineno <= frame.line <= (node.end_lineno or 0):
            if not hasattr(node, "body"):
                found.append(node)
            elif isinstance(node, ast.If) and any(map(_is_giving_up, node.body)):
                found.append(node.test)
    return found


def sets_an_item(frames: list[Frame]) -> bool:
    """Whether the innermost statement of the user's is like `losses[step] = loss`."""
    lines = [node for frame in frames if frame.is_users for node in _statements_at(frame)][-1:]
    return any(isinstance(n, ast.Assign) and isinstance(n.targets[0], ast.Subscript) for n in lines)


def _is_giving_up(line: ast.stmt) -> bool:
    return isinstance(line, ast.Raise) or (isinstance(line, ast.Expr) and "exit" in _names([line]))


def used_at(frames: list[Frame], depth: int = 1) -> set[str]:
    """The names in the innermost statements of the user's."""
    innermost = [frame for frame in frames if frame.is_users][-depth:]
    return _names(node for frame in innermost for node in _statements_at(frame))


def derived_from(seeds: set[str], frames: list[Frame]) -> set[str]:
    """The names that values flow into from these, through assignments, calls and returns."""
    files = {frame.file for frame in frames if frame.is_users}
    nodes = [node for file in files for node in ast.walk(_parsed(file))]
    functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
    flows: list[tuple[set[str], set[str]]] = []
    for node in nodes:
        if isinstance(node, ast.Assign):
            flows.append((_names([node.value]), assigned_in(node.targets)))
        elif isinstance(node, ast.FunctionDef):
            flows.append(
                (_names(n for n in ast.walk(node) if isinstance(n, ast.Return)), {node.name})
            )
        elif isinstance(node, ast.Call) and (function := functions.get(name_of(node.func))):
            parameters = [
                parameter.arg for parameter in function.args.args if parameter.arg != "self"
            ]
            flows += [(_names([a]), {p}) for a, p in zip(node.args, parameters, strict=False)]
    derived = set(seeds) - {""}
    while more := {n for sources, targets in flows if sources & derived for n in targets} - derived:
        derived |= more
    return derived
