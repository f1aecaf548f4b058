"""When a comparison in a loop will next change its outcome: the rounds that must not be skipped."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

from ..progress import progress
from .followers import whole_number
from .sites import Site

Number = int | float

FIRINGS = 2  # of `step % n == 0`: the second save meets the first, as when it removes it
_MAX_LIMITS = 16  # of one site, such as a helper that every callback calls with its own interval
_MAX_MISSES = 5
_FEW_MEMBERS, _MAX_MEMBERS = 64, 10_000
# By name, as NumPy and OmegaConf may be absent. Reading any other kind may do anything.
_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict", "dict_keys", "ListConfig")
_MAX_LANDINGS = 4
TESTS = {"Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt, "GtE": operator.ge}
_MIRRORED = {"Lt": "Gt", "LtE": "GtE", "Gt": "Lt", "GtE": "LtE"}


class Test(NamedTuple):
    """A value that may move, held against a `limit` that does not."""

    site: Site
    operator: str
    limit: Number


@dataclass
class Sighting:
    value: Number
    tick: int  # orders sightings and the starts of rounds
    count: int
    fired_at: set[Number] = field(default_factory=set)
    saves: bool = False  # the job saved in a round in which it fired
    saves_before: int = 0
    is_left_behind: bool = False  # it counts on, but a skip did not move it
    counts_saves: bool = False  # it has risen by 1 since the sighting before, with a save between


sightings: dict[Site, dict[Test, Sighting]] = {}
tick = 0
last_firing_step: int | None = None  # at which some `step % n == 0` held


def compared(site: Site, left: Number, right: Number) -> None:
    """Note a comparison. Which side moves is not known yet, so both are tried."""
    _note(Test(site, site.name, right), left)
    if site.name != "Mod":
        _note(Test(site, _MIRRORED.get(site.name, site.name), left), right)


def looked_up(site: Site, value: Number, collection: Any) -> None:
    """Note `epoch in milestones`: only the next of them matters."""
    for member in [member for member in _members(site, collection) if member >= value][:2]:
        _note(Test(site, "Eq", member), value)


def _members(site: Site, collection: Any) -> list[int]:
    """Its whole numbers, in order. Of many only the first count, as with `step % n == 0`."""
    kind = type(collection).__name__
    if kind == "range":
        collection = collection[: _FEW_MEMBERS + 1]
    elif kind not in _COLLECTIONS and not (kind == "ndarray" and collection.ndim == 1):
        return []
    # A site that is met many times in a step looks up data, such as a token in a vocabulary.
    if len(collection) > (_MAX_MEMBERS if site.hits == 1 else _FEW_MEMBERS):
        return []
    numbers = sorted(n for n in map(whole_number, collection) if n is not None)
    return numbers if len(collection) <= _FEW_MEMBERS else numbers[: FIRINGS + 1]


def _note(test: Test, value: Number) -> None:
    global tick, last_firing_step
    tick += 1
    known = sightings.setdefault(test.site, {})
    sighting = known.pop(test, None) or Sighting(value, tick, 0)
    sighting.counts_saves = value == sighting.value + 1 and progress.saves > sighting.saves_before
    sighting.saves_before = progress.saves
    sighting.value, sighting.tick, sighting.count = value, tick, sighting.count + 1
    known[test] = sighting
    if len(known) > _MAX_LIMITS:
        del known[next(iter(known))]
    if test.operator == "Mod" and _fires(test, value):
        last_firing_step = progress.step if test.limit > 1 else last_firing_step
        if len(sighting.fired_at) < FIRINGS:
            sighting.fired_at.add(value)


def awaits_more_saves() -> bool:
    """Whether a test such as `len(checkpoints) > 3` will hold after a few more saves."""
    return any(
        sighting.counts_saves
        and test.operator in ("Gt", "GtE")
        and not TESTS[test.operator](sighting.value, test.limit)
        and test.limit - sighting.value < _MAX_MISSES
        for known in sightings.values()
        for test, sighting in known.items()
    )


def missed_intervals() -> list[Site]:
    """The user's tests like `count % n == 0` that never held, since no skip moved their count."""
    return [
        site
        for site, known in sightings.items()
        for test, sighting in known.items()
        if test.operator == "Mod" and not site.is_library and test.limit <= progress.step
        if sighting.is_left_behind and not sighting.fired_at
    ]


