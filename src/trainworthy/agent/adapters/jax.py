"""JAX has no optimizer to hook: a step is a call whose result is fed back into the next."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import hooks
from ..hooks import Signal
from ..progress import progress
from ..skip import probes
from ..skip.sites import Site

_NOT_WEIGHTS = re.compile(
    r"loss|metric|key|rng|cache|batch|grad|total|acc|logit|obs|env|^[xyhz]s?$"
)

state_updated: Signal[[Site, list[Any]]] = Signal()  # the arrays of floats that were fed back
_differentiates = False


def install() -> None:
    hooks.when_imported("jax", _patch)
    probes.fed_back.connect(_note)


def _patch(jax: ModuleType) -> None:
    for name in ("grad", "value_and_grad", "vjp", "jacrev", "jacfwd"):
        hooks.wrap(jax, name, _differentiate)


def _differentiate(transform: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    global _differentiates
    _differentiates = True
    return transform(*arguments, **keywords)


def _note(site: Site, value: Any) -> None:
    if _differentiates and not _NOT_WEIGHTS.search(site.name) and (weights := floats_in(value)):
        note_update(site, weights, site)


def floats_in(tree: Any) -> list[Any]:
    """Return the arrays of floats in a pytree; none while it is being traced."""
    jax = sys.modules["jax"]
    try:
        arrays = [leaf for leaf in jax.tree_util.tree_leaves(tree) if isinstance(leaf, jax.Array)]
    except (TypeError, ValueError):  # it is no pytree, such as a dict whose keys cannot be sorted
        return []
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return []
    return [array for array in arrays if jax.dtypes.issubdtype(array.dtype, jax.numpy.floating)]


def note_update(site: Site, arrays: list[Any], updater: object) -> None:
    with hooks.on_the_jobs_clock():
        sys.modules["jax"].block_until_ready(arrays)
    if arrays:
        state_updated.relay(site, arrays)
    progress.count_update(updater)
