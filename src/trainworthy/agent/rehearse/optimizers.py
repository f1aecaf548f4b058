"""The job's torch optimizers that are alive, and what they hold."""

from __future__ import annotations

import weakref
from typing import Any

from .. import torch_hooks
from ..events import Frame
from ..frames import user_line

made_at: weakref.WeakKeyDictionary[Any, Frame | None] = weakref.WeakKeyDictionary()


def install() -> None:
    torch_hooks.optimizer_made.connect(_note)


def _note(optimizer: Any) -> None:
    if type(optimizer).__hash__ is not None:
        made_at[optimizer] = user_line()


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def held_parameters() -> dict[int, Any]:
    """Return the parameters of all optimizers, by their `id`."""
    return {id(p): p for optimizer in list(made_at) for p in parameters_of(optimizer)}


def rates_of(optimizer: Any) -> list[float]:
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [float(rate) for rate in rates if rate is not None]
