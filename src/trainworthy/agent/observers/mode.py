"""Whether the job trains in train mode, and evaluates in eval mode."""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from .. import channel, hooks, torch_hooks
from ..events import Frame
from ..frames import is_user_file, stack_of, user_line
from ..hooks import Signal
from ..progress import progress, step_ended
from ..rehearse import optimizers, phases
from ..rehearse.options import Options
from ..skip import marks, probes
from . import dropout, tensors
from .events import WrongMode

_EVALUATES = re.compile(r"(^|_)(eval|valid|val$|test|estimate)", re.IGNORECASE)


@dataclass
class _History:
    """Of one model."""

    switched_at: Frame | None = None
    switched_step: int = -1
    is_switch_incidental: bool = False  # made by `from_pretrained`, or inside an evaluation
    has_inferred_since: bool = False
    has_trained_in_train_mode: bool = False


_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()
_switching: Signal[[Any]] = Signal()
_awaiting_backward: list[tuple[Any, WrongMode]] = []
_awaiting_step: dict[int, WrongMode] = {}  # by the `id` of the unwrapped model
_in_every_step: set[Frame | None] = set()
_reported: set[str] = set()
_depth = 0


def install(options: Options) -> None:
    tensors.install()
    dropout.install()
    hooks.when_imported("torch", lambda torch: hooks.wrap(torch.nn.Module, "train", _train))
    _switching.connect(_note_switch)
    torch_hooks.forward_started.connect(_note_forward)
    torch_hooks.backward_started.connect(_confirm_training)
    step_ended.connect(_report_training)


def _train(train: Callable[..., Any], module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    global _depth
    if not _depth:
        _switching.send(module)
    _depth += 1
    try:
        return train(module, *arguments, **keywords)
    finally:
        _depth -= 1


def _history_of(model: Any) -> _History:
    """The same for a model and for DistributedDataParallel or torch.compile around it."""
    model = tensors.unwrapped(model)
    return _histories.setdefault(model, _History()) if isinstance(model, Hashable) else _History()


def _note_switch(model: Any) -> None:
    history = _history_of(model)
    history.switched_at, history.switched_step = user_line(), progress.steps
    history.is_switch_incidental = _is_inside(r"from_pretrained") or _is_inside(_EVALUATES, True)
    history.has_inferred_since = False


def _is_inside(function: str | re.Pattern[str], only_users: bool = False) -> bool:
    frames = (frame for frame in stack_of(sys._getframe()) if frame.is_users or not only_users)
    return any(re.search(function, frame.function) for frame in frames)


def _note_forward(model: Any, arguments: Any, keywords: Any) -> None:
    has_graph = sys.modules["torch"].is_grad_enabled()
    history = _history_of(model)
    if has_graph and model.training:
        history.has_trained_in_train_mode |= phases.is_in_step() or not progress.steps
        # An adversarial attack's backward passes are in eval mode, and the step's own follows them.
        _awaiting_step.pop(id(tensors.unwrapped(model)), None)
    is_suspect = has_graph != model.training or (model.training and progress.activity != "train")
    is_suspect |= model.training and not phases.is_in_step()
    if not has_graph or not phases.is_in_step():
        history.has_inferred_since |= not model.training
    if not is_suspect or len(_reported) == 2 or not _is_trained(model):
        return
    if not model.training:
        # A job that turns dropout off on purpose, as RL does, does so from its first step.
        is_left_over = history.has_trained_in_train_mode and history.has_inferred_since
        if is_left_over or history.is_switch_incidental:
            found = _finding("training", model, history.switched_at)
            _awaiting_backward[:] = [(model, finding) for finding in found]
    elif progress.steps and (not has_graph or _is_inside(_EVALUATES, True)):
        _note_evaluation_in_train_mode(model, history)


def _note_evaluation_in_train_mode(model: Any, history: _History) -> None:
    # `train()` just before asks for it, as Monte Carlo dropout and BatchNorm's recalibration do.
    is_asked_for = history.switched_step == progress.steps or _is_inside("update_bn")
    is_named = _is_inside(_EVALUATES, True)
    if is_asked_for or (len(optimizers.made_at) > 1 and not is_named):  # a GAN draws its samples so
        return
    # A pass with no gradient in every step is part of the step, as pseudo-labels and targets are.
    if progress.steps < 4:
        _in_every_step.add(user_line())
    is_periodic = marks.last_firing_step == progress.step and user_line() not in _in_every_step
    if is_named or is_periodic or not phases.is_in_step():
        for finding in _finding("evaluation", model, None):
            _report(finding)


def _confirm_training(loss: Any) -> None:
    """An evaluation that merely lacks `no_grad` is followed by no backward pass of its own."""
    for model, finding in _awaiting_backward:
        # A GAN may hold one model in eval mode while it trains the other.
        is_any_training = any(other.training for other in tensors.models.values())
        if not model.training and (len(optimizers.made_at) == 1 or not is_any_training):
            _awaiting_step.setdefault(id(tensors.unwrapped(model)), finding)
    _awaiting_backward.clear()


def _report_training() -> None:
    for finding in _awaiting_step.values():
        _report(finding)


def _is_trained(model: Any) -> bool:
    held = optimizers.held_parameters()
    return any(id(p) in held and p.requires_grad for p in model.parameters())


def _finding(phase: Any, model: Any, switched_at: Frame | None) -> list[WrongMode]:
    """Nothing, for a model in which the mode makes no difference."""
    kinds = (_kind_of(layer) for layer in model.modules() if layer.training == model.training)
    layers = sorted(set(filter(None, kinds)))
    epoch = next((loop.iteration for loop in probes.running if loop.is_outer), None)
    finding = WrongMode(
        phase=phase,
        model=type(model).__name__,
        layers=layers,
        line=user_line(),
        switched_at=switched_at,
        step=progress.step,
        epoch=epoch,
    )
    return [finding] if layers else []


def _kind_of(layer: Any) -> str | None:
    if getattr(layer, "track_running_stats", False):
        return "BatchNorm"
    is_dropout = "Drop" in type(layer).__name__
    rates = [v for k, v in vars(layer).items() if "drop" in k or (is_dropout and k == "p")]
    if any(isinstance(rate, float) and rate > 0 for rate in rates):
        return "dropout"
    code = getattr(type(layer).forward, "__code__", None)
    if code and not rates and is_user_file(code.co_filename) and "training" in code.co_names:
        calls = set(code.co_names) - set(layer._modules)  # a layer of its own speaks for itself
        return "dropout" if any("drop" in name for name in calls) else None
    return None


def _report(finding: WrongMode) -> None:
    if finding.phase not in _reported:
        _reported.add(finding.phase)
        channel.emit(finding)
