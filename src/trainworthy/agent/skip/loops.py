"""One run of one of the job's loops: what it has shown so far, and how far it may skip."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from .. import channel
from ..progress import progress
from . import budget, marks, ranks, timers
from .events import Skipped, StreamEnded, StreamUnread
from .followers import Follower, Index, Sequence, iterators_inside, registry
from .sites import Site
from .streams import Stream

_MAX_SKIPS = 40  # of one loop, after which it heads for its end
_REPEATED_EVALUATION_SECONDS = 2.0
_FEW_TRAININGS = 10
_NO_MARK = -1


_runs: Counter[Any] = Counter()  # of each loop, so that ranks can name the same one
_too_long: set[Site] = set()  # the loops whose stream could not be read to its end


@dataclass
class Track:
    follower: Follower
    position: int
    changes: list[int] = field(default_factory=list)

    @property
    def rate(self) -> int:
        return sorted(self.changes)[(len(self.changes) - 1) // 2]

    def update(self) -> bool:
        """Note this round's change. False if it stood still, turned back or is gone."""
        position = self.follower.position()
        if position is None:
            return False
        self.changes = [*self.changes[-4:], position - self.position]
        self.position = position
        return self.changes[-1] * self.changes[0] > 0

    def rounds_to_last(self) -> int | None:
        """How many rounds can be skipped with the last item still to come."""
        remaining = self.follower.remaining()
        if remaining is None:
            return None
        return (
            0 if getattr(self.follower, "is_short", False) else max(remaining - 1, 0) // self.rate
        )


class _Field(Follower):
    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name

    def position(self) -> int:
        return int(getattr(self._owner, self._name))

    def move(self, amount: int, rate: int) -> bool:
        setattr(self._owner, self._name, self.position() + amount)
        return True


