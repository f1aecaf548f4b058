"""Reading a torch job's loss, rate, gradient norm and tokens from its own calls."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any
from weakref import ref

from .. import channel, crashes, hooks, torch_hooks
from ..hooks import Signal
from ..measure.arrays import local_part
from ..measure.nan_tracer import norms, stacked
from ..measure.precision import PrecisionWatch
from ..progress import progress, step_ended
from .evaluation import Evaluation
from .events import CheckpointSaved
from .models import Models, tensors_in
from .nan_watch import NanWatch
from .recorder import Recorder

_norm_taken: Signal[[Any]] = Signal()  # by `clip_grad_norm_`, before it clips
_loss_scaled: Signal[[Any, Any]] = Signal()  # by a GradScaler: the loss, and what it became


class TorchTraining:
    """Between logs it reads no value from an accelerator, and it never starts a collective."""

    def __init__(self, torch: ModuleType, recorder: Recorder) -> None:
        self._torch, self._recorder, self._meter = torch, recorder, recorder.meter
        self._models = Models(torch)
        self._nan = NanWatch(recorder, self._models)
        self._evaluation = Evaluation(torch, recorder, self._models)
        self._loss: Any = None  # these two are sums over the step's micro-batches
        self._tokens: Any = None
        self._samples = 0  # since the last log
        self._is_batch_counted = self._has_several_ranks = False
        self._scaled: tuple[int, Any] = (0, None)
        self._optimizer: Any = None  # that has just stepped
        self._clipped_norm: Any = None
        self._last_made: Callable[[], Any] = lambda: None  # a weak reference to an optimizer
        self._has_seen_update = False
        self._witness: tuple[Any, int] | None = None  # a weight, and its version in the backward

    def connect(self) -> None:
        torch = self._torch
        torch_hooks.optimizer_made.connect(self._optimizer_made)
        torch_hooks.batch_loaded.connect(self._batch_loaded)
        torch_hooks.forward_started.connect(self._forward_started)
        torch_hooks.forward_ended.connect(self._forward_ended)
        torch_hooks.backward_started.connect(self._backward_started)
        torch_hooks.update_started.connect(self._update_started)
        torch_hooks.update_ended.connect(self._update_ended)
        torch_hooks.saved.connect(_saved)
        step_ended.connect(self._step_ended)
        _norm_taken.connect(self._norm_taken)
        _loss_scaled.connect(self._loss_scaled)
        crashes.exiting.listeners[:0] = [self._infer_step, self._evaluation.end, self._nan.finish]
        hooks.wrap(torch.nn.utils.clip_grad, "_get_total_norm", _total_norm)
        hooks.wrap(getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler), "scale", _scale)
        for package in ("lightning.fabric", "lightning_fabric"):  # it saves into memory first
            hooks.when_imported(f"{package}.plugins.io.torch_io", _patch_lightning)

    def _optimizer_made(self, optimizer: Any) -> None:
        self._recorder.is_fresh, self._last_made = True, ref(optimizer)
        self._meter.leave_out_time_since_last_step()

    def _batch_loaded(self, iterator: Any, batch: Any, seconds: float) -> None:
        self._meter.add_wait(seconds, getattr(iterator, "_num_yielded", 0) == 1)

    def _forward_started(self, module: Any, arguments: Any, keywords: Any) -> None:
        self._infer_step()
        if module._modules:  # and not a criterion
            self._evaluation.stop_listening()
        if not self._torch.is_grad_enabled() or not self._models.see(module):
            return
        self._evaluation.end()
        if self._is_batch_counted:
            return
        self._is_batch_counted = True
        if self._has_several_ranks:
            self._meter.arrive("forward", time.time())
        if self._recorder.model() is None:
            self._adopt(module)
        self._count_batch(arguments, keywords)
        self._nan.see_inputs((arguments, keywords))

    def _forward_ended(self, module: Any, arguments: Any, keywords: Any, output: Any) -> None:
        if not self._torch.is_grad_enabled():
            self._evaluation.see(module, output)
        elif self._models.see(module):
            self._nan.see_output(output)

    def _adopt(self, module: Any) -> None:
        self._recorder.model = ref(module)
        weight = next(module.parameters())
        if weight.device.type != "cpu" and not progress.steps:
            with suppress(Exception):  # a scripted module takes no hooks
                self._recorder.precision = PrecisionWatch(module)
                if not self._recorder.precision.is_on_layer:  # too late for this call's own hooks
                    self._recorder.precision(module, ())

    def _count_batch(self, arguments: Any, named: Mapping[str, Any]) -> None:
        first = arguments[0] if arguments else None
        if not isinstance(first, self._torch.Tensor):
            named = first if isinstance(first, Mapping) else named
            first = next(tensors_in((named.get("input_ids"), arguments, named)), None)
        if first is None or not (shape := first.shape):
            return
        self._samples += shape[0]
        if len(shape) == 2 and first.dtype in (self._torch.int64, self._torch.int32):
            mask = named.get("attention_mask")
            has_mask = mask is not None and getattr(mask, "shape", None) == shape
            tokens = local_part(mask).count_nonzero() if has_mask else shape[0] * shape[1]
            self._tokens = tokens if self._tokens is None else self._tokens + tokens
            self._recorder.seq_len = shape[1]

    def _loss_scaled(self, loss: Any, scaled: Any) -> None:
        if scaled is not loss and isinstance(loss, self._torch.Tensor):
            self._scaled = id(scaled), loss.detach()
            self._nan.expect_overflows()

    def _backward_started(self, loss: Any) -> None:
        if not self._has_seen_update:
            self._infer_step()
            self._choose_witness()
        self._evaluation.end()
        self._is_batch_counted = False
        if id(loss) == self._scaled[0]:
            loss = self._scaled[1]
        self._scaled = (0, None)
        if not isinstance(loss, self._torch.Tensor) or loss.numel() != 1:
            return  # a pipeline stage's activations
        loss = local_part(loss)
        # A CPU has no queue to wait for. Elsewhere a copy, since the job may reuse the tensor.
        value = loss.item() if loss.is_cpu else loss.detach().to(self._torch.float32, copy=True)
        self._loss = value if self._loss is None else self._loss + value
        self._nan.see_loss(value)

    def _choose_witness(self) -> None:
        optimizer, model = self._last_made(), self._recorder.model()
        weights = optimizer.param_groups[0]["params"] if optimizer else model and model.parameters()
        trained = [w for w in weights or () if w.requires_grad and not _is_sharded(w)]
        self._witness = (trained[-1], trained[-1]._version) if trained else None

    def _infer_step(self) -> None:
        """End a step whose update ran no hook, being compiled or by hand, but changed a weight."""
        if self._witness is None or self._witness[0]._version == self._witness[1]:
            return
        self._witness = None
        progress.steps, progress.step = progress.steps + 1, progress.step + 1
        self._step_ended()

    def _norm_taken(self, norm: Any) -> None:
        if type(norm) is not self._torch.Tensor:  # a DTensor's may still need a collective
            is_whole = all(place.is_replicate() for place in getattr(norm, "placements", ()))
            norm = local_part(norm) if is_whole else None
        self._clipped_norm = norm.item() if norm is not None and norm.is_cpu else norm
        self._nan.before_clipping(self._clipped_norm)

    def _update_started(self, optimizer: Any) -> None:
        self._has_seen_update, self._witness = True, None
        if not progress.steps and (done := _steps_done(optimizer)):
            self._recorder.resume_at(done)
        self._nan.before_update()

    def _update_ended(self, optimizer: Any) -> None:
        self._optimizer, self._witness = optimizer, None
        self._nan.after_update(optimizer)

    def _step_ended(self) -> None:
        meter, optimizer = self._meter, self._optimizer
        if self._loss is not None:
            meter.loss.add(self._loss)
        if self._tokens is not None:
            meter.tokens.add(self._tokens)
        if self._recorder.will_log:
            meter.named["samples"].add(self._samples)
            self._samples = 0
            self._record_rate(optimizer or self._last_made())
            if optimizer is not None:  # or the update was dropped, or was not seen
                self._record_norm(optimizer)
        self._loss = self._tokens = self._optimizer = self._clipped_norm = None
        self._is_batch_counted = False
        if progress.steps == 1 and optimizer is not None and channel.world_size() > 1:
            self._time_backward(optimizer)
        self._recorder.end_step()

    def _record_rate(self, optimizer: Any) -> None:
        groups = optimizer.param_groups if optimizer else ()
        rates = [group["lr"] for group in groups if group.get("lr") is not None]
        if rates:
            self._meter.named["lr"].add(max(rates) if isinstance(rates[0], float) else rates[0])

    def _record_norm(self, optimizer: Any) -> None:
        named = self._meter.named
        if self._clipped_norm is not None:
            named["grad_norm"].add(self._clipped_norm)
        else:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            if gradients and not any(map(_is_sharded, weights)):
                named["grad_norm"].add(self._torch.linalg.vector_norm(stacked(norms(gradients, 2))))

    def _time_backward(self, optimizer: Any) -> None:
        """The first weight's gradient is the last, and comes before the wait for other ranks."""
        self._has_several_ranks = True
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        if weight := [weight for weight in weights if weight.requires_grad][:1]:
            weight[0].register_hook(self._backward_arrived)

    @hooks.entry_point
    def _backward_arrived(self, gradient: Any) -> None:
        if not hooks.is_compiling():
            hooks.uncompiled(self._meter.arrive, "backward", time.time())


