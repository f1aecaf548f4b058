"""Whether a next-token model sees later tokens, and how far its targets are shifted.

After a step the model is called again on that step's batch, with some tokens of one row changed.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import channel, torch_hooks
from ..events import Frame
from ..frames import user_line
from ..progress import progress, step_ended
from ..rehearse.options import Options
from . import sequences, targets, tensors, values
from .events import Causality

_STEPS = 3  # in which to find a batch that tells
_MIN_POSITIONS = 6
_GATHERS_WEIGHTS = re.compile(r"Sharded|FSDP|DeepSpeed")  # with a collective, in every call
# Parallel layers need their peers; experts share a capacity; an autoencoder sees all by design.
_NOT_PROBED = re.compile(r"Parallel|(?i:moe|expert|vae|autoenc|latent|logvar)")


@dataclass
class _Call:
    model: Any
    arguments: dict[int | str, Any]
    line: Frame | None
    autocast: Any  # its dtype, if it was on
    labels: list[targets.Use]


class _Alignment(NamedTuple):
    """The targets are the ids of this argument, `shift` positions further on."""

    argument: int | str
    is_time_first: bool
    shift: int
    trained: Any  # (rows, positions): where there is a target
    classes: int


_call: _Call | None = None
_is_done = False


def install(options: Options) -> None:
    targets.install()
    sequences.install()
    torch_hooks.forward_started.connect(_note_call)
    targets.used.connect(_note_labels)
    step_ended.connect(_probe)


def _note_call(model: Any, arguments: Any, keywords: Any) -> None:
    global _call
    torch, given = sys.modules["torch"], dict(enumerate(arguments)) | keywords
    if _is_done or not torch.is_grad_enabled() or next(model.parameters(), None) is None:
        return
    if (ids := next(iter(_token_arguments(given).values()), None)) is not None:
        device = ids.device.type
        is_cast = hasattr(torch, "get_autocast_dtype") and torch.is_autocast_enabled(device)
        _call = _Call(model, given, user_line(), is_cast and torch.get_autocast_dtype(device), [])


def _token_arguments(arguments: dict[int | str, Any]) -> dict[int | str, Any]:
    named = {k: v for k, v in arguments.items() if not re.search("label|target|mask|pos", str(k))}
    found = {key: tensors.local(value) for key, value in named.items()}
    return {
        k: v for k, v in found.items() if v is not None and v.ndim == 2 and values.is_integer(v)
    }


def _note_labels(use: targets.Use) -> None:
    if _call and use.kind == "label":
        _call.labels.append(use)


def _probe() -> None:
    global _call, _is_done
    call, _call, _is_done = _call, None, _is_done or progress.steps >= _STEPS
    found = [match for use in call.labels for match in _alignments(call, use)] if call else []
    if not call or not found:
        return
    _is_done, model = True, tensors.unwrapped(call.model)
    if any(_GATHERS_WEIGHTS.search(type(layer).__name__) for layer in call.model.modules()):
        return
    names = [f"{name} {type(layer).__name__}" for name, layer in model.named_modules()]
    is_split = any(hasattr(parameter, "placements") for parameter in model.parameters())
    if is_split or any(map(_NOT_PROBED.search, names)):
        return
    for alignment in found[:4]:
        try:
            leak = _leak(model, call, alignment)
        except Exception:  # it cannot be called again, or not with these tokens
            continue
        if leak is not None:
            is_half = bool(call.autocast) or next(model.parameters()).element_size() < 4
            name, shift = type(model).__name__, alignment.shift
            channel.emit(
                Causality(model=name, line=call.line, shift=shift, leak=leak, is_half=is_half)
            )


def _alignments(call: _Call, use: targets.Use) -> Iterator[_Alignment]:
    for key, given in _token_arguments(call.arguments).items():
        for is_time_first in (False, True):
            ids = given.T if is_time_first else given
            length, rest = divmod(use.values.numel(), len(ids))
            if rest or ids.shape[1] - length not in (0, 1) or length < 4:
                continue
            labels = use.values.to(ids.device)
            labels = labels.reshape(length, -1).T if is_time_first else labels.reshape(-1, length)
            trained = labels != use.ignored
            if (shift := _shift(ids, labels, trained)) is not None:
                yield _Alignment(key, is_time_first, shift, trained, use.size)


def _shift(ids: Any, labels: Any, trained: Any) -> int | None:
    end = ids.shape[1] - 2
    # Padding and repeated tokens would match at any shift.
    tells = trained[:, :end] & (ids[:, :end] != ids[:, 1:-1]) & (ids[:, 1:-1] != ids[:, 2:])
    if int(tells.sum()) < _MIN_POSITIONS:
        return None
    matches = ((labels[:, :end] == ids[:, n : end + n])[tells] for n in (1, 0, 2))
    return next((n for n, same in zip((1, 0, 2), matches, strict=True) if same.all()), None)


def _leak(model: Any, call: _Call, alignment: _Alignment) -> float | None:
    """How much later tokens move earlier logits, as a share of how much they move their own.

    None if this argument does not decide the logits, or if two equal calls differ.
    """
    original = call.arguments[alignment.argument]
    row = int(alignment.trained.sum(1).argmax())
    trained = alignment.trained[row].nonzero()[:, 0]
    before, after = trained[: len(trained) // 2], trained[len(trained) // 2 :][:64]
    before, changed = before[-64:], original.clone()
    ids = changed[:, row] if alignment.is_time_first else changed[row]
    ids[after] = ids[before[-1]].clone()
    first, second = (_logits(model, call, alignment, tokens, row) for tokens in (original, changed))
    early, late = (float((first[at] - second[at]).abs().float().mean()) for at in (before, after))
    if not late > 0:
        return None
    if early and not first.equal(_logits(model, call, alignment, original, row)):
        return None
    # A model that shifts its input itself does not show a token to that token's own position.
    if not alignment.shift and first[after[0]].equal(second[after[0]]):
        return None
    return early / late


def _logits(model: Any, call: _Call, alignment: _Alignment, ids: Any, row: int) -> Any:
    """Of one row, with shape (positions, classes)."""
    arguments = {**call.arguments, alignment.argument: ids}
    keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
    positional = [value for key, value in arguments.items() if isinstance(key, int)]
    linear, heads = sys.modules["torch"].nn.Linear, []
    with _undisturbed(model, call, ids.device) as stack:
        for layer in model.modules():  # a model may return its loss alone
            if isinstance(layer, linear) and layer.out_features == alignment.classes:
                stack.enter_context(layer.register_forward_hook(lambda *io: heads.append(io[2])))
        outputs = [*tensors.tensors_in(model.forward(*positional, **keywords)), *heads[-1:]]
    shape = (*ids.shape, alignment.classes)
    logits = next(t for t in outputs if t.shape in (shape, (ids.numel(), shape[2])))
    logits = logits.reshape(shape)
    return (logits[:, row] if alignment.is_time_first else logits[row]).clone()


@contextmanager
def _undisturbed(model: Any, call: _Call, device: Any) -> Iterator[ExitStack]:
    """Keep the job's random state, and BatchNorm's statistics."""
    torch = sys.modules["torch"]
    with ExitStack() as stack:
        devices = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        stack.enter_context(torch.no_grad())
        if call.autocast:
            stack.enter_context(torch.autocast(device.type, call.autocast, cache_enabled=False))
        for layer in model.modules():
            if layer.training and getattr(layer, "track_running_stats", False):
                layer.training = False
                stack.callback(setattr, layer, "training", True)
        yield stack
