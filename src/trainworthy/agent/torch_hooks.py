"""Signals for what a torch job does: forward, backward, optimizer step, batch and save."""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType, MethodType, ModuleType
from typing import Any

from . import hooks
from .hooks import Signal, when_imported, wrap
from .progress import progress

# An outermost call of a module: the module, its arguments and keywords, and then its output.
forward_started: Signal[[Any, tuple[Any, ...], dict[str, Any]]] = Signal()
forward_ended: Signal[[Any, tuple[Any, ...], dict[str, Any], Any]] = Signal()
layer_started: Signal[[Any, Any]] = Signal()  # any call of a module, and its arguments
backward_started: Signal[[Any]] = Signal()  # the loss, or several; a GradScaler's is scaled
backward_ended: Signal[[Any]] = Signal()
optimizer_made: Signal[[Any]] = Signal()
# The outermost optimizer. If it has a closure, as under Lightning, once that has made gradients.
update_started: Signal[[Any]] = Signal()
update_ended: Signal[[Any]] = Signal()
update_dropped: Signal[[Any]] = Signal()  # a GradScaler found an overflow, and did not step it
batch_loaded: Signal[[Any, Any, float]] = Signal()  # the loader's iterator, the batch, the wait
saved: Signal[[Any, Any]] = Signal()  # the object, and the path or file

_updating: list[Any] = []  # the optimizers whose `step` is running, outermost first
_updates = _closure_calls = 0
_scaler: Callable[[], Any] = lambda: None  # noqa: E731
_in_forward = _in_backward = False


def install() -> None:
    hooks.respect_torch_compile()
    when_imported("torch", _patch_torch)
    when_imported("safetensors.torch", lambda module: wrap(module, "save_file", _save_tensors))


def is_updating() -> bool:
    return bool(_updating)


def has_repeated_closure() -> bool:
    """Whether the latest update made several passes, as LBFGS and SAM do."""
    return _closure_calls > 1


def last_scaler() -> Any:
    """The GradScaler that has scaled a loss, if there is one."""
    return _scaler()


def _patch_torch(torch: ModuleType) -> None:
    optimizer = sys.modules["torch.optim.optimizer"]
    optimizer.register_optimizer_step_pre_hook(_before_update)
    optimizer.register_optimizer_step_post_hook(_after_update)
    wrap(torch.optim.Optimizer, "__init__", _make_optimizer)
    scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
    wrap(scaler, "scale", _scale)
    wrap(scaler, "step", _scaled_update)
    torch.nn.Module.__call__ = _watching_calls(torch.nn.Module.__call__)
    wrap(torch.autograd, "backward", _backward)
    wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", _next_batch)
    wrap(torch.utils.data._utils.worker, "_worker_loop", _loader_worker)
    wrap(torch, "save", _save)
    torch.serialization.save = torch.save


