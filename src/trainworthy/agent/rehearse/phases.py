"""Which phases the job has reached: training, the last batch, evaluation and saving."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import channel, crashes, hooks, torch_hooks
from ..frames import user_line
from ..progress import progress, step_ended
from ..skip import driver, loaders, probes
from ..skip.events import LoopPlace
from ..skip.followers import Sequence
from ..skip.loops import Loop, sequences_of
from . import audit, optimizers
from .events import Context, Halted, Phase, Reached, Saved
from .options import Options

CHECKPOINT_SUFFIXES = (
    *(".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".distcp", ".tar", ".model", ".weights"),
    *(".pkl", ".pickle", ".npy", ".npz", ".msgpack", ".eqx", ".joblib", "_CHECKPOINT_METADATA"),
    *(".keras", ".zip"),
)
_STEPS_AFTER_RESUME = 2
_MAX_ACCUMULATION = 1024

_reached: set[Phase] = set()


class _State:
    last_pass: Any = None  # of the loader that gave the latest batch
    evaluated_pass: Any = None
    batch_rows: int | None = None
    has_updated = False
    clears = cleared_at = 0  # calls of `zero_grad` that followed a backward pass
    evaluations = 0
    evaluation: LoopPlace | None = None
    saves_after_step = 0
    is_broken_at_end = False  # a loop over indices or slices was left in its last round


def install(options: Options) -> None:
    torch_hooks.update_ended.connect(_note_update)
    torch_hooks.update_dropped.connect(_note_update)
    torch_hooks.batch_loaded.connect(_note_batch)
    torch_hooks.forward_started.connect(_note_forward)
    torch_hooks.backward_ended.connect(_note_backward)
    torch_hooks.saved.connect(lambda _, where: note_save(where))
    audit.opened.connect(_note_file)
    probes.loop_ended.connect(_note_loop_end)
    probes.evaluation_called.connect(_note_named_evaluation)
    step_ended.connect(lambda: _note_step(options))
    crashes.crashing.connect(_report_context)
    hooks.when_imported("torch", _patch)


def reach(phase: Phase) -> None:
    if phase not in _reached:
        _reached.add(phase)
        channel.emit(Reached(phase=phase))


def _patch(torch: ModuleType) -> None:
    hooks.wrap(torch.optim.Optimizer, "zero_grad", _zero_grad)


def _zero_grad(clear: Callable[..., None], /, *arguments: Any, **keywords: Any) -> None:
    if progress.backwards != _State.cleared_at:
        _State.clears, _State.cleared_at = _State.clears + 1, progress.backwards
    clear(*arguments, **keywords)


def _note_update(optimizer: Any) -> None:
    _State.has_updated = True


def _note_backward(loss: Any) -> None:
    """Where no optimizer ever steps, as with `p -= lr * p.grad`, a backward pass is the step."""
    _note_training_batch()
    is_no_accumulation = not optimizers.made_at or _State.clears >= 3
    has_waited = progress.backwards >= (3 if is_no_accumulation else _MAX_ACCUMULATION)
    if has_waited and not _State.has_updated:
        if not progress.steps:
            progress.steps = progress.step = progress.backwards - 1
        progress.count_update("backward")


def _note_step(options: Options) -> None:
    reach("train")
    _State.is_broken_at_end = False
    _note_training_batch()
    is_resumed = options.own_checkpoints and progress.steps >= _STEPS_AFTER_RESUME
    if is_resumed or (options.halts_after_save and _State.saves_after_step):
        channel.emit(Halted())
        while True:
            time.sleep(60)


def _note_batch(iterator: Any, batch: Any, seconds: float) -> None:
    _State.last_pass, _State.batch_rows = loaders.pass_of(iterator), rows_of(batch)


def rows_of(batch: Any, depth: int = 3) -> int | None:
    """The first dimension of the first tensor in a batch."""
    if shape := getattr(batch, "shape", None) if hasattr(type(batch), "shape") else None:
        return int(shape[0])
    parts = batch.values() if hasattr(batch, "values") and hasattr(batch, "keys") else batch
    if depth and (parts is not batch or isinstance(batch, list | tuple)):
        return next(filter(None, (rows_of(part, depth - 1) for part in parts)), None)
    return None


def _is_last_batch() -> bool:
    last = _State.last_pass
    return last is not None and last.remaining() == 0 and not getattr(last, "is_cut", False)


def _note_training_batch() -> None:
    if _is_last_batch() and _State.last_pass is not _State.evaluated_pass:
        reach("last-batch")


def _note_forward(module: Any, arguments: Any, keywords: Any) -> None:
    import torch

    if torch.is_grad_enabled() and module.training:
        if next(module.parameters(), None) is not None:
            progress.activity = "train"
    elif next(module.parameters(), None) is not None and _is_evaluated(module, torch):
        if not is_in_step():
            _State.evaluated_pass = _State.last_pass
        if progress.activity != "evaluate":
            _begin_evaluation()


def _is_evaluated(module: Any, torch: ModuleType) -> bool:
    """Tell an evaluation from a teacher, a frozen encoder, and training that is in eval mode."""
    if progress.steps and not is_in_step():
        return True
    if torch.is_grad_enabled() or module.training:
        return False
    held = optimizers.held_parameters()
    return any(id(parameter) in held for parameter in module.parameters())


def is_in_step() -> bool:
    """Whether the innermost loop that is running is one that has taken steps by itself."""
    return any(driver.has_own_steps(loop.site) for loop in probes.running[-1:])


def _begin_evaluation() -> None:
    progress.activity = "evaluate"
    _State.evaluations += 1
    for loop in probes.running[-1:]:
        if not (loop.is_outer or is_in_step()):
            _State.evaluation = LoopPlace(loop.site.at, loop.site.end_line, 0, is_outer=False)
    reach("evaluate")


def _note_named_evaluation() -> None:
    if progress.steps and not progress.forwards and progress.activity != "evaluate":
        _begin_evaluation()


def _note_loop_end(loop: Loop, has_run_out: bool) -> None:
    if not loop.is_training or loop.is_outer:
        return
    if not has_run_out:
        is_used_up = any(not sequence.remaining() for sequence in sequences_of(loop))
        _State.is_broken_at_end = is_used_up and bool(probes.running)
        return
    is_cut = any(getattr(track.follower, "is_cut", False) for track in loop.tracks)
    is_plain_range = (
        len(loop.own) == 1 and isinstance(loop.own[0], Sequence) and loop.own[0].is_range
    )
    if not is_cut and (probes.running or not is_plain_range):
        reach("last-batch")


def _note_file(path: str, is_written: bool) -> None:
    is_checkpoint = path.removesuffix(".tmp").endswith(CHECKPOINT_SUFFIXES)
    if is_written and progress.steps and is_checkpoint and "pytorch-errorfile" not in path:
        progress.activity = "save"
        progress.saves += 1
        note_save(path)


def note_save(where: Any) -> None:
    """`where` is a path or an open file."""
    path = where if isinstance(where, str | os.PathLike) else getattr(where, "name", None)
    if progress.steps and isinstance(path, str | os.PathLike):
        _State.saves_after_step += 1
        channel.emit(Saved(path=os.path.abspath(path), step=progress.step, line=user_line()))
        reach("save")


def _report_context() -> None:
    channel.emit(
        Context(
            is_last_batch=_is_last_batch() or _State.is_broken_at_end,
            batch_rows=_State.batch_rows,
            is_first_evaluation=_State.evaluations <= 1,
            evaluation=_State.evaluation,
        )
    )
