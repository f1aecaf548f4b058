"""What moves with a loop, and must be moved on when the loop skips."""

from __future__ import annotations

import gc
import itertools
import operator
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType, GeneratorType
from typing import Any

from .sites import Site

MAX_PADDED_NUMBERS, MAX_PADDED_OBJECTS = 2_000_000, 100_000
_MAX_OWNERS = 16  # of the counters and lists of one site
_SHORT_LIST = 10  # such a list names phases or settings, and each deserves its turn
_STEP_FIELDS = ("step", "global_step", "steps", "iteration")
_RANGE_ITERATORS = (type(iter(range(0))), type(iter(range(2**70))))


class Follower:
    name = ""

    def position(self) -> int | None:
        """A number that changes by the same amount in each round. None if it is gone."""
        raise NotImplementedError

    def move(self, amount: int, rate: int) -> bool:
        """Move on, and say whether that could be done. `rate` is one round's amount."""
        raise NotImplementedError

    def remaining(self) -> int | None:
        """The items that are left, if it has an end."""
        return None


class Variable(Follower):
    """A counter, or a list that grows: an attribute, a key, a global or a closure's cell."""

    def __init__(self, name: str, owner: Any, key: Any, is_item: bool) -> None:
        self.name = name
        self.owner, self._key = owner, key
        self._get: Any = operator.getitem if is_item else getattr
        self._set: Any = operator.setitem if is_item else setattr

    def value(self) -> Any:
        try:
            return self._get(self.owner, self._key)
        except (LookupError, AttributeError, ValueError):  # deleted since
            return None

    def position(self) -> int | None:
        value = self.value()
        return len(value) if is_list(value) else whole_number(value)

    def move(self, amount: int, rate: int) -> bool:
        value = self.value()
        if is_list(value):
            return _pad(value, amount, rate)
        try:
            self._set(self.owner, self._key, value + amount)
        except (AttributeError, OverflowError):  # a frozen dataclass; a narrow integer type
            return False
        return True


class StateStep(Variable):
    """The `step` of a state that is fed back, such as Flax's `TrainState`."""

    def position(self) -> int | None:
        state = self.value()
        return whole_number(_fields_of(state).get(step_field(state)))

    def move(self, amount: int, rate: int) -> bool:
        state = self.value()
        fields, name = _fields_of(state), step_field(state)
        if not name:
            return False
        fields[name] = fields[name] + amount
        if isinstance(state, tuple):
            self._set(self.owner, self._key, type(state)._make(fields.values()))  # type: ignore[attr-defined]
        return True


def step_field(state: Any) -> str:
    """The name under which a state counts its steps. Empty for anything else."""
    fields = _fields_of(state)
    return next((name for name in _STEP_FIELDS if whole_number(fields.get(name)) is not None), "")


def _fields_of(state: Any) -> dict[str, Any]:
    """Of a dict or a dataclass, even a frozen one, the live fields; of a named tuple, a copy."""
    if isinstance(state, tuple) and hasattr(state, "_asdict"):
        return dict(state._asdict())
    if hasattr(type(state), "__dataclass_fields__"):
        return getattr(state, "__dict__", {})
    return state if type(state) is dict else {}


def number(value: Any) -> int | float | None:
    """A plain number, also of an array with one element. None for NaN and anything else."""
    if type(value) not in (int, float) and getattr(type(value), "item", None):
        with suppress(Exception):  # a tracer, or a tensor with no values
            value = value.item() if tuple(value.shape) in ((), (1,)) else None
    return value if type(value) in (int, float) and value == value else None


def whole_number(value: Any) -> int | None:
    found = number(value)
    return None if found is None or found % 1 else int(found)


def is_list(value: object) -> bool:
    return type(value) is list or type(value) is deque


def _pad(items: Any, amount: int, rate: int) -> bool:
    """Repeat the last round's items, so that `history[epoch]` and a plot of it still work."""
    if rate < 0:
        return False
    last = [items[index] for index in range(-min(rate, len(items)), 0)]
    parts = [part for item in last for part in (item if type(item) is tuple else [item])]
    if any(isinstance(part, str) or hasattr(part, "__fspath__") for part in parts):
        return False  # they may name files, which the job would then remove twice
    is_numbers = all(isinstance(part, int | float) for part in parts)
    if amount > (MAX_PADDED_NUMBERS if is_numbers else MAX_PADDED_OBJECTS):
        return False
    items.extend(itertools.islice(itertools.cycle(last), amount))
    return True


