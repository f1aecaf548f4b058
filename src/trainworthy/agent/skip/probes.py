"""What rewritten code calls. Each probe hands back what it was given, and the job goes on."""

from __future__ import annotations

import builtins
import itertools
import sys
from _thread import get_ident
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from .. import hooks, torch_hooks
from ..hooks import Signal, entry_point
from ..progress import progress
from . import early_stops, marks, records, timers
from .followers import StateStep, Variable, is_list, number, registry, step_field, whole_number
from .loops import Loop
from .sites import SITES, Site

MAX_HITS = 200  # of one site between two computations: beyond that it is preparing data

running: list[Loop] = []  # outermost first
iteration_ended: Signal[[Loop]] = Signal()
loop_ended: Signal[[Loop, bool]] = Signal()  # and whether its iterator ran out
fed_back: Signal[[Site, Any]] = Signal()  # `state = step(state)`, where it is no counter
step_called: Signal[[Site]] = Signal()  # it has returned, and its names say that it may train
evaluation_called: Signal[[]] = Signal()  # of a function whose name says so
error_caught: Signal[[Site, BaseException]] = Signal()  # by a handler that takes any error
_compared: Signal[[Site, Any, Any]] = Signal()
_touched: Signal[[Site, Any, Any, bool]] = Signal()
_thread: int | None = None  # the one whose loops are followed, once it has a framework
_lefts: dict[str, Any] = {}
_hot: list[Site] = []
_unnoted: dict[Site, tuple[int, int]] = {}  # the last comparison of each site beyond MAX_HITS


def install() -> None:
    for name, probe in _PROBES.items():
        setattr(builtins, f"__trainworthy_{name}__", entry_point(probe))
    _compared.connect(_note_comparison)
    _touched.connect(_note_variable)


def switch_on() -> None:
    global _thread
    import threading

    _thread = threading.main_thread().ident


def cool_down(*_: object) -> None:
    """The job has computed something, so its sites count from 0 again."""
    while _hot:
        _hot.pop().hits = 0
    while _unnoted:  # or a replay buffer's position would seem to stand where it was long ago
        site, operands = _unnoted.popitem()
        _note_comparison(site, *operands)


@entry_point
def _site(key: str) -> Site | None:
    """The site, if what happens there now can matter to a training loop."""
    if get_ident() != _thread or progress.depth or progress.is_loader_worker:
        return None
    site = SITES.get(key)
    if site is None or site.hits > MAX_HITS or hooks.is_paused() or torch_hooks.is_updating():
        return None
    if not site.hits:
        _hot.append(site)
    site.hits += 1
    return site


def _for(key: str, iterable: Any) -> Any:
    if hooks.is_compiling() or (site := _site(key)) is None:
        return iterable
    return _iterate(hooks.uncompiled(Loop, site, iter(iterable)))


def _while(key: str) -> Any:
    if hooks.is_compiling() or (site := _site(key)) is None:
        return itertools.repeat(())
    return _iterate(hooks.uncompiled(Loop, site, None))


@entry_point
def _iterate(loop: Loop) -> Iterator[Any]:
    root = itertools.repeat(()) if loop.root is None else loop.root
    running.append(loop)
    has_run_out = False
    try:
        while True:
            try:
                item = next(root) if loop.stream is None else loop.stream.next(root.__next__)
            except StopIteration:
                has_run_out = True
                return
            loop.iteration += 1
            for index in loop.indices:
                item = index.renumber(item) if index.shift else item
            yield item
            del item
            if progress.step != loop.step or progress.inferences != loop.inferences:
                iteration_ended.send(loop)
    finally:
        running.remove(loop)
        if loop.rounds or progress.step != loop.first_step:
            loop_ended.send(loop, has_run_out)
            hooks.uncompiled(loop.finish)


def _left(key: str, value: Any) -> Any:
    if not hooks.is_compiling() and get_ident() == _thread:
        _lefts[key] = value
    return value


