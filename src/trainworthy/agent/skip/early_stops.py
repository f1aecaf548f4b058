"""`if bad_epochs >= patience:`, whose code a few real steps seldom reach. The verdict says so."""

from __future__ import annotations

import ast
import re

from .syntax import names_in

_PATIENCE = re.compile(r"patience|early_?stop|stopper|should_stop|improv", re.IGNORECASE)

unreached: set[str] = set()  # the keys of their sites


def is_early_stop(node: ast.If) -> bool:
    """Whether it leaves a loop when patience runs out, and does anything else first."""
    leaves = len(node.body) > 1 and isinstance(node.body[-1], ast.Break | ast.Return)
    return leaves and any(map(_PATIENCE.search, names_in(node.test)))
