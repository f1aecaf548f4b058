"""Telling a hang from a pause, and finding the rank that the others wait for."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from trainworthy.agent.events import Frame, Status
from trainworthy.subjects.rehearsal.fatal_signals import dumped_stack
from trainworthy.subjects.rehearsal.messages import quoted
from trainworthy.subjects.rehearsal.ranks import users_frame, waits_in
from trainworthy.subjects.watch.alert import Alert
from trainworthy.subjects.watch.processes import Process, Processes, place, proc_total, process_tree
from trainworthy.util.units import KIB, listing

MIN_HANG_SECONDS = 300
PAUSE_FACTOR = 3  # times the job's longest pause so far
SLOW_WORK_FACTOR, SLOW_WORK_SECONDS = 10, 120  # saving and compiling get the longer of these

_SLOW_FILES = re.compile(r"torch/(?:_dynamo|_inductor|serialization)|triton/|jax/_src/compiler")
_SLOW_FUNCTIONS = re.compile(
    r"(?:^|_)(?:save|dump|compile|eval|evaluate|evaluation|validat\w+)(?:_|$)"
)
_CALLS_THROUGH = ("eval_frame.py", "external_utils.py", "output_code.py", "utils.py")
_BYTES_PER_SECOND = 64 * KIB  # of reads and writes that are work; heartbeats stay far below it
_FROZEN_BEATS = 3


class _Standpoint(NamedTuple):
    frame: Frame | None
    doing: str
    is_waiting: bool  # for other ranks


class HangDetector:
    def __init__(
        self,
        processes: Processes,
        pid: int,
        hang_after: float | None,
        heartbeat_seconds: float,
        frozen_stack: Callable[[str], str],
    ) -> None:
        self._processes, self._pid, self._hang_after = processes, pid, hang_after
        self._heartbeat_seconds, self._frozen_stack = heartbeat_seconds, frozen_stack
        self._progress_at = self._checked_at = self._longest_pause = 0.0
        self._io: tuple[float, int] | None = None
        self.is_hanging = False

    def check(self, now: float) -> Alert | None:
        """Return an alert once for each hang."""
        was_suspended = now - self._checked_at > 10  # together with the job, as by Ctrl-Z
        self._checked_at = now
        running = [process for process in self._processes if process.is_running]
        progress_at = max((process.progress_at for process in self._processes), default=now)
        if self.is_hanging and progress_at < self._progress_at + self._heartbeat_seconds:
            progress_at = self._progress_at  # each heartbeat dates the same progress a little anew
        if was_suspended or not running:
            self._progress_at = now
        elif progress_at > self._progress_at or self._moves_data(now):
            progress_at = progress_at if progress_at > self._progress_at else now
            if self._processes.step and not self.is_hanging:
                self._longest_pause = max(self._longest_pause, progress_at - self._progress_at)
            self._progress_at, self.is_hanging = progress_at, False
        patience = self._hang_after or max(MIN_HANG_SECONDS, PAUSE_FACTOR * self._longest_pause)
        still_seconds = now - self._progress_at
        if self.is_hanging or still_seconds < patience + self._heartbeat_seconds:
            return None
        statuses = [self._status(process, now) for process in _ranks(running)]
        if not all(status.stack for status in statuses) and still_seconds < patience + 6:
            return None  # faulthandler has yet to write one
        slow_work_seconds = max(SLOW_WORK_FACTOR * patience, SLOW_WORK_SECONDS)
        if still_seconds < slow_work_seconds and any(map(_does_slow_work, statuses)):
            return None
        if not (self._processes.step or self._hang_after) and any(map(_is_busy, statuses)):
            return None  # it may be training in a way that we cannot see
        self.is_hanging = True
        return self._alert(statuses, still_seconds, now)

    def _moves_data(self, now: float) -> bool:
        """Return whether the job reads or writes, as it does while it downloads or saves."""
        if now - self._progress_at < self._heartbeat_seconds * 1.5:
            self._io = None
            return False
        if self._io and now - self._io[0] < self._heartbeat_seconds:
            return False
        pids = process_tree(self._pid)
        before = self._io
        self._io = now, proc_total(pids, "io", "rchar") + proc_total(pids, "io", "wchar")
        least = _BYTES_PER_SECOND * len(pids)
        return before is not None and self._io[1] - before[1] > least * (now - before[0])

    def _status(self, process: Process, now: float) -> Status:
        status = process.status or Status(
            steps=0,
            step=0,
            activity="start",
            still_seconds=0,
            busy_share=0,
            is_loader_worker=False,
            world_size=1,
        )
        if now - process.heard_at > _FROZEN_BEATS * self._heartbeat_seconds:
            status = replace(status, stack=dumped_stack(self._frozen_stack(process.name)))
        return replace(status, rank=process.rank, step=process.step)

    def _alert(self, statuses: Sequence[Status], still_seconds: float, now: float) -> Alert:
        groups: dict[_Standpoint, list[Status]] = {}
        for status in statuses:
            groups.setdefault(_standpoint(status), []).append(status)
        ordered = sorted(groups.items(), key=_oddness)
        details = [line for group in ordered for line in _describe(*group)]
        (odd, members), others = ordered[0], ordered[1:]
        step = self._processes.step
        since = f"after step {step:,}" if step else "before its first step"
        summary = f"The job hangs: no progress for {still_seconds:.0f} s, {since}."
        fix = f"find what {place(odd.frame) if odd.frame else 'that process'} waits for"
        gone = sorted(p.rank for p in self._processes if p.ended_at and p.rank is not None)
        gone = [rank for rank in gone if rank not in {status.rank for status in statuses}]
        rank = None
        if gone and odd.is_waiting:
            rank, fix = gone[0], "give every rank the same number of steps"
            summary += f" Rank {listing(gone)} has ended, and the others wait for it."
        elif others and _oddness(ordered[0]) < _oddness(others[0]):
            rank = members[0].rank
            summary += f" The odd one out is {_who(members)}{_at(odd.frame)}."
        elif others:
            summary += " The ranks stand at different lines."
        else:
            summary += f" It stands{_at(odd.frame) or ' at an unknown line'}."
        if odd.is_waiting and not gone:
            fix = "make every rank run the same collectives in the same order"
        if "batch" in odd.doing:
            details += self._loader_workers(now)
        return Alert("hang", step, summary, fix, rank, tuple(details))

    def _loader_workers(self, now: float) -> list[str]:
        recent = (p.status for p in self._processes if now - p.heard_at < 10)
        stacks = (status.stack for status in recent if status and status.is_loader_worker)
        frames = {frame for stack in stacks if (frame := _frame_in_dataset(stack))}
        return [
            line for f in sorted(frames) for line in (f"a loader worker is{_at(f)}", *quoted(f))
        ]


def _ranks(running: Sequence[Process]) -> list[Process]:
    """Return the processes that train, without their launchers."""
    ranks = [process for process in running if process.step or process.rank is not None]
    return sorted(ranks or running[-1:], key=lambda process: process.rank or 0)


def _oddness(group: tuple[_Standpoint, list[Status]]) -> tuple[bool, int]:
    """Sort the odd ranks first: those that do not wait, then the fewest."""
    return group[0].is_waiting, len(group[1])


def _is_busy(status: Status) -> bool:
    return status.busy_share > 0.5


def _does_slow_work(status: Status) -> bool:
    """Return whether it saves, evaluates or compiles, and does not wait for other ranks."""
    if waits_in(status, has_timed_out=False):
        return False
    if not status.steps and _is_busy(status):
        return True  # it prepares its data or builds its model
    return any(
        _SLOW_FUNCTIONS.search(frame.function) or _SLOW_FILES.search(frame.file)
        for frame in status.stack
        if not frame.file.endswith(_CALLS_THROUGH) or frame.is_users
    )


def _frame_in_dataset(stack: Sequence[Frame]) -> Frame | None:
    """Return the user's line in a worker. A fork also has its parent's frames, further out."""
    start = next((n for n, frame in enumerate(stack) if frame.function == "_worker_loop"), 0)
    return users_frame(stack[start:])


def _standpoint(status: Status) -> _Standpoint:
    frame = users_frame(status.stack) or next(reversed(status.stack), None)
    if status.world_size > 1 and (collective := waits_in(status, has_timed_out=True)):
        return _Standpoint(frame, f"in {collective}", True)
    if not status.stack:
        return _Standpoint(None, "stopped, or stuck in the kernel", False)
    if any(frame.function in ("_get_data", "_try_get_data") for frame in status.stack):
        return _Standpoint(frame, "waiting for a batch", False)
    innermost = status.stack[-1]
    return _Standpoint(frame, f"in {innermost.function}", False)


def _describe(standpoint: _Standpoint, members: Sequence[Status]) -> Iterator[str]:
    yield f"{_who(members)}: {standpoint.doing}{_at(standpoint.frame)}"
    yield from quoted(standpoint.frame)
    outer = [place(frame) for frame in members[0].stack if frame.is_users][:-1]
    if outer:
        yield f"    called from {', '.join(reversed(outer[-4:]))}"


def _who(members: Sequence[Status]) -> str:
    numbers = [status.rank for status in members if status.rank is not None]
    return (
        f"{'ranks' if numbers[1:] else 'rank'} {listing(numbers, most=8)}" if numbers else "the job"
    )


def _at(frame: Frame | None) -> str:
    return f" at {place(frame)}" if frame else ""
