"""The events that every mode reports, and the base class of all others."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple


class Frame(NamedTuple):
    file: str  # absolute
    line: int
    function: str
    is_users: bool  # not in the standard library or an installed package


@dataclass(frozen=True, kw_only=True)
class Event:
    """Its fields are JSON values, `NamedTuple`s and lists of them. The channel fills these in."""

    KINDS: ClassVar[dict[str, type[Event]]] = {}
    KIND: ClassVar[str]

    at: float = 0.0  # as `time.time()` has it
    rank: int | None = None
    process: str = ""  # unique; a pid means nothing outside the sandbox

    def __init_subclass__(cls) -> None:
        # With its module, since two modes may use one name.
        cls.KIND = f"{cls.__module__.rpartition('agent.')[2]}.{cls.__name__}"
        Event.KINDS[cls.KIND] = cls


@dataclass(frozen=True, kw_only=True)
class AgentFault(Event):
    """Our own code raised, and that part has been switched off. The job goes on."""

    part: str  # the module
    error: str
    frames: list[Frame]


@dataclass(frozen=True, kw_only=True)
class Crash(Event):
    """An exception is ending this process, unless it has a `handler`."""

    type: str
    message: str
    frames: list[Frame]  # outermost first
    causes: str  # the exceptions that it was chained to, one a line
    filename: str | None  # of an OSError
    name: str | None  # of a NameError or an AttributeError
    suggestion: str | None  # a name that is defined and like it
    is_ours: bool  # it began in the agent
    step: int
    activity: str
    # If the process went on: the line of its `except`, or that started the thread or the command.
    handler: Frame | None = None
    ended_in: Literal["except", "thread", "command"] = "except"


@dataclass(frozen=True, kw_only=True)
class Status(Event):
    """A process's heartbeat."""

    steps: int  # really taken
    step: int  # of the real run, which is further on in a rehearsal
    activity: str
    still_seconds: float  # since it last made progress
    busy_share: float  # of one CPU, since the heartbeat before
    is_loader_worker: bool
    world_size: int
    stack: list[Frame] = field(default_factory=list)  # of the main thread, once it is still
    empty_names: list[str] = field(default_factory=list)  # of empty lists at the user's line


@dataclass(frozen=True, kw_only=True)
class Variables(Event):
    """Environment variables that the job set itself, as dotenv does. They may be secrets."""

    values: dict[str, str]