def _right(key: str, value: Any) -> Any:
    if not hooks.is_compiling() and get_ident() == _thread:
        left = _lefts.pop(key, None)
        if left is not None and type(left) is not str and (site := _site(key)):
            _compared.send(site, left, value)
        elif type(left) is type(value) is int and (site := SITES.get(key)) and site.hits > MAX_HITS:
            _unnoted[site] = left, value
    return value


def _against(key: str, value: Any, other: Any) -> Any:
    """Both sides of a comparison that the code only implies."""
    _left(key, value)
    _right(key, other)
    return value


def _note_comparison(site: Site, left: Any, right: Any) -> None:
    if site.is_timer:
        timers.compared(site, left, right)
    left = number(left)
    if left is None:
        return
    if site.name in ("In", "NotIn"):
        marks.looked_up(site, left, right)
    elif (right := number(right)) is not None:
        marks.compared(site, left, right)
        if site.name in marks.TESTS and float in (type(left), type(right)):
            site.was_true = site.was_true or marks.TESTS[site.name](left, right)


def _record(key: str, outcome: Any, improvement: bool) -> Any:
    if hooks.is_compiling() or (site := _site(key)) is None:
        return outcome
    return hooks.uncompiled(records.decide, site, outcome, improvement)


def _timer(key: str, outcome: Any) -> Any:
    if hooks.is_compiling() or (site := _site(key)) is None:
        return outcome
    return hooks.uncompiled(timers.decide, site, outcome)


def _stopping(key: str) -> None:
    early_stops.unreached.discard(key)


def _caught(key: str) -> None:
    if not hooks.is_compiling() and (site := _site(key)) and (error := sys.exc_info()[1]):
        error_caught.send(site, error)


def _name(key: str, read: Callable[[], Any]) -> None:
    if not hooks.is_compiling() and (site := _site(key)):
        if read.__closure__:
            _touched.send(site, read.__closure__[0], "cell_contents", False)
        elif site.name in read.__globals__:
            _touched.send(site, read.__globals__, site.name, True)


def _attribute(key: str, owner: Any, name: str) -> Any:
    if not hooks.is_compiling() and (site := _site(key)):
        _touched.send(site, owner, name, False)
    return owner


def _item(key: str, owner: Any, index: Any) -> None:
    if hooks.is_compiling() or not isinstance(owner, dict | list):
        return
    if isinstance(index, str | int) and (site := _site(key)):
        _touched.send(site, owner, index, True)


def _note_variable(site: Site, owner: Any, key: Any, is_item: bool) -> None:
    if not is_item and isinstance(getattr(type(owner), key, None), property):
        return  # reading it may do anything, and what it counts is kept elsewhere
    value = None
    with suppress(Exception):  # the job's own read of it will raise too
        value = owner[key] if is_item else getattr(owner, key, None)
    if "jax" in sys.modules and not isinstance(value, int | float):
        fed_back.relay(site, value)
    if is_list(value) or whole_number(value) is not None:
        registry.touch(site, owner, key, is_item, Variable)
    elif step_field(value):
        registry.touch(site, owner, key, is_item, StateStep)


def _next(key: str, iterator: Any) -> Any:
    if not hooks.is_compiling() and (site := _site(key)):
        hooks.uncompiled(registry.pull, site, iterator)
    return iterator


def _called(key: str) -> None:
    if step_called.listeners and not hooks.is_compiling() and (site := _site(key)):
        step_called.send(site)


def _evaluate() -> None:
    evaluation_called.send()


_PROBES: dict[str, Callable[..., Any]] = {
    "for": _for,
    "while": _while,
    "left": _left,
    "right": _right,
    "against": _against,
    "record": _record,
    "timer": _timer,
    "stopping": _stopping,
    "caught": _caught,
    "name": _name,
    "attribute": _attribute,
    "item": _item,
    "next": _next,
    "called": _called,
    "evaluate": _evaluate,
}
