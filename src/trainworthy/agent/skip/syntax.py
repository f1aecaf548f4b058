"""The names, comparisons and saves in a piece of syntax."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_SAVES = re.compile(r"save|dump|checkpoint|state_dict")


def last_name(node: ast.AST) -> str:
    """`step`, of `step`, `self.state.step` and `state["step"]`."""
    if isinstance(node, ast.Subscript):
        key = node.slice.value if isinstance(node.slice, ast.Constant) else None
        return key if isinstance(key, str) else last_name(node.value)
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def names_in(node: ast.AST) -> set[str]:
    return set(map(last_name, ast.walk(node))) - {""}


def comparisons_in(test: ast.expr) -> Iterator[ast.Compare]:
    """Those by `<` or `>` that a test needs in order to hold."""
    if isinstance(test, ast.BoolOp):
        # `best is None or loss < best` takes the branch by itself, the first time.
        for part in test.values if isinstance(test.op, ast.And) else test.values[:1]:
            yield from comparisons_in(part)
    elif isinstance(test, ast.Compare) and len(test.ops) == 1 and isinstance(test.ops[0], _ORDERS):
        yield test


def has_save(branch: list[ast.stmt]) -> bool:
    calls = (node for line in branch for node in ast.walk(line) if isinstance(node, ast.Call))
    return any(_SAVES.search(last_name(call.func)) for call in calls)