def _watching_calls(call: Callable[..., Any]) -> Callable[..., Any]:
    """Like `wrap`, with a single frame around each of a model's many layers."""

    @hooks.entry_point
    def wrapper(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if hooks.is_compiling():
            return call(module, *arguments, **keywords)
        if layer_started.listeners:
            layer_started.send(module, arguments)
        # Checkpointing runs blocks again in the backward pass.
        if _in_forward or _in_backward or hooks.is_paused():
            return call(module, *arguments, **keywords)
        return _forward(call, module, arguments, keywords)

    return wraps(call)(wrapper)


@hooks.entry_point
def _forward(call: Callable[..., Any], module: Any, arguments: Any, keywords: Any) -> Any:
    global _in_forward
    progress.forwards += 1
    if not (module.training and sys.modules["torch"].is_grad_enabled()):
        progress.inferences += 1
    forward_started.send(module, arguments, keywords)
    _in_forward = True
    progress.depth += 1
    try:
        output = call(module, *arguments, **keywords)
    finally:
        _in_forward = False
        progress.depth -= 1
    forward_ended.send(module, arguments, keywords, output)
    return output


def _backward(backward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    global _in_backward
    if _in_backward:
        return backward(*arguments, **keywords)
    loss = arguments[0] if arguments else keywords.get("tensors")
    progress.activity = "train"
    backward_started.send(loss)
    _in_backward = True
    progress.depth += 1
    try:
        result = backward(*arguments, **keywords)
    finally:
        _in_backward = False
        progress.depth -= 1
    progress.backwards += 1
    backward_ended.send(loss)
    return result


def _make_optimizer(
    init: Callable[..., None], optimizer: Any, /, *arguments: Any, **keywords: Any
) -> None:
    init(optimizer, *arguments, **keywords)
    if not _updating:
        progress.count_optimizer()
        optimizer_made.send(optimizer)


@hooks.entry_point
def _before_update(optimizer: Any, arguments: Any, keywords: Any) -> Any:
    if hooks.is_compiling() or hooks.is_paused():
        return None
    return hooks.uncompiled(_enter_update, optimizer, arguments, keywords)


@hooks.entry_point
def _after_update(optimizer: Any, arguments: Any, keywords: Any) -> None:
    if not hooks.is_compiling() and not hooks.is_paused():
        hooks.uncompiled(_leave_update, optimizer)


def _enter_update(optimizer: Any, arguments: Any, keywords: Any) -> Any:
    """Returns the step's arguments, if it has a closure to watch."""
    global _closure_calls
    if _updating and not _is_inside_another_step():  # that step raised, and the job went on
        _updating.clear()
    _updating.append(optimizer)
    if len(_updating) > 1:
        return None
    _closure_calls = 0
    if callable(closure := keywords.get("closure")):
        return arguments, {**keywords, "closure": _watched(closure, optimizer)}
    if arguments[1:] and isinstance(arguments[1], FunctionType | MethodType | partial):
        return (optimizer, _watched(arguments[1], optimizer), *arguments[2:]), keywords
    update_started.send(optimizer)
    return None


def _watched(closure: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
    """The closure is the job's own code, and no part of the update."""

    @hooks.entry_point
    def run(*arguments: Any, **keywords: Any) -> Any:
        global _closure_calls
        outer, _updating[:] = [*_updating], []
        try:
            loss = closure(*arguments, **keywords)
        finally:
            _updating[:] = outer
        _closure_calls += 1
        if _closure_calls == 1:
            update_started.send(optimizer)
        return loss

    return run


def _is_inside_another_step() -> bool:
    from traceback import walk_stack

    places = ((frame.f_code.co_name, frame.f_code.co_filename) for frame, _ in walk_stack(None))
    return sum(name == "wrapper" and file.endswith("optimizer.py") for name, file in places) > 1


def _leave_update(optimizer: Any) -> None:
    global _updates
    del _updating[-1:]
    if not _updating:
        _updates += 1
        update_ended.send(optimizer)
        progress.count_update(id(optimizer))


def _scale(scale: Callable[..., Any], scaler: Any, /, *arguments: Any, **keywords: Any) -> Any:
    global _scaler
    if scaler.is_enabled():
        _scaler = weakref.ref(scaler)
    return scale(scaler, *arguments, **keywords)


def _scaled_update(
    step: Callable[..., Any], scaler: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    before = _updates
    result = step(scaler, *arguments, **keywords)
    if _updates == before:
        optimizer = arguments[0] if arguments else keywords["optimizer"]
        update_dropped.send(optimizer)
        progress.count_update(id(optimizer))
    return result


def _next_batch(load: Callable[[Any], Any], iterator: Any) -> Any:
    started = time.perf_counter()
    batch = load(iterator)
    progress.batches += 1
    batch_loaded.send(iterator, batch, time.perf_counter() - started)
    return batch


def _loader_worker(loop: Callable[..., None], /, *arguments: Any, **keywords: Any) -> None:
    progress.is_loader_worker = True
    with hooks.paused():
        loop(*arguments, **keywords)


def _save(save: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    given = dict(zip(("obj", "f"), arguments, strict=False)) | keywords
    return _saving(given.get("obj"), given.get("f"), save, arguments, keywords)


def _save_tensors(save: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    given = dict(zip(("tensors", "filename"), arguments, strict=False)) | keywords
    return _saving(given.get("tensors"), given.get("filename"), save, arguments, keywords)


@hooks.entry_point
def _saving(what: Any, where: Any, save: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    if hasattr(where, "getvalue"):  # pickling a tensor saves it into memory
        return save(*arguments, **keywords)
    progress.activity = "save"
    result = save(*arguments, **keywords)
    progress.saves += 1
    saved.send(what, where)
    return result
