"""`if time.time() - last_save > 1800:`, which the time of the skipped steps would have made true.

The loop lands on the step at which that would happen, and the test is true there, once.
"""

from __future__ import annotations

import ast
import math
import re
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from ..progress import progress
from . import ranks
from .sites import Site
from .syntax import comparisons_in, has_save, last_name, names_in

_CLOCK = re.compile(r"time|monotonic|perf_counter|now|elapsed|since|sec|minute|hour")
_UNITS = (1e-3, 1, 60, 3600)  # in seconds
_TIMED_STEPS = 3

_readings: dict[Site, tuple[float, float]] = {}  # our clock, and the gap between the test's sides
_due: dict[Site, int] = {}  # the step
_done: set[Site] = set()


def tests_in_if(node: ast.If) -> Iterator[ast.Compare]:
    """The comparisons that may read a clock, and guard a save after which the job goes on."""
    ends = any(
        isinstance(part, ast.Break | ast.Return | ast.Raise) or "exit" in last_name(part)
        for line in node.body
        for part in ast.walk(line)
    )
    if has_save(node.body) and not ends:
        tests = comparisons_in(node.test)
        yield from (test for test in tests if any(map(_CLOCK.search, names_in(test))))


def compared(site: Site, left: Any, right: Any) -> None:
    """Work out the step from two readings, if the gap closes as fast as a clock runs."""
    if site in _due or not isinstance(left, float | int | datetime | timedelta):
        return
    try:
        gap = abs(left - right)
        now, gap = time.time(), gap.total_seconds() if isinstance(gap, timedelta) else float(gap)
    except (TypeError, ValueError):  # the job's own comparison is about to raise too
        return
    (then, earlier_gap), _readings[site] = _readings.get(site, (now, gap)), (now, gap)
    if gap < earlier_gap and progress.steps >= _TIMED_STEPS and progress.step_seconds:
        unit = (now - then) / (earlier_gap - gap)
        if any(math.isclose(unit, known, rel_tol=0.3) for known in _UNITS):
            step = progress.steps + math.ceil(gap * unit / progress.step_seconds)
            _due[site] = ranks.agree(site.key, "due", step)


def steps_to_come() -> list[int]:
    """For each test that has yet to hold, the steps that can be skipped before it does."""
    pending = (step - progress.step - 1 for site, step in _due.items() if site not in _done)
    return [steps for steps in pending if steps >= 0]


def decide(site: Site, outcome: Any) -> Any:
    """The test's outcome, or True the first time that it is due."""
    if site not in _due or site in _done or not (outcome or progress.step >= _due[site]):
        return outcome
    _done.add(site)
    site.was_true = True
    return True