class Loop:
    """A round is the iterations up to an optimizer step; in an evaluation, one iteration."""

    def __init__(self, site: Site, root: Iterator[Any] | None) -> None:
        self.site = site
        self.root = root  # None for a `while`
        self.iteration = 0
        self.stream: Stream | None = None
        self.indices: list[Index] = []
        self.is_outer = self.is_training = False
        self.first_step = self.step = progress.step
        self.inferences, self._backwards = progress.inferences, progress.backwards
        self._tick, self._optimizers = marks.tick, progress.optimizers
        self._is_cut = self._has_new_test = False
        self.rounds = 0  # of the real run
        self.tracks: list[Track] = []
        self.series: dict[marks.Test, marks.Series] = {}
        self.own: list[Follower] = []  # what its `for` iterates over
        self._real_rounds = self._skips = self._saves = 0
        self._clocks: dict[str, Track] = {}
        self._began = 0.0
        self._name = ""

    def end_iteration(self) -> None:
        """Called where the iteration stepped or ran a model, before the next item is taken."""
        if progress.step != self.step:
            if not self.is_training:  # it may have looked like an evaluation until now
                self.is_training, self._real_rounds = True, 0
            self._end_round()
            if self._real_rounds >= 2 and self._may_skip():
                self._skip_to_next_mark()
        elif self._is_evaluation():
            self._end_round()
            if self._real_rounds >= 2 and self._must_cut():
                self._skip_to_next_mark()
        self.step, self.inferences = progress.step, progress.inferences

    def rate_of(self, name: Literal["step", "iteration"]) -> int:
        """For each round; 0 until two have run."""
        track = self._clocks.get(name)
        return track.rate if track and track.changes else 0

    def _is_evaluation(self) -> bool:
        is_plain = not (self.is_training or self.site.may_train)
        return budget.options.cuts_evaluation and is_plain and progress.backwards == self._backwards

    def _end_round(self) -> None:
        if not self._real_rounds:
            self._begin_tracking()
        else:
            self.tracks = [track for track in self.tracks if track.update()]
        has_saved, self._saves = progress.saves != self._saves, progress.saves
        sites = {test.site for test in self.series}
        self._has_new_test = False
        for known in marks.sightings.values():
            for test, sighting in known.items():
                if test not in self.series and sighting.tick > self._tick:
                    # One more round shows how a new test moves. An epoch is too dear for that.
                    is_rare = self.is_outer and self.rounds > 0
                    self._has_new_test |= not self.is_outer and test.site not in sites
                    self.series[test] = marks.Series(test, sighting, self.rounds, is_rare)
                elif test in self.series:
                    self.series[test].sighting = sighting
                    self.series[test].update(self.rounds, sighting.tick > self._tick, has_saved)
        if len(self.series) > 2000:  # limits that changed in every round
            self.series = {t: s for t, s in self.series.items() if t in marks.sightings[t.site]}
        self._tick = marks.tick
        self.rounds += 1
        self._real_rounds += 1

    def _begin_tracking(self) -> None:
        self.rounds, self.series, self._saves = 0, {}, progress.saves
        self._began = time.perf_counter()
        self.own = list(iterators_inside(self.root))
        self.indices = [follower for follower in self.own if isinstance(follower, Index)]
        pulled = (iterator for iterator in registry.pulled() if iterator is not self.root)
        others = [
            f for iterator in pulled for f in iterators_inside(iterator) if not isinstance(f, Index)
        ]
        self._clocks = {
            "step": Track(_Field(progress, "step"), progress.step),
            "iteration": Track(_Field(self, "iteration"), self.iteration),
        }
        positions = ((f, f.position()) for f in (*self.own, *others, *registry.current()))
        self.tracks = [Track(f, at) for f, at in positions if at is not None]
        self.tracks += self._clocks.values()
        kind = (self.site, None if self.is_training else progress.step)
        _runs[kind] += 1
        self._name = f"{kind[1]}/{_runs[kind]}"

    def _may_skip(self) -> bool:
        is_kept = budget.options.skipping == "epochs" and self.is_outer
        # Each fold, seed or phase of a few has its own optimizer, and deserves its turn.
        if progress.optimizers - self._optimizers >= self._real_rounds:
            sizes = [sequence.remaining() for sequence in sequences_of(self)]
            is_kept |= bool(sizes) and self.iteration + min(sizes) <= _FEW_TRAININGS
        return progress.steps >= budget.options.real_steps and not is_kept

    def _must_cut(self) -> bool:
        """Whether this evaluation takes too long. Cutting it can upset metrics, so few are cut."""
        if not self._is_cut and self._real_rounds.bit_count() == 1:
            spent = time.perf_counter() - self._began
            ends = [n for track in self.tracks if (n := track.rounds_to_last()) is not None]
            whole = spent / (self._real_rounds - 1) * min(ends) if ends else 2 * spent
            allowed = budget.seconds_left() / 4
            if _runs[self.site, "whole"] and not budget.options.is_full:
                allowed = min(allowed, _REPEATED_EVALUATION_SECONDS)
            self._is_cut = bool(self._agree("cut", int(whole > allowed)))
        return self._is_cut

    def finish(self) -> None:
        if self._real_rounds >= 2 and not self.is_training:
            _runs[self.site, "whole"] += 1
        self.tracks, self.own, self.root, self.stream = [], [], None, None

    def _skip_to_next_mark(self) -> None:
        self._watch_root()
        rounds = self._agree("skip", self._rounds_to_next_mark())
        targets = [(track, track.position) for track in self.tracks]
        for track in self.tracks if rounds else ():
            if isinstance(track.follower, Stream):
                rounds = self._read_ahead(track.follower, track, rounds)
        rounds = max(rounds, 0)
        followed = []
        for track, position in targets:
            # Reading a stream has run the job's own generator, which moved some followers.
            amount = position + rounds * track.rate - (track.follower.position() or 0)
            if amount * track.rate > 0 and track.follower.move(amount, track.rate):
                followed.append(track.follower.name)
            track.position = track.follower.position() or 0
        self._tick = marks.tick
        if rounds:
            self.rounds += rounds
            self._skips += 1
            channel.emit(
                Skipped(
                    loop=self.site.at,
                    is_evaluation=not self.is_training,
                    rounds=rounds,
                    followed=sorted(set(filter(None, followed))),
                )
            )

    def _rounds_to_next_mark(self) -> int:
        if self._has_new_test:
            return 0
        ends = [n for track in self.tracks if (n := track.rounds_to_last()) is not None]
        is_thorough = budget.options.skipping == "epochs"
        heads_for_end = not self.is_training or (self._skips >= _MAX_SKIPS and not is_thorough)
        visits_every_save = is_thorough or marks.awaits_more_saves()
        coming = [
            (mark - self.rounds, series)
            for series in self.series.values()
            if series.test.operator != "Mod" or not heads_for_end
            for mark in series.marks(visits_every_save)
            if mark >= self.rounds
        ]
        if not heads_for_end and (steps := self.rate_of("step")):
            ends += [ahead // steps for ahead in timers.steps_to_come()]
        nearest = min([*ends, *(rounds for rounds, _ in coming)], default=_NO_MARK)
        for rounds, series in coming:
            if rounds == nearest:
                series.note_landing()
        return nearest

    def _watch_root(self) -> None:
        """Take the loop's own iterator as a stream, if nothing that feeds it has a known end."""
        feeds = (track.follower for track in self.tracks)
        if self._is_fed and not any(
            isinstance(f, Stream) or f.remaining() is not None for f in feeds
        ):
            assert self.root is not None
            self.stream = Stream(self.iteration)
            self.stream.pull = self.root.__next__
            self.tracks.append(Track(self.stream, self.iteration, [self.rate_of("iteration")]))

    @property
    def _is_fed(self) -> bool:
        """Whether it ends when its data does."""
        is_counting = len(self.own) == 1 and any(index.is_endless for index in self.indices)
        is_counting = is_counting and not isinstance(self.root, zip)
        is_endless = is_counting or isinstance(self.root, itertools.cycle | itertools.repeat)
        return self.root is not None and not is_endless

    def _read_ahead(self, stream: Stream, track: Track, rounds: int) -> int:
        """Read the items that would be skipped, as far as time allows. Returns the rounds."""
        if not stream.is_read_out and self.site not in _too_long:
            portions = itertools.count()
            limit = rounds * track.rate if rounds > 0 else None
            count = stream.read_ahead(
                limit,
                track.rate,
                budget.read_seconds(),
                lambda n: self._agree(f"read{next(portions)}", n),
            )
            if stream.is_read_out:
                self._report_stream(stream)
            elif count != limit:
                _too_long.add(self.site)
                if self.is_training and limit:
                    channel.emit(StreamUnread(loop=self.site.at, batches=stream.taken + count))
        if stream.is_read_out:
            return track.rounds_to_last() or 0
        if rounds == _NO_MARK and (self._is_fed or self.site.is_library):
            stream.cut(after=track.rate)
            self._report_stream(stream)
        return rounds

    def _report_stream(self, stream: Stream) -> None:
        batches = stream.taken + (stream.remaining() or 0)
        is_evaluation = not self.is_training
        channel.emit(
            StreamEnded(
                loop=self.site.at,
                is_evaluation=is_evaluation,
                batches=batches,
                is_cut=stream.is_cut,
            )
        )

    def _agree(self, question: str, proposal: int) -> int:
        return ranks.agree(self.site.key, f"{self._name}/{self.rounds}/{question}", proposal)


def sequences_of(loop: Loop) -> list[Sequence]:
    own = loop.own or iterators_inside(loop.root)
    return [follower for follower in own if isinstance(follower, Sequence)]
