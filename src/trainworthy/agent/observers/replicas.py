"""Checksums of each rank's weights, for the parent to compare. No collective is added."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from .. import channel, hooks, torch_hooks
from ..frames import user_line
from ..progress import progress, step_ended
from ..rehearse import optimizers
from ..rehearse.options import Options
from . import collectives, tensors
from .events import Replica, Weight

_STEPS = (2, 4, 8, 12)  # real ones
_MAX_WEIGHTS = 3000

_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
_before: dict[int, int] = {}
_collectives = 0


def install(options: Options) -> None:
    tensors.install()
    collectives.listen()
    collectives.issued.connect(_count)
    torch_hooks.update_started.connect(_note_first_weights)
    step_ended.connect(_report)
    hooks.when_imported(
        "torch",
        lambda torch: hooks.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", _wrap),
    )


def _wrap(init: Callable[..., None], wrapper: Any, /, *arguments: Any, **keywords: Any) -> None:
    init(wrapper, *arguments, **keywords)
    _wrappers.add(wrapper)


def _count(name: str, collective: Any, arguments: Any, keywords: Any) -> None:
    """Count those that could carry weights or gradients, and not just a loss."""
    global _collectives
    sizes = (tensor.numel() for tensor in tensors.tensors_in((arguments, keywords)))
    _collectives += bool(progress.forwards and any(size > 4 for size in sizes))


def _note_first_weights(optimizer: Any) -> None:
    if channel.world_size() > 1 and not progress.steps:
        parameters = optimizers.parameters_of(optimizer)
        _before.update(zip(map(id, parameters), tensors.checksums(parameters), strict=True))


def _report() -> None:
    if progress.steps not in _STEPS or not _before:
        return
    distributed = sys.modules["torch.distributed"]
    models = list(tensors.models.values())
    layers = [layer for model in models for layer in model.modules()]
    wrappers = [w for w in _wrappers if w.process_group.size() == distributed.get_world_size()]
    ignored = {name for wrapper in wrappers for name in wrapper.parameters_to_ignore}
    wrapped = {id(p) for wrapper in wrappers for p in wrapper.parameters()}
    is_sharded = any(_shards(layer) for layer in layers) or len(wrappers) < len(_wrappers)
    norms = {id(p) for m in layers if "Norm" in type(m).__name__ for p in m.parameters(False)}
    names, held = tensors.names(), optimizers.held_parameters()
    own = {key: held[key] for key in _before if key in held and key in names}
    own = {k: p for k, p in own.items() if names[k] not in ignored and not hasattr(p, "placements")}
    own = dict(list(own.items())[:_MAX_WEIGHTS])
    sums = tensors.checksums(own.values())
    kind: Any = "ddp" if wrapped & own.keys() else "none"
    if given := [hook for wrapper in wrappers for hook in getattr(wrapper, "_comm_hooks", ())]:
        kind = "local-sgd" if "localsgd" in repr(given).lower() else "hooked"
    channel.emit(
        Replica(
            step=progress.steps,
            weights=[
                Weight(names[key], parameter.numel(), _before[key], total, key in norms)
                for (key, parameter), total in zip(own.items(), sums, strict=True)
            ],
            wrapper="sharded" if is_sharded else kind,
            is_bypassed=bool(wrappers) and not any(id(w) in tensors.models for w in wrappers),
            collectives=_collectives,
            line=user_line(),
        )
    )


def _shards(layer: Any) -> bool:
    names = [kind.__name__ for kind in type(layer).__mro__]
    return any(word in name for name in names for word in ("FullySharded", "FSDP", "DeepSpeed"))