class Sequence(Follower):
    """An iterator over a range, a list or the like."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator
        self.is_range = isinstance(iterator, _RANGE_ITERATORS)
        self.is_short = not self.is_range and operator.length_hint(iterator) < _SHORT_LIST

    def position(self) -> int:
        return -self.remaining()

    def remaining(self) -> int:
        return int(self._iterator.__length_hint__())

    def move(self, amount: int, rate: int) -> bool:
        amount = min(amount, self.remaining())
        if self.is_range:  # from Python 3.12 its state is None, and setting it is relative
            self._iterator.__setstate__((self._iterator.__reduce__()[2] or 0) + amount)
        else:
            consume(self._iterator, amount)
        return True


class Slice(Follower):
    """`itertools.islice`, while Python lets us read its state."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def position(self) -> int | None:
        return self._state()[0]

    def remaining(self) -> int | None:
        count, stop = self._state()
        return None if count is None or stop is None else stop - count

    def move(self, amount: int, rate: int) -> bool:
        with _no_warnings():
            self._iterator.__setstate__((self.position() or 0) + amount)
        return True

    def _state(self) -> tuple[int | None, int | None]:
        try:
            with _no_warnings():
                _, (_, _, stop, _), count = self._iterator.__reduce__()
        except (TypeError, ValueError):  # Python 3.14, or it is used up
            return None, None
        return count, stop


@contextmanager
def _no_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


class Index(Follower):
    """`enumerate` or `itertools.count`. Neither can be set, so what they yield is renumbered."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator
        self.is_endless = isinstance(iterator, itertools.count)
        self.shift = 0

    def position(self) -> int | None:
        coming = self._coming()
        return None if coming is None else coming[0] + self.shift

    def move(self, amount: int, rate: int) -> bool:
        self.shift += amount
        return True

    def renumber(self, item: Any) -> Any:
        coming = self._coming()
        last = coming and coming[0] - coming[1]
        parts = list(item) if type(item) is tuple else [item]
        for slot, part in enumerate(parts):
            if type(part) is int and part == last:
                parts[slot] += self.shift
                return tuple(parts) if type(item) is tuple else parts[0]
        return item

    def _coming(self) -> tuple[int, int] | None:
        """The next number, and the step."""
        if isinstance(self._iterator, enumerate):
            return self._iterator.__reduce__()[1][1], 1  # type: ignore[return-value]
        words = repr(self._iterator).removeprefix("count(").removesuffix(")").split(", ")
        if not all(word.lstrip("-").isdigit() for word in words):
            return None
        return int(words[0]), int(words[1]) if words[1:] else 1


def consume(iterator: Iterator[Any], count: int) -> None:
    deque(itertools.islice(iterator, count), maxlen=0)


def iterators_inside(root: object, depth: int = 8) -> Iterator[Follower]:
    """The followers that feed an iterator, through zip, tqdm and any other suspended generator."""
    if isinstance(root, enumerate | itertools.count):
        yield Index(root)
    elif isinstance(root, itertools.islice):
        yield Slice(root)
    elif type(root).__module__ == "builtins" and hasattr(root, "__length_hint__"):
        yield Sequence(root)
        return
    is_wrapper = type(root).__module__ in ("builtins", "itertools") and hasattr(root, "__next__")
    if depth and (is_wrapper or isinstance(root, FrameType)):
        for part in _parts(root):
            yield from iterators_inside(part, depth - 1)


def _parts(root: object) -> Iterable[object]:
    parts = gc.get_referents(root)
    if isinstance(root, zip | map):
        parts = [inner for part in parts if type(part) is tuple for inner in part]
    has_frame = isinstance(root, GeneratorType)  # before Python 3.11 its frame holds its values
    wanted = (
        p for p in parts if hasattr(type(p), "__next__") or (has_frame and type(p) is FrameType)
    )
    return {id(part): part for part in wanted}.values()


class Registry:
    """The followers that the job has touched lately, for a loop to pick from."""

    def __init__(self) -> None:
        self.sources: list[Callable[[], Iterable[Follower]]] = []
        self._variables: dict[tuple[int, Any], Variable] = {}
        self._keys_of_site: dict[Site, deque[tuple[int, Any]]] = {}
        self._pulled: dict[Site, Any] = {}

    def touch(self, site: Site, owner: Any, key: Any, is_item: bool, kind: type[Variable]) -> None:
        if (id(owner), key) not in self._variables:
            keys = self._keys_of_site.setdefault(site, deque())
            if len(keys) == _MAX_OWNERS:
                self._variables.pop(keys.popleft(), None)
            keys.append((id(owner), key))
            self._variables[id(owner), key] = kind(site.name, owner, key, is_item)

    def pull(self, site: Site, iterator: Any) -> None:
        if type(iterator).__module__ in ("builtins", "itertools"):
            self._pulled[site] = iterator

    def pulled(self) -> list[Any]:
        """The iterators that `next` was called on."""
        return list({id(iterator): iterator for iterator in self._pulled.values()}.values())

    def current(self) -> list[Follower]:
        return [*self._variables.values(), *(f for source in self.sources for f in source())]

    def release(self) -> None:
        """Let go of what only we still hold, such as the predictions of a finished evaluation."""
        for key, variable in list(self._variables.items()):
            if sys.getrefcount(variable.owner) <= 2:
                del self._variables[key]
        for site in [site for site in self._pulled if sys.getrefcount(self._pulled[site]) <= 2]:
            del self._pulled[site]


registry = Registry()
