"""One run of the command: start it in the sandbox, follow its events, and end it in time."""

from __future__ import annotations

import os
import re
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from trainworthy.agent.events import Event, Frame, Status, Variables
from trainworthy.agent.frames import is_user_file
from trainworthy.agent.observers.events import Sweeping
from trainworthy.agent.reader import EventReader
from trainworthy.agent.rehearse.events import Halted, Step
from trainworthy.agent.rehearse.options import Options
from trainworthy.agent.settings import Settings, with_agent
from trainworthy.agent.skip.events import Length, LoopNotSeen
from trainworthy.core.context import Progress
from trainworthy.sandbox import Process, Sandbox
from trainworthy.subjects.rehearsal import ranks
from trainworthy.subjects.rehearsal.results import Ending, Run, without_colors
from trainworthy.util import pipes

_POLL_SECONDS = 0.02
_DEADLOCK_SECONDS = 4.0  # for which all ranks must have waited, at different places
_EXIT_SECONDS = 5.0
_GONE_SECONDS = 2.0  # without a heartbeat
_HUNG_SECONDS = 30.0  # of standstill when the budget ends: that is a stall, not a slow job
_SIGNS_OF_LIFE = 10  # output or compiling stands in for progress for so many time-outs
_OUTPUT_LINES, _MAX_LINE_BYTES = 400, 1 << 20
_COMPILERS = ("/torch/_inductor/", "/torch/_dynamo/", "/triton/", "/jax/_src/compiler")
_DOING = {"start": "starting", "train": "training", "evaluate": "evaluating", "save": "saving"}


@dataclass(frozen=True)
class Observer:
    """Whom a rehearsal tells what is going on."""

    progress: Progress
    output: Callable[[str], None]  # a line of the job's
    variables: Callable[[Mapping[str, str]], None]  # that the job has set, before any output


