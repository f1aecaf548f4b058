"""What the parent asks of one run of the job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Options:
    budget_seconds: float
    is_full: bool = False
    skipping: Literal["all", "epochs"] = "all"  # epochs: skip only within them, and visit each save
    real_steps: int = 4  # before the first skip: enough for a step time, and for the silent faults
    cuts_evaluation: bool = True
    named_files: Sequence[str] = ()  # in which an earlier run found a loop
    checks: Sequence[str] = ()  # the ids that are planned; nothing is observed for the others
    is_resumed: bool = False
    own_checkpoints: Sequence[str] = ()  # for its trainer to resume from, the best first
    trainer_number: int = 1  # which call of `train` or `fit` saved them
    halts_after_save: bool = False  # at the next step, as if it had been preempted
