"""Lightning's Trainer: its loops skip like the user's own, and it is resumed."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import channel, hooks
from ..progress import progress
from ..rehearse import phases
from ..rehearse.events import OwnCheckpoint, Resuming
from ..rehearse.options import Options
from ..skip import loading
from ..skip.events import Length

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
# The functions that hold its loops, move its counters or test them.
_FUNCTIONS = {
    "loops/fit_loop.py": ("run", "done", "_can_stop_early"),
    "loops/training_epoch_loop.py": (
        *("run", "on_advance_end", "_should_check_val_fx", "_should_check_val_epoch"),
        *("_num_ready_batches_reached", "_update_learning_rates"),
    ),
    "loops/evaluation_loop.py": ("run",),
    "loops/progress.py": tuple(
        f"increment_{stage}" for stage in ("ready", "started", "processed", "completed")
    ),
    "loops/fetchers.py": ("__next__",),
    "loops/utilities.py": ("_is_max_limit_reached",),
    "utilities/combined_loader.py": ("__next__",),
    "callbacks/model_checkpoint.py": (
        "on_train_batch_end",
        "on_train_epoch_end",
        "on_validation_end",
    ),
    "trainer/connectors/logger_connector/logger_connector.py": ("should_update_logs",),
}
_calls = 0  # of `fit`


def install(options: Options) -> None:
    def fit(run: Callable[..., Any], trainer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        global _calls
        _calls += 1
        path = next(filter(os.path.isfile, options.own_checkpoints), None)
        if not path or _calls != options.trainer_number:
            return run(trainer, *arguments, **keywords)
        call = inspect.signature(run).bind(trainer, *arguments, **keywords)
        call.arguments["ckpt_path"] = path
        if "weights_only" in call.signature.parameters:  # the job wrote the file itself
            call.arguments.setdefault("weights_only", False)
        _lengthen(trainer.fit_loop)
        channel.emit(Resuming(path=path))
        return run(*call.args, **call.kwargs)

    def patch(module: ModuleType) -> None:
        hooks.wrap(module.Trainer, "fit", fit)
        hooks.wrap(module.Trainer, "save_checkpoint", _save_checkpoint)
        hooks.wrap(module._FitLoop, "on_run_start", _begin)

    for package in _PACKAGES:
        folder = package.replace(".", "/")
        loading.library_files.update({f"{folder}/{end}": f for end, f in _FUNCTIONS.items()})
        hooks.when_imported(f"{package}.trainer.trainer", patch)
    for package in ("lightning.fabric", "lightning_fabric"):
        hooks.when_imported(
            f"{package}.fabric", lambda module: hooks.wrap(module.Fabric, "save", _fabric_save)
        )


def _lengthen(loop: Any) -> None:
    """Leave steps to take, in case the only checkpoint is that of the end."""
    if loop.max_epochs not in (None, -1):
        loop.max_epochs += 2
    if loop.epoch_loop.max_steps != -1:
        loop.epoch_loop.max_steps += 2


def _begin(begin: Callable[..., None], loop: Any) -> None:
    begin(loop)
    trainer = loop.trainer
    with hooks.paused(), hooks.reporting_faults("adapters.lightning"):
        is_automatic = trainer.lightning_module.automatic_optimization
        total = trainer.estimated_stepping_batches if is_automatic else -1
        if 0 < total < math.inf:
            left = int(total) - trainer.global_step
            channel.emit(Length(total_steps=progress.step + left, is_exact=True))


def _save_checkpoint(save: Callable[..., Any], trainer: Any, /, *rest: Any, **keywords: Any) -> Any:
    progress.activity = "save"
    result = save(trainer, *rest, **keywords)
    given = dict(zip(("filepath", "weights_only"), rest, strict=False)) | keywords
    path = os.path.abspath(given["filepath"])
    _note_save(path)
    if not given.get("weights_only") and trainer.global_step:
        channel.emit(OwnCheckpoint(path=path, is_final=False, trainer_number=_calls))
    return result


def _fabric_save(save: Callable[..., Any], fabric: Any, /, *rest: Any, **keywords: Any) -> Any:
    progress.activity = "save"
    result = save(fabric, *rest, **keywords)
    if fabric.is_global_zero:
        _note_save(rest[0] if rest else keywords["path"])
    return result


def _note_save(path: str) -> None:
    """No hook sees it, as Lightning saves into memory first, and then through fsspec."""
    progress.saves += 1
    phases.note_save(path)
