"""Rewriting a module's loops, comparisons and counters to call the probes. Line numbers stay."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Collection, Iterator
from typing import Any, Literal

from ..events import Frame
from . import early_stops, records, timers
from .sites import SITES, Site
from .syntax import last_name, names_in

# Model, optimizer and dataset code: compilers read it, and it holds no training loop.
_LEFT_ALONE = frozenset({"forward", "backward", "__getitem__", "__getitems__", "generate"})
# A function given to one of these is compiled from its bytecode, or hashed for a cache.
_READS_CODE = re.compile(r"n?jit|compile|script\w*|(gu)?vectorize|map|filter|from_generator|remote")
_TRAINS = re.compile(r"backward|step|update|train|learn|optimi[sz]e")
_OPTIMIZER = re.compile(r"(^|_)opt(im\w*)?($|_)")
_GENERATES = re.compile(r"generat|sampl|decod|rollout", re.IGNORECASE)
_COUNTS = re.compile(r"step|iter|token", re.IGNORECASE)
_PROGRESS = re.compile(r"epoch|step|iter", re.IGNORECASE)
_EVALUATES = re.compile(r"(^|_)(eval|valid|test|accuracy)", re.IGNORECASE)
_NUMERIC_TESTS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq, ast.In, ast.NotIn)


def rewrite(tree: ast.Module, path: str, is_users: bool, only: Collection[str] = ()) -> ast.Module:
    """Rewrite the whole module in place, or `only` the functions of these names."""
    rewriter = _Rewriter(path, is_users)
    functions = (node for node in _definitions(tree) if node.name in only)
    for root in list(functions) if only else [tree]:
        rewriter.survey(root)
        rewriter.visit(root)
        ast.fix_missing_locations(root)
    return tree


def _definitions(scope: ast.Module | ast.ClassDef) -> Iterator[ast.FunctionDef]:
    for node in scope.body:
        if isinstance(node, ast.FunctionDef):
            yield node
        elif isinstance(node, ast.ClassDef):
            yield from _definitions(node)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, path: str, is_users: bool) -> None:
        self._path = path
        self._is_users = is_users
        self._function = "<module>"
        self._loops: list[ast.For | ast.While] = []
        self._ends: Literal["loop", "job", None] = None
        self._in_test = False
        self._compared: set[str] = set()
        self._read_by_others: set[str] = set()
        self._records: dict[ast.Compare, bool] = {}
        self._timers: set[ast.Compare] = set()
        self._count = 0

    def survey(self, root: ast.AST) -> None:
        for node in ast.walk(root):
            if isinstance(node, ast.Compare):
                self._compared |= names_in(node)
            elif isinstance(node, ast.Call) and _READS_CODE.fullmatch(last_name(node.func)):
                given = [*node.args, *(keyword.value for keyword in node.keywords)]
                self._read_by_others |= {n.id for n in given if isinstance(n, ast.Name)}

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        if not any(last_name(base).endswith("Optimizer") for base in node.bases):
            for member in node.body:
                if isinstance(member, ast.FunctionDef | ast.ClassDef):
                    self.visit(member)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        decorators = {name for decorator in node.decorator_list for name in names_in(decorator)}
        is_compiled = any(map(_READS_CODE.fullmatch, decorators))
        if is_compiled or node.name in _LEFT_ALONE or node.name in self._read_by_others:
            return node
        outer = self._function, self._loops
        self._function, self._loops = node.name, []
        node.body = self._block(node.body)
        self._function, self._loops = outer
        return node

    def _leave(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_SetComp = visit_DictComp = visit_JoinedStr = _leave

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> ast.AST:
        """`sum(train_step(batch) for batch in loader)`."""
        if self._is_users and any(map(_TRAINS.search, _calls_in(node.elt))):
            for loop in (loop for loop in node.generators if not loop.is_async):
                site = self._site(node, end_line=node.end_lineno or node.lineno, may_train=True)
                loop.iter = _call("for", loop.iter, site, loop.iter)
        elif isinstance(node.elt, ast.Compare) and "epoch" in names_in(node.elt):
            node.elt = self.visit(node.elt)  # `any(epoch == n for n in milestones)`
        return node

    visit_GeneratorExp = visit_ListComp

    def visit_For(self, node: ast.For) -> ast.AST:
        site = self._loop_site(node)
        node.iter = self.visit(node.iter)
        self._visit_bodies(node)
        if site:
            node.iter = _call("for", node.iter, site, node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        site = self._loop_site(node)
        if site and isinstance(node.test, ast.Name | ast.Attribute):  # `while steps_left:`
            test = self._site(node, name="NotEq", ends="loop")
            operand = self._watch_operand(node.test)
            node.test = _call("against", node.test, test, operand, ast.Constant(0))
        else:
            node.test = self._test(node.test, "loop")
        self._visit_bodies(node)
        if not site or node.orelse:
            return node
        leave = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
        body = [ast.copy_location(leave, node.test), *node.body]
        loop = ast.For(ast.Tuple([], ast.Store()), _call("while", node.test, site), body, [])
        return ast.copy_location(loop, node)

    def visit_If(self, node: ast.If) -> ast.AST:
        ends: Literal["loop", "job", None] = None
        if self._loops and any(isinstance(line, ast.Break | ast.Return) for line in node.body):
            target = getattr(self._loops[-1], "target", None)
            ends = "loop" if target and names_in(target) & names_in(node.test) else "job"
        if self._is_users:
            self._records.update(records.tests_in_if(node))
            self._timers.update(set(timers.tests_in_if(node)) - self._records.keys())
        is_early_stop = self._is_users and ends == "job" and early_stops.is_early_stop(node)
        node.test = self._test(node.test, ends)
        node.body, node.orelse = self._block(node.body), self._block(node.orelse)
        if is_early_stop:
            site = self._site(node)
            early_stops.unreached.add(ast.literal_eval(site))
            node.body.insert(0, _statement("stopping", node, site))
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        operands = [node.left, *node.comparators]
        if not all(isinstance(op, _NUMERIC_TESTS) for op in node.ops) or any(
            map(_is_text, operands)
        ):
            return node
        if _is_modulo(node.left) and isinstance(node.ops[0], ast.Eq | ast.NotEq):
            other = node.comparators[0]
            remainder = getattr(other, "value", 0) if _is_integer(other) else None
            node.left = self._modulo(node.left, remainder)
            return node
        if all(_is_operation(operand, ast.FloorDiv) for operand in operands):
            operands[0] = self._modulo(node.left, 0)  # `step // n > (step - 1) // n`
        operands = [self.visit(operand) for operand in operands]
        if self._ends and self._is_users:
            operands = list(map(self._watch_operand, operands))
        is_timer = node in self._timers
        for index, op in enumerate(node.ops):
            site = self._site(node, name=type(op).__name__, ends=self._ends, is_timer=is_timer)
            operands[index] = _call("left", operands[index], site, operands[index])
            operands[index + 1] = _call("right", operands[index + 1], site, operands[index + 1])
        node.left, *node.comparators = operands
        if node in self._records:
            return _call("record", node, site, node, ast.Constant(self._records[node]))
        return _call("timer", node, site, node) if is_timer else node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        self.generic_visit(node)
        patterns = (part for case in node.cases for part in ast.walk(case.pattern))
        values = [p.value for p in patterns if isinstance(p, ast.MatchValue)]
        if numbers := list(filter(_is_integer, values)):
            node.subject = self._member(node.subject, ast.Tuple(numbers, ast.Load()))
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        self.generic_visit(node)
        catches_all = node.type is None or names_in(node.type) & {"Exception", "BaseException"}
        if self._is_users and catches_all and not isinstance(node.body[-1], ast.Raise):
            node.body.insert(0, _statement("caught", node, self._site(node)))
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        return (
            self._modulo(node, 0)
            if self._in_test and _is_modulo(node)
            else self.generic_visit(node)
        )

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = last_name(node.func)
        if _READS_CODE.fullmatch(name):
            return node
        self.generic_visit(node)
        if name == "next" and node.args and not isinstance(node.args[0], ast.Starred):
            node.args[0] = _call("next", node, self._site(node), node.args[0])
        elif name == "get" and node.args and _PROGRESS.search(last_name(node.args[0])):
            table = getattr(node.func, "value", node)  # `rates.get(epoch)`
            if _is_plain(table):
                node.args[0] = self._member(node.args[0], copy.deepcopy(table))
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        name = last_name(node.target)
        is_counter = _is_integer(node.value) or name in self._compared or _COUNTS.search(name)
        self.generic_visit(node)
        if isinstance(node.op, ast.Add | ast.Sub) and is_counter:
            return [node, *self._watch(node.target, node)]
        return node

    def visit_Assign(self, node: ast.Assign) -> Any:
        """`step = step + 1`, and JAX's `state, loss = train_step(state, batch)`."""
        target, used = node.targets[0], names_in(node.value)
        targets = target.elts if isinstance(target, ast.Tuple) else [target]
        more = self._watch_step(node)
        if self._is_users:
            self._records.update(records.tests_in_assignment(node))
        if _is_modulo(node.value) and last_name(target) in self._compared:
            node.value = self._modulo(node.value, 0)  # `phase = step % n`, and then `phase == 0`
        is_count = isinstance(node.value, ast.BinOp) and _is_integer(node.value.right)
        if self._loops or is_count or _TRAINS.search(self._function):
            fed_back = (part for part in targets if last_name(part) in used)
            more += [line for part in fed_back for line in self._watch(part, node)]
        return [*self._watch_evaluation(node), self.generic_visit(node), *more]

    def visit_Expr(self, node: ast.Expr) -> Any:
        more = self._watch_step(node)
        method = node.value.func if isinstance(node.value, ast.Call) else None
        if isinstance(method, ast.Attribute) and method.attr in ("append", "extend"):
            more += self._watch(method.value, node)
        return [*self._watch_evaluation(node), self.generic_visit(node), *more]

    def _block(self, lines: list[ast.stmt]) -> list[ast.stmt]:
        block = ast.Module(lines, [])
        self.generic_visit(block)
        return block.body

    def _visit_bodies(self, node: ast.For | ast.While) -> None:
        self._loops.append(node)
        node.body = self._block(node.body)
        self._loops.pop()
        node.orelse = self._block(node.orelse)

    def _loop_site(self, node: ast.For | ast.While) -> ast.expr | None:
        """None for a loop that calls nothing, and for a generator's: its consumer drives that."""
        inner = [child for line in node.body for child in ast.walk(line)]
        calls = [last_name(child.func) for child in inner if isinstance(child, ast.Call)]
        yields = ast.Yield | ast.YieldFrom if self._is_users else ast.Yield  # Ignite delegates
        if not calls or any(isinstance(child, yields) for child in inner):
            return None
        may_train = self._is_users and bool(
            _GENERATES.search(self._function) or {"backward", "step", "learn"} & set(calls)
        )
        return self._site(node, end_line=node.end_lineno or node.lineno, may_train=may_train)

    def _test(self, test: ast.expr, ends: Literal["loop", "job", None]) -> Any:
        self._ends, self._in_test = ends, True
        test = self.visit(test)
        self._ends, self._in_test = None, False
        return test

    def _member(self, value: ast.expr, collection: ast.expr) -> ast.expr:
        """Treat a look-up like `value in collection`."""
        return _call("against", value, self._site(value, name="In"), value, collection)

    def _modulo(self, node: Any, remainder: int | None) -> ast.expr:
        site = self._site(node, name="Mod", remainder=remainder)
        node.left = _call("left", node, site, node.left)
        node.right = _call("right", node, site, node.right)
        modulo: ast.expr = node
        return modulo

    def _watch_evaluation(self, line: ast.stmt) -> list[ast.stmt]:
        """JAX has no eval mode to see, so the name of what is called has to tell."""
        is_evaluation = self._is_users and any(map(_EVALUATES.search, _calls_in(line)))
        return [_statement("evaluate", line)] if is_evaluation else []

    def _watch_operand(self, operand: ast.expr) -> ast.expr:
        """In `while bar.n < total`, a library does the counting, out of our sight."""
        if isinstance(operand, ast.Attribute):
            site, name = self._site(operand, name=operand.attr), ast.Constant(operand.attr)
            operand.value = _call("attribute", operand, site, operand.value, name)
        return operand

    def _watch_step(self, line: ast.Assign | ast.Expr) -> list[ast.stmt]:
        """A call that may update an optimizer in place, as with Flax's NNX."""
        if not (self._loops and self._is_users and (calls := list(_calls_in(line.value)))):
            return []
        if not any(map(_TRAINS.search, calls)) and not any(map(_OPTIMIZER.search, names_in(line))):
            return []
        return [_statement("called", line, self._site(line, name="optimizer"))]

    def _watch(self, target: ast.expr, line: ast.stmt) -> list[ast.stmt]:
        """A statement that hands the probes a way to read and set a variable."""
        if not _is_plain(target):
            return []
        target = copy.deepcopy(target)
        for node in ast.walk(target):
            if hasattr(node, "ctx"):
                node.ctx = ast.Load()
        site = self._site(line, name=last_name(target))
        if isinstance(target, ast.Attribute):
            return [_statement("attribute", line, site, target.value, ast.Constant(target.attr))]
        if isinstance(target, ast.Subscript):
            return [_statement("item", line, site, target.value, target.slice)]
        # The closure of this lambda is the variable itself.
        reader = ast.Lambda(ast.arguments([], [], None, [], [], None, []), target)
        return [_statement("name", line, site, reader)]

    def _site(self, node: ast.stmt | ast.expr | ast.ExceptHandler, **more: Any) -> ast.expr:
        self._count += 1
        key = f"{self._path}:{self._count}"
        at = Frame(self._path, node.lineno, self._function, self._is_users)
        SITES[key] = Site(key, at, is_library=not self._is_users, **more)
        return ast.Constant(key)


def _call(probe: str, like: ast.AST, *arguments: ast.expr) -> ast.expr:
    call = ast.Call(ast.Name(f"__trainworthy_{probe}__", ast.Load()), list(arguments), [])
    return ast.copy_location(call, like)


def _statement(probe: str, like: ast.AST, *arguments: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Expr(_call(probe, like, *arguments)), like)


def _calls_in(root: ast.AST) -> Iterator[str]:
    return (last_name(node.func) for node in ast.walk(root) if isinstance(node, ast.Call))


def _is_integer(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is int


def _is_plain(node: ast.AST) -> bool:
    """Whether reading it again has no effect."""
    if isinstance(node, ast.Subscript):
        return _is_plain(node.value) and isinstance(node.slice, ast.Constant | ast.Name)
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_plain(node.value))


def _is_text(node: ast.expr) -> bool:
    is_other = isinstance(node, ast.Constant) and not isinstance(node.value, int | float)
    return is_other or isinstance(node, ast.JoinedStr)


def _is_modulo(node: ast.expr) -> bool:
    return _is_operation(node, ast.Mod)


def _is_operation(node: ast.expr, kind: type[ast.operator]) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, kind) and not _is_text(node.left)
