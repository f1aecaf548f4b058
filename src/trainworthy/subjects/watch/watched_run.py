"""What is known of a watched run."""

from __future__ import annotations

from typing import NamedTuple

from trainworthy.core.facts import supplied
from trainworthy.subjects.log.diagnosis import Cause
from trainworthy.subjects.watch.alert import Alert


class Checkpoint(NamedTuple):
    path: str
    step: int


@supplied("needs a run; start one with `trainworthy watch -- COMMAND`")
class WatchedRun(NamedTuple):
    exit_code: int  # negative for a signal
    steps: int
    alerts: tuple[Alert, ...] = ()
    has_validated: bool = False
    ranks: int = 1
    cause: Cause | None = None  # of its death
    stopped_on: str | None = None  # the value of --stop-on that ended it
    hang_has_ended: bool = False
    checkpoint: Checkpoint | None = None  # the last that is whole, and from before any NaN
    faults: tuple[str, ...] = ()  # parts of the agent that switched themselves off
