"""What a job that has loaded a checkpoint has restored, by the time of its first step."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from .. import channel, hooks, torch_hooks
from ..events import Frame
from ..frames import innermost_user_frame, user_line
from ..hooks import Signal
from ..progress import progress
from ..rehearse import audit, optimizers, phases
from ..rehearse.options import Options
from ..skip import schedulers
from . import tensors
from .events import Restored

_COUNTER = re.compile(r"step|epoch|iter|start|first|update", re.IGNORECASE)
_LIMIT = re.compile(r"max|total|every|interval|freq|warm|(step|epoch|iter)s$|^n_|^num_|per_")


@dataclass
class _Loaded:
    line: Frame | None = None
    has_loaded: bool = False
    counters: set[int] = field(default_factory=set)
    contents: set[tuple[int, int]] = field(default_factory=set)
    has_moments: bool = False
    has_schedule: bool = False
    unmatched_keys: list[str] = field(default_factory=list)
    pending: dict[str, Any] | None = None  # what is known just before the first update


_state = _Loaded()
_loaded: Signal[[Any]] = Signal()
_matched: Signal[[Any, Any]] = Signal()


def install(options: Options) -> None:
    tensors.install()
    hooks.when_imported("torch", _patch)
    _loaded.connect(_note_checkpoint)
    _matched.connect(_note_keys)
    audit.opened.connect(_note_file)
    torch_hooks.update_started.connect(_before_first_update)
    torch_hooks.update_ended.connect(_after_first_update)


def _patch(torch: ModuleType) -> None:
    hooks.wrap(torch, "load", _load)
    hooks.wrap(torch.nn.Module, "load_state_dict", _load_weights)


def _load(load: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    checkpoint = load(*arguments, **keywords)
    _loaded.send(checkpoint)
    return checkpoint


def _load_weights(load: Callable[..., Any], model: Any, /, *rest: Any, **keywords: Any) -> Any:
    keys = load(model, *rest, **keywords)
    _matched.send(rest[0] if rest else keywords.get("state_dict"), keys)
    return keys


def _note_file(path: str, is_written: bool) -> None:
    _state.has_loaded |= not is_written and path.endswith(phases.CHECKPOINT_SUFFIXES)


def _note_keys(given: Any, keys: Any) -> None:
    if progress.steps:
        return
    _state.has_loaded = True
    is_unmatched = given and len(getattr(keys, "unexpected_keys", ())) == len(given)
    # A job may try one spelling of the keys, and then another.
    _state.unmatched_keys = list(given)[:3] if is_unmatched and keys.missing_keys else []
    _state.line = user_line() if _state.unmatched_keys else _state.line


def _note_checkpoint(checkpoint: Any) -> None:
    if progress.steps or not isinstance(checkpoint, Mapping):
        return
    _state.has_loaded = True
    counters = {v for k, v in checkpoint.items() if _is_counter(k, v) and v > 0}
    parts = [checkpoint, *(part for part in checkpoint.values() if isinstance(part, Mapping))]
    _state.has_moments |= any("param_groups" in part and part.get("state") for part in parts)
    _state.has_schedule |= any(part.get("last_epoch", 0) for part in parts[1:])
    _state.line = user_line() if counters or not _state.line else _state.line
    if counters:
        _state.counters |= counters
        weights = [t for part in parts if "param_groups" not in part for t in part.values()]
        _state.contents |= _contents(list(tensors.tensors_in(weights, depth=1)))


def _is_counter(name: Any, value: Any) -> bool:
    is_named = isinstance(name, str) and _COUNTER.search(name) and not _LIMIT.search(name)
    return type(value) is int and bool(is_named)


def _contents(values: list[Any]) -> set[tuple[int, int]]:
    pairs = zip((value.numel() for value in values), tensors.checksums(values), strict=True)
    return {(size, total) for size, total in pairs if total}


def _before_first_update(optimizer: Any) -> None:
    if progress.steps or _state.pending is not None:
        return
    running = set(_counters_in_use())
    saved_step = next((n for n in _state.counters if running & {n, n + 1, n + 2}), None)
    parameters = optimizers.parameters_of(optimizer)
    own = _contents(parameters) if _state.contents else set()
    is_comparable = {size for size, _ in own} <= {size for size, _ in _state.contents}
    is_cast = any(str(parameter.dtype) != "torch.float32" for parameter in parameters)
    own_schedulers = [
        scheduler for scheduler in schedulers.outermost() if "Plateau" not in str(type(scheduler))
    ]
    _state.pending = {
        "saved_step": saved_step,
        "lacks_weights": bool(own and is_comparable and not is_cast and not own & _state.contents),
        "lacks_moments": not any(optimizer.state.values()),
        "lacks_schedule": any(scheduler.last_epoch == 0 for scheduler in own_schedulers),
    }


def _after_first_update(optimizer: Any) -> None:
    if progress.steps or not _state.pending:
        return
    facts, _state.pending = _state.pending, {}
    has_moments = any(any(v is not None for v in s.values()) for s in optimizer.state.values())
    channel.emit(
        Restored(
            **{**facts, "lacks_moments": facts["lacks_moments"] and has_moments},
            line=_state.line,
            has_loaded=_state.has_loaded,
            unmatched_keys=_state.unmatched_keys,
            saved_counter=max(_state.counters, default=0) > 1,
            saved_moments=_state.has_moments,
            saved_schedule=_state.has_schedule,
        )
    )


def _counters_in_use() -> Iterator[int]:
    """The counters above 1 of the user's running functions. Fine-tuning starts them afresh."""
    frame = innermost_user_frame(sys._getframe()) if _state.counters else None
    while frame is not None:
        variables = dict(frame.f_locals)
        variables |= getattr(variables.get("self"), "__dict__", {})
        yield from (v for name, v in variables.items() if _is_counter(name, v) and v > 1)
        frame = innermost_user_frame(frame.f_back)
