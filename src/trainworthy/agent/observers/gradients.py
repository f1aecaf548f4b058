"""Whether gradients are cleared between steps, kept between micro-batches, and clipped in time."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .. import channel, hooks, torch_hooks
from ..events import Frame
from ..frames import user_line
from ..hooks import Signal
from ..progress import progress
from ..rehearse import optimizers
from ..rehearse.options import Options
from . import tensors
from .events import GradientFault

_SIGHTINGS = 2  # before it is reported


@dataclass
class _Probe:
    """One parameter of an optimizer, from one of its steps to the next."""

    parameter: Any
    left_by_step: int  # the checksum of its gradient
    is_kept: bool | None = None  # None until the next backward pass
    last_backward: Frame | None = None
    is_discarded: bool = False


_probes: weakref.WeakKeyDictionary[Any, _Probe] = weakref.WeakKeyDictionary()
_sightings: Counter[tuple[str, Frame | None]] = Counter()
_clipping: Signal[[Any]] = Signal()
_backwards_at_step = 0
_has_clipped_in_time = False


def install(options: Options) -> None:
    tensors.install()
    torch_hooks.backward_started.connect(_before_backward)
    torch_hooks.update_started.connect(_before_update)
    torch_hooks.update_ended.connect(_after_update)
    torch_hooks.update_dropped.connect(lambda optimizer: _probes.pop(optimizer, None))
    _clipping.connect(_note_clip)
    hooks.when_imported("torch", lambda torch: hooks.wrap(torch.nn.utils, "clip_grad_norm_", _clip))


def _before_backward(loss: Any) -> None:
    line = user_line()
    for probe in list(_probes.values()):
        is_clear = not tensors.has_gradient([probe.parameter])
        if probe.is_kept is None:
            same = tensors.checksums([probe.parameter.grad]) == [probe.left_by_step]
            probe.is_kept = same and not is_clear
        elif is_clear:  # as after a GAN's generator pass; from the same line, it is a loss
            probe.is_kept = False
        is_repeat = probe.last_backward == line and progress.backwards > _backwards_at_step
        probe.is_discarded, probe.last_backward = is_clear and is_repeat, line


def _before_update(optimizer: Any) -> None:
    # A scaler hands its scale to a fused optimizer, which unscales as it steps.
    is_fused = getattr(optimizer, "found_inf", None) is not None
    if len(optimizers.made_at) == 1 and not is_fused and _are_scaled():
        _sight("stepped-scaled", user_line(), [])


def _after_update(optimizer: Any) -> None:
    global _backwards_at_step
    _backwards_at_step = progress.backwards
    probe = _probes.pop(optimizer, None)
    has_gradient = probe is not None and tensors.has_gradient([probe.parameter])
    if probe and has_gradient and probe.is_kept:
        _sight("kept", user_line(), tensors.named([probe.parameter]))
    # LBFGS and SAM clear them between the passes of one step.
    if probe and has_gradient and probe.is_discarded and not torch_hooks.has_repeated_closure():
        _sight("discarded", probe.last_backward, [])
    if progress.steps < tensors.WATCHED_STEPS:
        # The last has a gradient in every pass more surely than an embedding or an expert.
        candidates = reversed(optimizers.parameters_of(optimizer))
        chosen = next((p for p in candidates if tensors.has_gradient([p])), None)
        if chosen is not None:
            _probes[optimizer] = _Probe(chosen, tensors.checksums([chosen.grad])[0])


def _clip(clip: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    _clipping.send(arguments[1] if arguments[1:] else keywords.get("max_norm"))
    return clip(*arguments, **keywords)


def _note_clip(max_norm: Any) -> None:
    global _has_clipped_in_time
    if not isinstance(max_norm, int | float) or max_norm > 100:  # it only measures the norm
        return
    is_in_time = progress.backwards > _backwards_at_step
    _has_clipped_in_time |= is_in_time
    if not _has_clipped_in_time and progress.steps and len(optimizers.made_at) == 1:
        _sight("clipped-early", user_line(), [])
    elif is_in_time and _are_scaled():
        _sight("clipped-scaled", user_line(), [])


def _are_scaled() -> bool:
    scaler = torch_hooks.last_scaler()
    if scaler is None or "xla" in type(scaler).__module__:
        return False
    unscaled = sys.modules[type(scaler).__mro__[-2].__module__].OptState.UNSCALED
    return not any(state["stage"] is unscaled for state in scaler._per_optimizer_states.values())


def _sight(kind: Any, line: Frame | None, names: list[str]) -> None:
    _sightings[kind, line] += 1
    if _sightings[kind, line] == _SIGHTINGS:
        channel.emit(GradientFault(kind=kind, line=line, names=names))
