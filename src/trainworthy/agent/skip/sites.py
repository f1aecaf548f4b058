"""The places in the job's code that were rewritten, and what is known of each from its text."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ..events import Frame


@dataclass(eq=False)
class Site:
    key: str  # the same in every process
    at: Frame
    name: str = ""  # of a counter or a list; of a comparison, its operator
    end_line: int = 0
    ends: Literal["loop", "job", None] = None  # what a comparison can bring to an end
    remainder: int | None = 0  # that `x % n` is tested for; None stands for n - 1
    may_train: bool = False  # a loop's text has a call that sounds like training
    is_timer: bool = False  # a comparison that may wait for the clock to save
    is_library: bool = False
    hits: int = 0  # since the job last computed anything; a hot site stops being recorded
    was_true: bool | None = None  # of a comparison of floats


SITES: dict[str, Site] = {}
