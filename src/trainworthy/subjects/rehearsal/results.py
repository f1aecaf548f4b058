"""What one run of the command showed, and what the whole rehearsal did."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, TypeVar

from trainworthy.core.facts import supplied

if TYPE_CHECKING:  # every preflight imports this module, and few rehearse
    from trainworthy.agent.events import Crash, Event, Frame, Status
    from trainworthy.agent.rehearse.events import Step
    from trainworthy.agent.rehearse.options import Options
    from trainworthy.sandbox import Refusal

Kind = TypeVar("Kind", bound="Event")
RUN = "rehearsal.run"
NOT_RUN = "the script was not run; `trainworthy rehearse` runs it in a sandbox"


class Ending(Enum):
    EXITED = auto()
    BUDGET = auto()
    STALLED = auto()  # no progress for --timeout
    DEADLOCK = auto()
    HALTED = auto()  # as we asked
    LOOP_NOT_SEEN = auto()  # stopped, to start again with more of its code rewritten


@dataclass
class Run:
    """One run of the command."""

    options: Options
    ending: Ending = Ending.EXITED
    exit_code: int | None = None
    events: list[Event] = field(default_factory=list)
    statuses: dict[str, Status] = field(default_factory=dict)  # the last of each live process
    output: list[str] = field(default_factory=list)  # its last lines
    seconds: float = 0.0  # after the first step
    written: dict[str, int] = field(default_factory=dict)  # the size of each file, by its path
    refusals: list[Refusal] = field(default_factory=list)
    crash: Crash | None = None  # the first cause, even if a script went on and exited with 0
    swallowed: Crash | None = None  # an error in a save or an evaluation, which the job caught
    refusal: Refusal | None = None  # of the sandbox's, if that could explain how it ended
    doubt: str | None = None  # how skipping could explain the crash

    def all(self, kind: type[Kind], process: str | None = None) -> list[Kind]:
        """The events of one kind, oldest first: of all processes, or of one."""
        return [e for e in self.events if isinstance(e, kind) and process in (None, e.process)]

    def last(self, kind: type[Kind], process: str | None = None) -> Kind | None:
        return next(reversed(self.all(kind, process)), None)

    @property
    def figures(self) -> Step | None:
        """The last of the process that came furthest."""
        from trainworthy.agent.rehearse.events import Step

        return max(reversed(self.all(Step)), key=lambda step: step.step, default=None)

    @property
    def steps(self) -> int:
        return self.figures.steps if self.figures else 0

    @property
    def has_ended_well(self) -> bool:
        return self.ending is Ending.EXITED and self.exit_code == 0 and not self.crash

    @property
    def has_crashed(self) -> bool:
        return self.ending is Ending.EXITED and not self.has_ended_well


@supplied(NOT_RUN)
@dataclass(frozen=True)
class Rehearsal:
    run: Run  # the one that counts
    resumed: Run | None
    retried: list[Run]  # earlier ones, whose crash went away or was confirmed without skipping
    sandbox: str
    gaps: tuple[str, ...]  # what that sandbox does not hold back


def place(frame: Frame | None) -> str | None:
    """`train.py:305`: relative to the working folder if it is inside it."""
    return frame and f"{shown_path(frame.file)}:{frame.line}"


def without_colors(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)


def shown_path(path: str) -> str:
    relative = os.path.relpath(path) if os.path.isabs(path) else path
    return path if relative.startswith("..") else relative
