"""The data sweep: reading the rows that the rehearsed steps did not draw.

It runs as the job ends, so that no step waits for it or shares a core with it.
"""

from __future__ import annotations

import math
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from linecache import getlines
from typing import Any

from ... import channel, crashes
from ...frames import is_user_file
from ...progress import progress, step_ended
from ...rehearse.options import Options
from ...skip import budget
from .. import feeds
from ..events import Sweeping, Swept
from ..feeds import Feed
from . import arrays, forks, limits, origins, reading, splits
from .tally import Tally

# Shares of the budget.
_LAST_CALL = 0.15  # with so little left, the job is not going to end in time
_GLANCE = 0.1  # for a stream, which may have no end, and for data of which little could be read
_LITTLE = 0.1  # of its rows
_FIRST_BATCH_SECONDS = 1.0
_PATIENCE_SECONDS = 8.0  # with readers that report nothing
_AFTER_CRASH_SECONDS = 2.0
_HOPELESS_ROWS = 200  # that raise, if they are most of those read
_HANDLES_NAN = re.compile(r"nan_to_num|nanmean|nansum|is_?(nan|finite)\((?!.*(loss|grad|norm))")


def install(options: Options) -> None:
    if options.is_resumed or not hasattr(os, "fork"):
        return
    limits.install()
    arrays.install()
    sweep = _Sweep(options)
    step_ended.connect(sweep.run_if_late)
    crashes.crashing.connect(sweep.note_crash)
    crashes.exiting.connect(sweep.run)


