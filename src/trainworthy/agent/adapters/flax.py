"""Flax's NNX updates its optimizer in place: a step is a call after which its count has risen."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import hooks
from ..progress import progress
from ..skip import probes
from ..skip.sites import Site
from . import jax

_optimizers: list[weakref.ref[Any]] = []
_counts: dict[int, int] = {}  # by the `id` of the counter, which an optimizer's copies share
_has_updated = False  # since we last looked for optimizers


def install() -> None:
    hooks.when_imported("flax.nnx", _patch)


def _patch(nnx: ModuleType) -> None:
    hooks.wrap(nnx.Optimizer, "update", _update)
    probes.step_called.connect(_look_for_step)


def _update(update: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """A jitted step calls it only once, and on a copy."""
    global _has_updated
    _has_updated |= all(known() is not arguments[0] for known in _optimizers)
    return update(*arguments, **keywords)


def _look_for_step(site: Site) -> None:
    global _has_updated
    nnx = sys.modules["flax.nnx"]
    if _has_updated:  # one that is restored or merged has run no `__init__` to hook
        found = (thing for thing in gc.get_objects() if issubclass(type(thing), nnx.Optimizer))
        _optimizers[:], _has_updated = map(weakref.ref, found), False
    for optimizer in filter(None, (known() for known in _optimizers)):
        counter = getattr(optimizer, "step", None)
        count = None if counter is None else counter[...]
        if count is None or isinstance(count, sys.modules["jax"].core.Tracer):
            continue
        if id(counter) not in _counts:
            progress.count_optimizer()
        if _counts.setdefault(id(counter), 0) != (steps := int(count.max())):
            _counts[id(counter)] = steps
            jax.note_update(site, jax.floats_in(nnx.state(optimizer)), id(counter))
