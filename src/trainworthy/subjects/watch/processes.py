"""The job's processes, as their events and the kernel describe them."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainworthy.agent.events import Crash, Event, Frame, Status
from trainworthy.agent.watch.events import Exited, Logged, Quit, Started
from trainworthy.subjects.machine import cgroups

_FORGET_SECONDS = 120  # a fork that has been silent for this long has ended
_MAX_ENDED = 4096


@dataclass
class Process:
    name: str
    progress_at: float  # the last time that it is known to have made progress
    heard_at: float
    rank: int | None = None
    pid: int | None = None  # a plain fork, such as a loader worker, tells none
    pidfd: int | None = None
    step: int = 0
    status: Status | None = None
    crash: Crash | None = None
    quit: Quit | None = None
    has_exited: bool = False  # in an orderly way
    ended_at: float | None = None
    signal: int | None = None  # that ended it, if we saw that before its parent did

    @property
    def is_running(self) -> bool:
        return self.pid is not None and self.ended_at is None


class Processes:
    def __init__(self) -> None:
        self.all: dict[str, Process] = {}
        self.oom_kills = OomKills()
        self.oom_kills.follow(os.getpid())

    def __iter__(self) -> Iterator[Process]:
        return iter(self.all.values())

    @property
    def step(self) -> int:
        return max((process.step for process in self), default=0)

    def take(self, event: Event) -> None:
        process = self.all.setdefault(event.process, Process(event.process, event.at, event.at))
        process.heard_at = event.at
        process.rank = process.rank if event.rank is None else event.rank
        if isinstance(event, Status | Logged | Crash | Exited):
            process.step = event.step
        if isinstance(event, Started):
            self._follow(process, event.pid)
        elif isinstance(event, Status):
            process.status = event
            process.progress_at = max(process.progress_at, event.at - event.still_seconds)
        elif isinstance(event, Logged):
            process.progress_at = event.at
        elif isinstance(event, Crash):
            process.crash = process.crash or event
        elif isinstance(event, Quit):
            process.quit = event
        elif isinstance(event, Exited):
            process.has_exited, process.progress_at = True, event.at

    def pidfds(self) -> list[int]:
        """Return descriptors that become readable as processes end, which gives their order."""
        return [process.pidfd for process in self if process.pidfd is not None]

    def note_ended(self, ready: list[int]) -> None:
        now = time.time()
        for process in self:
            if process.pidfd in ready:
                process.signal, process.ended_at = _signal_of_zombie(process.pid), now
                os.close(process.pidfd)
                process.pidfd = None
            elif process.is_running and process.pidfd is None and not _exists(process.pid):
                process.ended_at = now
        silent = [p for p in self if not p.is_running and p.heard_at < now - _FORGET_SECONDS]
        for process in silent:
            if not (process.pid or process.crash) or len(self.all) > _MAX_ENDED:
                del self.all[process.name]

    def _follow(self, process: Process, pid: int) -> None:
        process.pid = pid
        self.oom_kills.follow(pid)
        with suppress(OSError, AttributeError):  # it has ended, or this is not Linux 5.3 or later
            process.pidfd = os.pidfd_open(pid)


def place(frame: Frame) -> str:
    """Return `train.py:12`. It names no folder, since the job may run in another than ours."""
    return f"{os.path.basename(frame.file)}:{frame.line}"


def process_tree(pid: int) -> list[int]:
    """Return a process and its descendants, parents first; nothing where there is no `/proc`."""
    pids = [pid] if os.path.isdir(f"/proc/{pid}") else []
    for parent in pids:
        with suppress(OSError):
            pids += map(int, Path(f"/proc/{parent}/task/{parent}/children").read_bytes().split())
    return pids


def proc_total(pids: Iterable[int], file: str, field: str) -> int:
    """Return the sum of one field of the processes' files in `/proc`."""
    total = 0
    for pid in pids:
        with suppress(OSError):
            text = Path(f"/proc/{pid}/{file}").read_text(errors="replace")
            total += sum(map(int, re.findall(rf"^{field}:\s*(\d+)", text, re.MULTILINE)))
    return total


def _exists(pid: int | None) -> bool:
    import psutil

    return pid is not None and psutil.pid_exists(pid)


def _signal_of_zombie(pid: int | None) -> int | None:
    with suppress(OSError, ValueError, IndexError):
        return int(Path(f"/proc/{pid}/stat").read_bytes().split()[-1]) & 0x7F or None
    return None


class OomKills:
    """The kernel's counts of OOM kills in the job's cgroups, and on the whole machine."""

    def __init__(self) -> None:
        self._groups: dict[Path, int] = {}
        self._machine = _oom_count(Path("/proc/vmstat"))
        self._has_seen_job = False
        self.limit_bytes: int | None = None

    def follow(self, pid: int) -> None:
        proc = Path(f"/proc/{pid}")
        for folder in cgroups.group_folders("memory", proc)[:1]:
            for file in (folder / "memory.events", folder / "memory.oom_control"):
                if (count := _oom_count(file)) is not None:
                    self._groups.setdefault(file, count)
                    self._has_seen_job |= pid != os.getpid()
            limits = [limit.limit_bytes for limit in cgroups.memory_limits(proc) if limit.kills]
            self.limit_bytes = min(limits, default=None)

    def has_happened(self) -> bool:
        counts = [(_oom_count(file), before) for file, before in self._groups.items()]
        if not self._has_seen_job or any(now is None for now, _ in counts):
            counts.append((_oom_count(Path("/proc/vmstat")), self._machine or 0))
        return any((now or 0) > before for now, before in counts)


def _oom_count(file: Path) -> int | None:
    with suppress(OSError):
        if found := re.search(rb"^oom_kill (\d+)$", file.read_bytes(), re.MULTILINE):
            return int(found[1])
    return None