def _fires(test: Test, value: Number) -> bool:
    return value > 0 and test.limit > 0 and value % test.limit == _remainder(test)


def _remainder(test: Test) -> int:
    return int(test.limit) - 1 if test.site.remainder is None else test.site.remainder


class Series:
    """The last value of one test in each round of one loop."""

    def __init__(self, test: Test, sighting: Sighting, round_number: int, is_rare: bool) -> None:
        self.test, self.sighting = test, sighting
        self._round, self._value, self._count = round_number, sighting.value, sighting.count
        self._slope: Fraction | float | None = None  # for each round
        self._stride = 1  # rounds between sightings: more under `if step % 100 == 0`
        self._is_once_a_round = True
        self._was_absent = is_rare
        self._misses = self._landings = 0

    def update(self, round_number: int, is_seen: bool, has_saved: bool) -> None:
        if not is_seen:
            self._was_absent = True
            return
        value, rounds = self.sighting.value, round_number - self._round
        change = value - self._value
        slope = Fraction(change, rounds) if isinstance(change, int) else change / rounds
        if self._slope is None:
            self._slope, self._stride = slope, rounds if self._was_absent else 1
        elif not math.isclose(slope, self._slope, rel_tol=1e-6):
            self._miss(slope, value)
        self._is_once_a_round = self.sighting.count == self._count + 1
        self._round, self._value, self._count = round_number, value, self.sighting.count
        if has_saved and self.test.operator == "Mod" and _fires(self.test, value):
            self.sighting.saves = True

    def _miss(self, slope: Fraction | float, value: Number) -> None:
        """It did not go where we expected, so it is noise, or does not follow a skip."""
        assert self._slope is not None
        self._misses += 1
        is_count = isinstance(value, int) and slope * self._slope > 0
        self.sighting.is_left_behind |= is_count and slope / self._slope < 0.5
        if is_count and self.test.site.ends and 0.5 < slope / self._slope < 2:
            self._slope, self._misses = slope, 0  # a count of tokens, which varies by step
        elif not (is_count and abs(self.test.limit - value) < _MAX_MISSES):
            self._misses = _MAX_MISSES  # but `len(saved) > 3` gets its few more rounds

    def marks(self, visits_every_save: bool) -> Iterator[int]:
        """The rounds to run for this test's sake."""
        if not self._slope or self._misses >= _MAX_MISSES or not math.isfinite(self._slope):
            return
        if self.test.operator == "Mod":
            is_new = len(self.sighting.fired_at) < FIRINGS and self._landings < _MAX_LANDINGS
            if (is_new or (visits_every_save and self.sighting.saves)) and (n := self._to_firing()):
                yield self._round + n
        elif (rounds := self.rounds_to_change()) is not None:
            if self.test.operator in TESTS or self.test.site.ends:
                yield self._round + rounds - self._stride  # the last of a phase, or of the loop
            yield self._round + rounds

    def note_landing(self) -> None:
        self._landings += 1

    def rounds_to_change(self) -> int | None:
        """From the last sighting, until the outcome changes."""
        if self.test.operator == "Mod" or not self._slope or self._misses >= _MAX_MISSES:
            return None
        limit, value, step = self.test.limit, self._value, self._slope * self._stride
        if not 0 <= (limit - value) / step < 2**62:
            return None
        count = math.ceil((limit - value) / step)
        if test := TESTS.get(self.test.operator):
            before = test(value, limit)
            count = next(
                (n for n in (count, count + 1) if test(value + n * step, limit) != before), 0
            )
        return count * self._stride or None

    def end_round(self) -> int | None:
        rounds = self.rounds_to_change()
        return None if rounds is None else self._round + rounds

    def _to_firing(self) -> int | None:
        period, value, slope = self.test.limit, self._value, self._slope
        if not (isinstance(period, int) and isinstance(value, int) and period > 0):
            return None
        assert slope is not None
        wanted = _remainder(self.test)
        step = slope * self._stride
        if self._is_once_a_round and step == int(step):  # solve value + n * step = wanted
            common = math.gcd(int(step), period)
            if (wanted - value) % common:
                return None
            cycle = period // common
            count = (wanted - value) // common * pow(int(step) // common, -1, cycle) % cycle
            return (count or cycle) * self._stride
        return math.ceil(((wanted - value) % period or period) / slope) if slope > 0 else None
