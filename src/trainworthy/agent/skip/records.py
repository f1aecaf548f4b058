"""`if loss < best_loss:`, which the skipped steps would have made true and a few real ones may not.

Its outcome is changed once, so that the save behind it runs.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from ..progress import progress
from .sites import Site
from .syntax import comparisons_in, has_save, last_name, names_in

_VERDICTS = re.compile(r"best|better|improve")
_improved: set[Site] = set()


def tests_in_if(node: ast.If) -> Iterator[tuple[ast.Compare, bool]]:
    """The comparisons that guard a new best value, each with the outcome that sets it."""
    for test in comparisons_in(node.test):
        for branch, outcome in ((node.body, True), (node.orelse, False)):
            if _sets_record(test, branch):
                yield test, outcome
                break


def tests_in_assignment(node: ast.Assign) -> Iterator[tuple[ast.Compare, bool]]:
    """The comparison of `is_best = accuracy > best_accuracy`."""
    if _VERDICTS.search(last_name(node.targets[0])):
        for test in comparisons_in(node.value):
            if any("best" in name for name in names_in(test)):
                yield test, True


def _sets_record(test: ast.Compare, branch: list[ast.stmt]) -> bool:
    """Whether the branch sets one side of the test to the other, as a best value or with a save."""
    sides = names_in(test.left), names_in(test.comparators[0])
    for line in (line for line in branch if isinstance(line, ast.Assign)):
        for record, metric in (sides, sides[::-1]):
            kept = (names_in(line.targets[0]) & record) - metric
            if names_in(line.value) & (metric - record) and kept:
                return has_save(branch) or any("best" in name for name in kept)
    return False


def decide(site: Site, outcome: Any, improvement: bool) -> Any:
    """The test's outcome, or `improvement` the first time after a skip. All ranks decide alike."""
    if site in _improved or not progress.steps:
        return outcome
    try:
        has_improved = bool(outcome) == improvement
    except Exception:  # an array of outcomes, which is for the job to trip over
        return outcome
    if has_improved or progress.step > progress.steps:
        _improved.add(site)
        site.was_true = site.was_true or improvement
    return improvement if site in _improved and not has_improved else outcome