class _Sweep:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._with_splits = "rehearsal.validation" in options.checks
        self._has_run = self._has_crashed = False
        self._started = self._told_at = self._deadline = 0.0

    def run_if_late(self) -> None:
        is_late = budget.seconds_left() < _LAST_CALL * self._options.budget_seconds
        if is_late and not self._options.is_full:
            self.run()

    def note_crash(self) -> None:
        self._has_crashed = True

    def run(self) -> None:
        if self._has_run or progress.is_loader_worker:
            return
        self._has_run = True
        self._started = self._told_at = time.monotonic()
        seconds = math.inf if self._options.is_full else 0.8 * budget.seconds_left()
        latest = feeds.latest() if self._has_crashed else None
        at_crash = self._read_recent(latest) if latest else Tally()
        if self._has_crashed and not at_crash.bad:  # the budget is better spent on another attempt
            seconds = min(seconds, _AFTER_CRASH_SECONDS)
        self._deadline = self._started + seconds
        chosen, loose = _feeds_to_read(latest), arrays.candidates()
        read = []
        for number, feed in enumerate(chosen):
            turns = len(chosen) - number + bool(loose)
            read.append(
                (feed, self._read_feed(feed, turns, at_crash if feed is latest else Tally()))
            )
        self._read_arrays(loose)
        training = [(feed, tally) for feed, tally in read if feed.is_training]
        for feed, tally in read if self._with_splits and training else ():
            if feed.is_evaluation and tally.rows:
                channel.emit(splits.compare(training, feed, tally))
        if chosen or loose:
            channel.emit(Sweeping(seconds=time.monotonic() - self._started, rows=0, total=None))

    def _read_recent(self, feed: Feed) -> Tally:
        def task() -> Iterator[Tally]:
            return reading.Reader(feed, limits.limits_of(feed), False).read_recent()

        self._deadline = time.monotonic() + max(budget.seconds_left() / 2, _AFTER_CRASH_SECONDS)
        return Tally() if feed.is_stream else self._read([task], 1, None, feed)[0]

    def _read_feed(self, feed: Feed, turns: int, at_crash: Tally) -> Tally:
        def task(share: int, shares: int) -> Iterator[Tally]:
            reader = reading.Reader(feed, limits.limits_of(feed), with_digests)
            return reader.read_share(share, shares)

        with_digests = self._with_splits and any(other.is_evaluation for other in feeds.feeds)
        total = reading.total_rows(feed)
        rank, ranks = _place_among_readers(feed)
        processes = max(feed.workers, 1) if feed.is_stream else _cores()
        tasks = [partial(task, rank * processes + n, ranks * processes) for n in range(processes)]
        tally, is_whole = self._read(tasks, turns, total and total // ranks, feed)
        bad = [*dict.fromkeys([*at_crash.bad, *tally.bad])]
        channel.emit(
            Swept(
                name=type(origins.base_of(feed.dataset)).__name__,
                kind="stream" if feed.is_stream else "dataset",
                is_training=feed.is_training or not (feed.is_evaluation or progress.steps),
                line=feed.line,
                rows=tally.rows,
                total=total,
                is_whole=is_whole,
                is_shared=ranks > 1,
                bad=bad,
                bad_counts=dict(tally.bad_counts | at_crash.bad_counts),
                at_crash=at_crash.bad,
                was_read_whole=feed.was_read_whole,
                handles_nan=_handles_nan(bad),
                labels=dict(tally.labels.most_common(2)),
                labeled_rows=tally.labels.total(),
            )
        )
        return tally

    def _read_arrays(self, loose: Sequence[arrays.Array]) -> None:
        read = []
        for number, array in enumerate(loose):
            processes = _cores() if math.prod(array.shape) > 2**22 else 1
            tasks = [partial(arrays.read_share, array, n, processes) for n in range(processes)]
            read.append((array, *self._read(tasks, len(loose) - number, array.shape[0], None)))
        sampled = [(array, tally) for array, tally, _ in read if arrays.is_sampled(tally)]
        # A variable may hold the rows as they were before the job cleaned them.
        has_clean_copy = any(not (array.is_file or tally.bad) for array, tally in sampled)
        for array, tally, is_whole in read:
            is_data = any(_is_alike(array, other) for other, _ in sampled)
            if is_data and not (has_clean_copy and tally.bad):
                channel.emit(
                    Swept(
                        name=array.name,
                        kind="file" if array.is_file else "array",
                        is_training=arrays.is_sampled(tally),
                        line=array.line,
                        rows=tally.rows,
                        total=array.shape[0],
                        is_whole=is_whole,
                        is_tokens=len(array.shape) == 1,
                        bad=tally.bad,
                        bad_counts=dict(+tally.bad_counts),
                        handles_nan=_handles_nan(tally.bad),
                    )
                )

    def _read(
        self, tasks: Sequence[forks.Task], turns: int, total: int | None, feed: Feed | None
    ) -> tuple[Tally, bool]:
        """Read for an equal part of the time that is left for so many turns."""
        started = time.monotonic()
        seconds = (self._deadline - started) / turns
        slowest = feed.longest_wait_seconds if feed else 0
        glance = self._options.budget_seconds * (1 if self._options.is_full else _GLANCE)

        def goes_on(tally: Tally) -> bool:
            now = time.monotonic()
            if now - self._told_at > 0.5:
                self._told_at = now
                channel.emit(Sweeping(seconds=now - self._started, rows=tally.rows, total=total))
            spent = now - started
            is_endless = not total or tally.rows > 2 * total
            is_vain = is_endless or tally.rows * seconds < _LITTLE * (total or 0) * spent
            is_hopeless = tally.bad_counts["error"] > max(_HOPELESS_ROWS, tally.rows / 2)
            is_late = spent > (min(seconds, glance) if is_vain else seconds)
            return not (is_late or is_hopeless) or (not tally.rows and spent < _FIRST_BATCH_SECONDS)

        return forks.run(tasks, goes_on, _PATIENCE_SECONDS + 20 * slowest)


def _feeds_to_read(at_crash: Feed | None) -> list[Feed]:
    """One for each loader that fed a model: evaluations first, as they tend to be small."""
    training = [feed for feed in feeds.feeds if feed.is_training]
    others = [f for f in feeds.feeds if f.has_fed_model or f.is_evaluation or f is at_crash]
    chosen: dict[tuple[int, int], Feed] = {}
    for feed in (*training, *others):
        chosen.setdefault((feed.loader_id, id(feed.dataset)), feed)
    return sorted(chosen.values(), key=lambda feed: feed.is_training)


def _is_alike(array: arrays.Array, sampled: arrays.Array) -> bool:
    """The files beside one that the job trains on, such as `val.bin`, are data too."""
    if not (array.is_file and sampled.is_file):
        return array is sampled
    has_its_layout = (array.dtype, array.shape[1:]) == (sampled.dtype, sampled.shape[1:])
    return has_its_layout and os.path.splitext(array.name)[1] == os.path.splitext(sampled.name)[1]


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or channel.world_size())


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max((cores or 1) // _local_ranks(), 1)


def _place_among_readers(feed: Feed) -> tuple[int, int]:
    """The ranks of a node divide a dataset among them if their sampler does."""
    is_divided = type(feed.row_sampler).__name__ == "DistributedSampler" or (
        type(feed.sampler).__name__ == "BatchSamplerShard" and reading.draws_every_row(feed)
    )
    return ((channel.rank() or 0) % _local_ranks(), _local_ranks()) if is_divided else (0, 1)


def _handles_nan(bad: Sequence[Any]) -> bool:
    """Whether the job's own code looks for NaN in something other than its loss."""
    if not any(row.kind == "not-finite" for row in bad):
        return False
    files = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    own = (file for file in files if isinstance(file, str) and is_user_file(file))
    return any(_HANDLES_NAN.search(line) for file in own for line in getlines(file))