def _is_sharded(weight: Any) -> bool:
    return hasattr(weight, "placements") or hasattr(weight, "_fsdp_flattened")


def _steps_done(optimizer: Any) -> int:
    """Return the count in the state of a resumed optimizer, such as Adam."""
    state = next(iter(optimizer.state.values()), None)
    return int(local_part(state.get("step", 0))) if isinstance(state, dict) else 0


def _total_norm(take: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    norm = take(*arguments, **keywords)
    _norm_taken.send(norm)
    return norm


def _scale(scale: Callable[..., Any], scaler: Any, /, *arguments: Any, **keywords: Any) -> Any:
    scaled = scale(scaler, *arguments, **keywords)
    _loss_scaled.send(arguments[0] if arguments else keywords.get("outputs"), scaled)
    return scaled


def _patch_lightning(torch_io: ModuleType) -> None:
    hooks.wrap(torch_io, "_atomic_save", _lightning_save)


def _lightning_save(save: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    result = save(*arguments, **keywords)
    if len(arguments) == 2:
        torch_hooks.saved.send(*arguments)
    return result


def _saved(what: Any, where: Any) -> None:
    if isinstance(what, Mapping | sys.modules["torch"].nn.Module):
        with suppress(OSError, TypeError, AttributeError):  # it has no name, or is not local
            path = os.path.abspath(where if isinstance(where, str | os.PathLike) else where.name)
            channel.emit(CheckpointSaved(step=progress.step, path=path, inode=os.stat(path).st_ino))
