"""What skipping reports."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..events import Event, Frame


@dataclass(frozen=True, kw_only=True)
class LoopEvent(Event):
    loop: Frame
    is_evaluation: bool


@dataclass(frozen=True, kw_only=True)
class Skipped(LoopEvent):
    """A loop passed over some of its rounds."""

    rounds: int
    followed: list[str]  # the counters and lists that were moved on with it


@dataclass(frozen=True, kw_only=True)
class StreamEnded(LoopEvent):
    """A stream of unknown length was read to its end, or cut off because that took too long."""

    batches: int
    is_cut: bool


@dataclass(frozen=True, kw_only=True)
class StreamUnread(Event):
    """Training skipped past the part of a stream that was read, so its end may lie in between."""

    loop: Frame
    batches: int


@dataclass(frozen=True, kw_only=True)
class Length(Event):
    """How many steps the real run takes."""

    total_steps: int
    is_exact: bool  # its trainer says so


@dataclass(frozen=True, kw_only=True)
class LoopNotSeen(Event):
    """The job steps in a loop that was not rewritten. It is in one of these files."""

    files: list[str]


class LoopPlace(NamedTuple):
    start: Frame
    end_line: int
    iteration: int  # from 1, in the real run
    is_outer: bool  # another training loop runs inside it, so it counts epochs


class MetricTest(NamedTuple):
    """A comparison of floats, such as `loss < best`, which more training could change."""

    at: Frame
    was_true: bool


@dataclass(frozen=True, kw_only=True)
class Loops(Event):
    """Where each training loop stands. It is sent as loops are found, and before a crash."""

    places: list[LoopPlace]
    metric_tests: list[MetricTest]
    early_stops: list[Frame]  # that have not been taken
    missed_intervals: list[Frame]
