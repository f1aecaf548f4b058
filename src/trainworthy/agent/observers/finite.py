"""The first loss, gradient or weight that is NaN or infinite."""

from __future__ import annotations

import math
import sys
from typing import Any

from .. import channel, torch_hooks
from ..adapters.jax import state_updated
from ..frames import user_line
from ..progress import progress
from ..rehearse import optimizers
from ..rehearse.options import Options
from ..skip.sites import Site
from . import tensors
from .events import NotFinite

_MAX_REPORTS = 6
_reports = 0
_masks: set[int] | None = None  # parameters that hold an infinity from the start, on purpose


def install(options: Options) -> None:
    tensors.install()
    torch_hooks.backward_started.connect(_check_loss)
    torch_hooks.update_started.connect(_check_gradients)
    torch_hooks.update_ended.connect(_check_weights)
    state_updated.connect(_check_arrays)


def _is_due() -> bool:
    return _reports < _MAX_REPORTS and progress.steps < tensors.WATCHED_STEPS


def _broken(parameters: list[Any], values: list[Any]) -> list[Any]:
    pairs = zip(parameters, tensors.extremes(values), strict=True)
    return [parameter for parameter, largest in pairs if not math.isfinite(largest)]


def _check_loss(loss: Any) -> None:
    largest = tensors.extremes(tensors.tensors_in(loss)) if _is_due() else []
    may_overflow = torch_hooks.last_scaler() is not None  # the scale is part of this loss
    if any(math.isnan(value) or (math.isinf(value) and not may_overflow) for value in largest):
        parameters = [p for model in tensors.models.values() for p in model.parameters()]
        if not progress.steps and (broken := _broken(parameters, parameters)):
            _report("initial weight", tensors.named(broken))
        _report("loss", [])


def _check_gradients(optimizer: Any) -> None:
    global _masks
    parameters = optimizers.parameters_of(optimizer)
    if _masks is None:
        _masks = set(map(id, _broken(parameters, parameters)))
    # A fused optimizer is stepped with a scaler's overflow, and drops the step itself.
    if _is_due() and getattr(optimizer, "found_inf", None) is None:
        broken = _broken(parameters, [parameter.grad for parameter in parameters])
        if broken:
            _report("gradient", tensors.named(broken))


def _check_weights(optimizer: Any) -> None:
    parameters = [p for p in optimizers.parameters_of(optimizer) if id(p) not in (_masks or ())]
    if _is_due() and (broken := _broken(parameters, parameters)):
        _report("weight", tensors.named(broken))


def _check_arrays(site: Site, arrays: list[Any]) -> None:
    numpy = sys.modules["numpy"]
    # A step spreads a NaN through whole arrays, so their first values tell. Masks may be -inf.
    heads = (numpy.asarray(array.ravel()[:4096], "float32") for array in arrays)
    if _is_due() and any(numpy.isnan(head).any() for head in heads):
        _report("weight", [site.name])


def _report(what: Any, names: list[str]) -> None:
    global _reports
    _reports += 1
    channel.emit(
        NotFinite(
            what=what,
            names=names[:50],
            step=progress.step + 1,
            line=user_line(),
            is_after_skip=progress.step > progress.steps,
            is_scaled=torch_hooks.last_scaler() is not None,
        )
    )
