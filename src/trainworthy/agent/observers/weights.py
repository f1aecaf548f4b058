"""Whether a step changes the weights."""

from __future__ import annotations

import weakref
from dataclasses import replace
from itertools import count
from typing import Any

from .. import channel, crashes, torch_hooks
from ..adapters.jax import state_updated
from ..frames import user_line
from ..progress import progress, step_ended
from ..rehearse import optimizers
from ..rehearse.options import Options
from ..skip.sites import Site
from . import tensors
from .events import Updates

_numbers = count()


class _Watch:
    def __init__(self, kind: str, line: Any, first: list[Any], dtype: str) -> None:
        self.first = self.before = first
        self.is_live = False  # this step has a rate and a gradient
        self.facts = Updates(
            steps=0,
            with_rate=0,
            with_gradient=0,
            changed=0,
            backwards=0,
            number=next(_numbers),
            kind=kind,
            line=line,
            had_gradient=False,
            was_reached=False,
            is_moved=False,
            dtype=dtype,
        )

    def note(self, **changes: Any) -> None:
        self.facts = replace(self.facts, **changes)


_watches: weakref.WeakKeyDictionary[Any, _Watch] = weakref.WeakKeyDictionary()


def install(options: Options) -> None:
    tensors.install()
    torch_hooks.backward_ended.connect(_after_backward)
    torch_hooks.update_started.connect(_before_update)
    torch_hooks.update_ended.connect(_after_update)
    torch_hooks.update_dropped.connect(lambda optimizer: _watches.pop(optimizer, None))
    step_ended.connect(_report_idle)
    crashes.exiting.connect(_report_idle)
    state_updated.connect(_after_jax_step)


def _watch_of(optimizer: Any) -> _Watch:
    if optimizer not in _watches:
        parameters = optimizers.parameters_of(optimizer)
        dtype = str(parameters[0].dtype).removeprefix("torch.") if parameters else ""
        line, first = optimizers.made_at.get(optimizer), tensors.checksums(parameters)
        _watches[optimizer] = _Watch(type(optimizer).__name__, line, first, dtype)
    return _watches[optimizer]


def _after_backward(loss: Any) -> None:
    for optimizer in list(optimizers.made_at) if progress.steps < tensors.WATCHED_STEPS else ():
        watch, parameters = _watch_of(optimizer), optimizers.parameters_of(optimizer)
        if not watch.facts.had_gradient:
            is_reached = any(parameter.grad is not None for parameter in parameters)
            watch.note(
                was_reached=watch.facts.was_reached or is_reached,
                had_gradient=tensors.has_gradient(parameters),
            )


def _before_update(optimizer: Any) -> None:
    watch = _watch_of(optimizer)
    if watch.facts.changed:
        _note_stall(watch, optimizer)
        return
    parameters, facts = optimizers.parameters_of(optimizer), watch.facts
    rates = optimizers.rates_of(optimizer)
    has_rate, has_gradient = not rates or any(rates), tensors.has_gradient(parameters)
    watch.before, watch.is_live = tensors.checksums(parameters), has_rate and has_gradient
    watch.note(
        line=user_line(),
        steps=facts.steps + 1,
        with_rate=facts.with_rate + has_rate,
        with_gradient=facts.with_gradient + has_gradient,
    )


def _note_stall(watch: _Watch, optimizer: Any) -> None:
    """A model that is replaced or frozen on the way leaves its optimizer no gradient."""
    facts = watch.facts
    if all(p.grad is None for p in optimizers.parameters_of(optimizer)):
        start = facts.stalled_from if facts.stalled_steps else progress.step + 1
        watch.note(stalled_steps=facts.stalled_steps + 1, stalled_from=start)
    else:
        watch.note(stalled_steps=0)
    if watch.facts != facts and watch.facts.stalled_steps <= tensors.WATCHED_STEPS:
        channel.emit(watch.facts)


def _after_update(optimizer: Any) -> None:
    watch = _watch_of(optimizer)
    if not watch.facts.changed and progress.steps < tensors.WATCHED_STEPS:
        after = tensors.checksums(optimizers.parameters_of(optimizer))
        changed = int(watch.is_live and after != watch.before)
        watch.note(changed=changed, is_moved=after != watch.first, backwards=progress.backwards)
        channel.emit(watch.facts)


def _report_idle() -> None:
    """An optimizer that never steps sends nothing by itself."""
    for optimizer, watch in list(_watches.items()) if progress.steps < 8 else ():
        if not watch.facts.steps and not isinstance(optimizer, Site):
            now = tensors.checksums(optimizers.parameters_of(optimizer))
            watch.note(is_moved=now != watch.first, backwards=progress.backwards)
            channel.emit(watch.facts)


def _after_jax_step(site: Site, arrays: list[Any]) -> None:
    watch = _watches.get(site)
    if (watch and watch.facts.changed) or progress.steps >= tensors.WATCHED_STEPS:
        return
    sums = [hash(bytes(array.ravel()[:4096].__array__().data)) for array in arrays]
    if watch is None:
        _watches[site] = _Watch(site.name, site.at, sums, str(arrays[0].dtype))
        return
    steps, is_moved = watch.facts.steps + 1, sums != watch.first
    watch.note(steps=steps, with_rate=steps, with_gradient=steps, changed=int(is_moved))
    channel.emit(watch.facts)
