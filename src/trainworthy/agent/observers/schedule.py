"""The learning rate over the job's whole length: at real steps, and from its scheduler's twin."""

from __future__ import annotations

import copy
import weakref
from bisect import bisect_right
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from .. import channel, crashes, torch_hooks
from ..events import Frame
from ..frames import user_line
from ..progress import progress
from ..rehearse import optimizers
from ..rehearse.options import Options
from ..skip import schedulers
from . import tensors
from .events import Rate, Rates

MAX_POINTS = 1000


@dataclass
class _Watch:
    line: Frame | None
    rates: list[Rate] = field(default_factory=list)
    twin: Any = None  # of its scheduler, as that was at the first step
    positions: list[tuple[int, int]] = field(default_factory=list)  # the step, and the scheduler's
    is_detached: bool = False


_watches: weakref.WeakKeyDictionary[Any, _Watch] = weakref.WeakKeyDictionary()
_all: list[_Watch] = []


def install(options: Options) -> None:
    tensors.install()
    torch_hooks.update_started.connect(_note_update)
    crashes.exiting.connect(_report)
    crashes.crashing.connect(_report)


def _note_update(optimizer: Any) -> None:
    rates, known = optimizers.rates_of(optimizer), schedulers.outermost()
    if not rates or (optimizer not in _watches and len(_all) >= 16):
        return
    own = [scheduler for scheduler in known if _innermost(scheduler.optimizer) is optimizer]
    if optimizer not in _watches:
        line = schedulers.made_at(own[0]) if own else None
        _all.append(_watches.setdefault(optimizer, _Watch(line or user_line())))
        is_plain = len(own) == 1 and "Plateau" not in type(own[0]).__name__
        _all[-1].twin = _twin(own[0], _stand_in(optimizer)) if is_plain else None
    watch = _watches[optimizer]
    watch.rates = [*watch.rates[:MAX_POINTS], Rate(progress.step + 1, min(rates), max(rates))]
    if watch.twin is not None and own:
        watch.positions = [*watch.positions[:MAX_POINTS], (progress.step + 1, own[0].last_epoch)]
    others = (scheduler for scheduler in known if _innermost(scheduler.optimizer) not in _watches)
    watch.is_detached = not own and any(scheduler.last_epoch > 1 for scheduler in others)


def _innermost(optimizer: Any) -> Any:
    """The optimizer inside Accelerate's or Lightning's wrapper."""
    return getattr(optimizer, "optimizer", optimizer)


def _stand_in(optimizer: Any) -> Any:
    groups = [
        {
            key: float(value) if "lr" in key else value
            for key, value in group.items()
            if _fits(key, value)
        }
        for group in optimizer.param_groups
    ]
    return SimpleNamespace(param_groups=groups, defaults=optimizer.defaults, step=None)


def _fits(key: str, value: Any) -> bool:
    return key != "params" and ("lr" not in key or hasattr(value, "__float__"))


def _twin(scheduler: Any, optimizer: Any) -> Any:
    twin = object.__new__(type(scheduler))
    for name, value in vars(scheduler).items():
        vars(twin)[name] = copy.copy(value) if type(value) in (list, dict) else value
    twin.optimizer = optimizer
    if hasattr(scheduler, "_schedulers"):
        twin._schedulers = [_twin(part, optimizer) for part in scheduler._schedulers]
    return twin


def _report() -> None:
    while _all:
        watch = _all.pop(0)
        twin = watch.twin
        keywords = getattr(next(iter(getattr(twin, "lr_lambdas", ())), None), "keywords", {})
        planned = getattr(twin, "total_steps", None) or getattr(twin, "T_max", None)
        channel.emit(
            Rates(
                rates=sorted(
                    {rate.step: rate for rate in (*_between(watch), *watch.rates)}.values()
                ),
                line=watch.line,
                scheduler=None if twin is None else type(twin).__name__,
                scheduler_steps=watch.positions[-1][1] if watch.positions else 0,
                planned_steps=planned or keywords.get("num_training_steps"),
                warm_up_steps=keywords.get("num_warmup_steps"),
                is_detached=watch.is_detached,
            )
        )


def _between(watch: _Watch) -> list[Rate]:
    """The rates at skipped steps. Empty unless the twin gives the real ones at the real steps."""
    if len(watch.positions) < 2 or watch.positions[0][1] == watch.positions[-1][1]:
        return []
    (first_step, first), (last_step, last) = watch.positions[0], watch.positions[-1]
    real = {
        position: rate for (_, position), rate in zip(watch.positions, watch.rates, strict=False)
    }
    spread = {first + (last - first) * index // MAX_POINTS for index in range(MAX_POINTS)}
    peak = max(rate.highest for rate in real.values())
    rates = []
    for position in sorted(spread | real.keys()):
        values = _rates_at(watch.twin, position)
        if not values or (
            position in real and abs(max(values) - real[position].highest) > peak / 1e3
        ):
            return []
        step = first_step + (last_step - first_step) * (position - first) // (last - first)
        rates.append(Rate(step, min(values), max(values)))
    return rates


def _rates_at(twin: Any, position: int) -> list[float] | None:
    if hasattr(twin, "_milestones") and hasattr(twin, "_schedulers"):
        index = bisect_right(twin._milestones, position)
        return _rates_at(twin._schedulers[index], position - [0, *twin._milestones][index])
    twin.last_epoch = position
    try:
        return schedulers.rates_at_position(twin)
    except Exception:  # it needs more of an optimizer than the twin has
        return None
