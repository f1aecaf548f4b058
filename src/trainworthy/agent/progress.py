"""How far this process has come, and the signals that say so."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .hooks import Signal, is_paused

step_ended: Signal[[]] = Signal()  # a training step, in any framework


@dataclass
class Progress:
    steps: int = 0  # really taken
    step: int = 0  # of the real run: a rehearsal moves it on when it skips
    step_seconds: float | None = None  # as a rehearsal has measured it so far
    forwards: int = 0  # outermost calls of a torch module
    inferences: int = 0  # those of them with no gradient, or in eval mode
    backwards: int = 0
    batches: int = 0
    saves: int = 0
    optimizers: int = 0  # made so far
    activity: str = "start"  # the last of train, evaluate and save
    depth: int = 0  # above 0 inside a module, a backward pass or an optimizer's step
    is_loader_worker: bool = False
    _updated: set[Any] = field(default_factory=set)

    def count_update(self, updater: object) -> None:
        """Note that an optimizer has stepped. Several that step in turn make one step."""
        is_new_step = updater in self._updated or not self._updated
        if is_new_step:
            self._updated.clear()
        self._updated.add(updater)
        self.activity = "train"
        if is_new_step:
            self.steps += 1
            self.step += 1
            (step_ended.relay if is_paused() else step_ended.send)()

    def count_optimizer(self) -> None:
        self.optimizers += 1
        self._updated.clear()


progress = Progress()
