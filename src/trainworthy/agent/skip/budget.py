"""What this run of the job was asked to do, and the time that it has left for it."""

from __future__ import annotations

import time

from ..rehearse.options import Options

_MIN_READ_SECONDS = 0.5  # for each stream

options = Options(budget_seconds=0)  # until the driver is installed
_started_at = time.monotonic()
_first_step_at: float | None = None


def note_step() -> None:
    global _first_step_at
    _first_step_at = _first_step_at or time.monotonic()


def seconds_left() -> float:
    spent = 0.0 if _first_step_at is None else time.monotonic() - _first_step_at
    return options.budget_seconds - spent


def read_seconds() -> float:
    """Return how long a stream may be read ahead: little, beside what the job took to start."""
    start_seconds = (_first_step_at or _started_at) - _started_at
    most = options.budget_seconds / 4
    return max(_MIN_READ_SECONDS, most if options.is_full else min(start_seconds / 5, most))