class Supervisor:
    def __init__(self, box: Sandbox, options: Options, timeout: float, observer: Observer) -> None:
        self._box = box
        self._timeout = timeout
        self._observer = observer
        self._run = Run(options)
        self._folder = Path(tempfile.mkdtemp(prefix="events-", dir=box.exchange_dir))
        self._reader = EventReader(self._folder)
        self._lines: deque[str] = deque(maxlen=_OUTPUT_LINES)
        self._unread = b""
        self._last_progress = self._last_sign = time.time()
        self._first_step_at: float | None = None
        self._total_steps: int | None = None
        self._sweep: Sweeping | None = None

    def run(self, command: Sequence[str], variables: Mapping[str, str]) -> Run:
        run = self._run
        settings = Settings("rehearse", str(self._folder), asdict(run.options))
        # The fault handler prints the line at which a segfault or an abort ends a process.
        variables = {"PYTHONFAULTHANDLER": "1", **variables, "PYTHONUNBUFFERED": "1"}
        variables = with_agent(variables, settings)
        reader, writer = os.pipe()
        with open(reader, "rb", buffering=0), open(os.devnull, "rb") as nothing:
            with open(writer, "wb"):
                process = self._box.start(
                    command, variables, stdin=nothing.fileno(), stdout=writer, stderr=writer
                )
            try:
                run.ending = self._follow(process, reader)
            finally:
                run.exit_code = process.stop()
            while self._take_in(reader, 0):
                pass
        self._say(self._unread)
        run.output = list(self._lines)
        run.seconds = time.time() - self._first_step_at if self._first_step_at else 0.0
        return run

    def _follow(self, process: Process, pipe: int) -> Ending:
        while process.poll() is None:
            self._take_in(pipe, _POLL_SECONDS)
            if ending := self._reason_to_stop():
                self._run.statuses = self._live_statuses()
                return ending
        return Ending.EXITED

    def _take_in(self, pipe: int, seconds: float) -> bool:
        """Read output and events, and say whether there was output."""
        chunk = b""
        if pipes.wait([pipe], (), seconds) and not (chunk := os.read(pipe, 1 << 16)):
            time.sleep(seconds / 4)  # the job has closed its end
        for event in self._reader.poll():  # first, for the secrets that the output may hold
            self._note(event)
        if chunk:
            self._last_sign = time.time()
            *lines, rest = (self._unread + chunk).split(b"\n")
            self._unread = rest if len(rest) < _MAX_LINE_BYTES else b""
            for line in lines:
                self._say(line)
        return bool(chunk)

    def _say(self, raw: bytes) -> None:
        # A progress bar redraws its line, of which a terminal would show the last state.
        line = raw.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")
        if line := without_colors(line).rstrip():
            self._lines.append(line)
            self._observer.output(line)

    def _note(self, event: Event) -> None:
        if isinstance(event, Variables):
            self._observer.variables(event.values)
        elif isinstance(event, Status):
            self._note_status(event)
        else:
            self._run.events.append(event)
            self._last_progress = max(self._last_progress, event.at)
            if isinstance(event, Step):
                self._first_step_at = self._first_step_at or event.at
            elif isinstance(event, Length):
                self._total_steps = event.total_steps
            elif isinstance(event, Sweeping):
                self._sweep = event
                self._observer.progress("reading the data", event.rows, event.total)

    def _note_status(self, status: Status) -> None:
        self._run.statuses[status.process] = status
        if status.is_loader_worker:
            return
        self._last_progress = max(self._last_progress, status.at - status.still_seconds)
        if any(part in frame.file for frame in status.stack[-12:] for part in _COMPILERS):
            self._last_sign = status.at
        if status.activity == "train":  # a first step may take many backward passes
            self._first_step_at = self._first_step_at or status.at
        if not (status.rank or self._is_sweeping) and (status.steps or not self._first_step_at):
            doing = "resuming" if self._run.options.is_resumed else _DOING[status.activity]
            total = f" of {self._total_steps:,}" if self._total_steps else ""
            at_step = f", step {status.step:,}{total}" if status.steps else ""
            self._observer.progress(f"{doing}{at_step}", status.step, self._total_steps)

    @property
    def _is_sweeping(self) -> bool:
        """The data sweep keeps to its own deadline, and the job needs a moment to exit after it."""
        return self._sweep is not None and time.time() - self._sweep.at < _EXIT_SECONDS

    def _reason_to_stop(self) -> Ending | None:
        run, now = self._run, time.time()
        if run.last(Halted):
            return Ending.HALTED
        unseen = run.last(LoopNotSeen)
        if unseen and set(unseen.files) - set(run.options.named_files):
            return Ending.LOOP_NOT_SEEN
        still = now - self._last_progress
        is_silent = now - self._last_sign > self._timeout or still > _SIGNS_OF_LIFE * self._timeout
        has_timed_out = still > self._timeout and is_silent
        is_over = self._first_step_at and now - self._first_step_at > run.options.budget_seconds
        is_over = is_over and not self._is_sweeping
        has_timed_out |= bool(is_over) and min(still, now - self._last_sign) > _HUNG_SECONDS
        if not (has_timed_out or is_over or still > _DEADLOCK_SECONDS):
            return None
        live = list(self._live_statuses().values())
        ended = {s.rank for s in ranks.trainers([*run.statuses.values()])} - {s.rank for s in live}
        if ranks.is_deadlock(live, {rank for rank in ended if rank is not None}, has_timed_out):
            return Ending.DEADLOCK if has_timed_out or still > _DEADLOCK_SECONDS else None
        return Ending.STALLED if has_timed_out else Ending.BUDGET if is_over else None

    def _live_statuses(self) -> dict[str, Status]:
        """The last heartbeat of each process that is still there."""
        live = {}
        for process, status in self._run.statuses.items():
            if time.time() - status.at < _GONE_SECONDS:
                live[process] = status
            elif stack := _main_thread(self._reader.frozen_stack(process)):
                live[process] = replace(status, stack=stack, busy_share=1.0)
        return live


def _main_thread(dump: str) -> list[Frame]:
    """Read faulthandler's last dump, in which the main thread comes last."""
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', dump.rpartition("Thread 0x")[2])
    return [
        Frame(os.path.abspath(file), int(line), function, is_user_file(file))
        for file, line, function in reversed(frames)
    ]
