"""Whether what gets a gradient is in an optimizer, and the reverse."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from typing import Any

from .. import channel, torch_hooks
from ..events import Frame
from ..frames import user_line
from ..progress import progress, step_ended
from ..rehearse import optimizers
from ..rehearse.options import Options
from . import tensors
from .events import Coverage

_REMADE_TIMES = 3


class _State:
    reached: dict[int, Any] = {}  # noqa: RUF012
    first: dict[int, int] = {}  # noqa: RUF012
    held: set[int] = set()  # noqa: RUF012
    walked: set[tuple[int, Frame | None]] = set()  # noqa: RUF012
    layers: list[tuple[Any, Frame | None]] = []  # noqa: RUF012
    remade: Counter[tuple[Frame | None, int]] = Counter()  # noqa: RUF012
    last_after: dict[int, int] = {}  # noqa: RUF012
    sent: Coverage | None = None


_seen_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()


def install(options: Options) -> None:
    tensors.install()
    torch_hooks.layer_started.connect(_note_layer)
    torch_hooks.backward_started.connect(_before_backward)
    torch_hooks.backward_ended.connect(_after_backward)
    torch_hooks.update_started.connect(_before_update)
    torch_hooks.update_ended.connect(_after_update)
    step_ended.connect(_report)


def _note_layer(layer: Any, arguments: Any) -> None:
    if progress.steps:
        torch_hooks.layer_started.disconnect(_note_layer)
    elif sys.modules["torch"].is_grad_enabled() and not progress.backwards:
        for parameter in layer.parameters(recurse=False):
            _State.layers.append((weakref.ref(parameter), user_line()))


def _before_backward(loss: Any) -> None:
    key = progress.steps, user_line()
    if progress.steps < tensors.WATCHED_STEPS and key not in _State.walked:
        _State.walked.add(key)
        _note_reached(getattr(node, "variable", None) for node in tensors.graph_of(loss))


def _after_backward(loss: Any) -> None:
    """A reentrant checkpoint hides its layers from the graph, but not their gradients."""
    if progress.steps < tensors.WATCHED_STEPS:
        parameters = (p for model in tensors.models.values() for p in model.parameters())
        _note_reached(p for p in parameters if p.is_leaf and p.grad is not None)


def _note_reached(leaves: Any) -> None:
    kind = sys.modules["torch"].nn.Parameter
    new = {id(p): p for p in leaves if isinstance(p, kind) and id(p) not in _State.reached}
    _State.reached.update({key: weakref.ref(p) for key, p in new.items()})
    _State.first.update(zip(new, tensors.checksums(new.values()), strict=True))


def _before_update(optimizer: Any) -> None:
    if optimizer not in _seen_optimizers and (parameters := optimizers.parameters_of(optimizer)):
        _seen_optimizers.add(optimizer)
        # Where the weights were set anew, as between folds, a new optimizer is right.
        if _State.last_after.get(id(parameters[0])) == tensors.checksums(parameters[:1])[0]:
            line = optimizers.made_at.get(optimizer)
            _State.remade[line, id(parameters[0])] += not optimizer.state


def _after_update(optimizer: Any) -> None:
    first = optimizers.parameters_of(optimizer)[:1]
    if first and any(optimizer.state.values()) and progress.steps < tensors.WATCHED_STEPS:
        _State.last_after[id(first[0])] = tensors.checksums(first)[0]


def _report() -> None:
    if not 2 <= progress.steps <= tensors.WATCHED_STEPS or not optimizers.made_at:
        return
    held, names = optimizers.held_parameters(), tensors.names()
    _State.held |= held.keys()
    reached = {key: p for key, ref in _State.reached.items() if (p := ref()) is not None}
    loose = [p for key, p in reached.items() if key not in _State.held and p.requires_grad]
    now = tensors.checksums(loose)
    loose = [p for p, total in zip(loose, now, strict=True) if total == _State.first[id(p)]]
    exempt = _fixed_on_purpose(held)
    loose = [p for p in loose if id(p) not in exempt and tensors.local(p) is not None]
    cut_off = _cut_off(held)
    coverage = Coverage(
        line=next(iter(optimizers.made_at.values()), None),
        trained=len(reached.keys() & _State.held),
        unheld=[names[id(p)] for p in loose if id(p) in names],
        unregistered=tensors.named(p for p in loose if id(p) not in names),
        stale=sum(key not in names and key not in reached for key in held),
        cut_off=tensors.named(p for p, _ in cut_off),
        cut_off_line=cut_off[0][1] if cut_off else None,
        remade_at=next(
            (at for (at, _), n in _State.remade.items() if n >= _REMADE_TIMES - 1), None
        ),
    )
    if coverage != _State.sent:
        _State.sent = coverage
        channel.emit(coverage)


def _fixed_on_purpose(held: dict[int, Any]) -> set[int]:
    """The parameters of a teacher or a perceptual loss: a part in eval mode that nothing trains."""
    fixed: set[int] = set()
    for part in (part for model in tensors.models.values() for part in model.modules()):
        if not part.training and not any(id(p) in held for p in part.parameters()):
            fixed.update(map(id, part.parameters()))
    is_all_in_eval = not any(model.training for model in tensors.models.values())
    return set() if is_all_in_eval and not held.keys() & _State.reached.keys() else fixed


def _cut_off(held: dict[int, Any]) -> list[tuple[Any, Frame | None]]:
    """The first layers, if none has a gradient. An unused head comes after those that do."""
    found: list[tuple[Any, Frame | None]] = []
    for ref, line in _State.layers:
        parameter = ref()
        if id(parameter) in _State.reached:
            return found
        if id(parameter) in held and parameter.requires_grad:
            found.append((parameter, line))
    return []
