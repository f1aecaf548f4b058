"""The job's step time and peak memory, and what it trains with."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from .. import channel, crashes, hooks, torch_hooks
from ..progress import progress, step_ended
from ..skip import probes
from .events import Setup, Step

_DTYPES = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16"}


class _Sample(NamedTuple):
    disturbances: tuple[int, ...]  # what else happened in that time; the fewer, the better
    seconds: float


class _State:
    samples: list[_Sample] = []  # noqa: RUF012
    since: tuple[float, int, int, object] | None = None
    device: Any = None
    dtype: str | None = None
    loader: tuple[int | None, int | None] = (None, None)


def install() -> None:
    torch_hooks.forward_started.connect(_note_model)
    torch_hooks.batch_loaded.connect(_note_loader)
    step_ended.connect(_note_step)
    for signal in ("forward_ended", "backward_ended", "update_ended"):
        getattr(torch_hooks, signal).connect(_wait_for_device)
    crashes.exiting.connect(_report)
    crashes.crashing.connect(_report)


def _note_model(module: Any, arguments: Any, keywords: Any) -> None:
    torch = sys.modules["torch"]
    weight = None if progress.steps else next(module.parameters(), None)
    if weight is None or not torch.is_grad_enabled():
        return
    _State.device, _State.dtype = weight.device, _DTYPES.get(str(weight.dtype))
    if hasattr(torch, "get_autocast_dtype") and torch.is_autocast_enabled(weight.device.type):
        _State.dtype = f"{_DTYPES.get(str(torch.get_autocast_dtype(weight.device.type)))}-mixed"


def _note_loader(iterator: Any, batch: Any, seconds: float) -> None:
    if not progress.steps:
        _State.loader = getattr(iterator._index_sampler, "batch_size", None), iterator._num_workers


def _note_step() -> None:
    _wait_for_device()
    now = hooks.job_seconds()
    outer = tuple(loop.iteration for loop in probes.running[:1] if loop.is_outer)
    if _State.since:
        then, saves, inferences, loops = _State.since
        others = (progress.saves - saves, int(loops != outer), progress.inferences - inferences)
        _State.samples = [*_State.samples[-200:], _Sample(others, now - then)]
    else:
        device = _State.device and str(_State.device).removesuffix(":0")
        batch_size, workers = _State.loader
        channel.emit(
            Setup(
                framework="torch" if progress.backwards or progress.forwards else "jax",
                device=device,
                dtype=_State.dtype,
                batch_size=batch_size,
                loader_workers=workers,
            )
        )
    _State.since = now, progress.saves, progress.inferences, outer
    if progress.steps < 100 or progress.steps % 50 == 0:
        _report()


def _report() -> None:
    if not progress.steps:
        return
    least = min((sample.disturbances for sample in _State.samples), default=())
    seconds = sorted(sample.seconds for sample in _State.samples if sample.disturbances == least)
    progress.step_seconds = max(seconds[(len(seconds) - 1) // 2], 1e-6) if seconds else None
    channel.emit(
        Step(
            steps=progress.steps,
            step=progress.step,
            step_seconds=progress.step_seconds,
            peak_bytes=_peak_bytes(),
        )
    )


def _wait_for_device(*_: object) -> None:
    """Let the job's own kernels finish on its clock, before a listener's read waits for them."""
    if accelerator := _accelerator():
        with hooks.on_the_jobs_clock():
            accelerator.synchronize()


def _accelerator() -> Any:
    kind = getattr(_State.device, "type", None)
    return getattr(sys.modules["torch"], kind) if kind in ("cuda", "xpu", "mps") else None


def _peak_bytes() -> int | None:
    if accelerator := _accelerator():
        read = getattr(accelerator, "max_memory_allocated", None)
        return read and int(read(_State.device))
    if _State.device is None and "jax" in sys.modules and not progress.backwards:
        stats = sys.modules["jax"].local_devices()[0].memory_stats() or {}
        if "peak_bytes_in_use" in stats:
            return int(stats["peak_bytes_in_use"])
    import resource

    largest = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return largest if sys.platform == "darwin" else largest * 1024
