"""The workers of one preflight: at most one for each lane, started when needed."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainworthy.core.errors import UsageError
from trainworthy.core.job import Job
from trainworthy.core.outcome import Outcome
from trainworthy.core.registry import FRAMEWORKS
from trainworthy.engine.process import Task, WorkerProcess
from trainworthy.engine.protocol import encode
from trainworthy.util import pipes

if TYPE_CHECKING:
    from trainworthy.core.ranks import Rank

_TICK_SECONDS = 0.05
# What a worker imports while the parent is still planning.
_PRELOADS = {
    **{framework: (framework,) for framework in FRAMEWORKS},
    "tool": ("psutil", "pynvml", "packaging.requirements"),
}


class Pool:
    """The worker processes, by lane.

    `path` replaces the job's `sys.path`; `preflight()` hands over its caller's.

    `variables` replace the job's environment, and `rank` is this process's place in a launch.
    """

    def __init__(
        self,
        job: Job,
        path: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
        rank: Rank | None = None,
    ) -> None:
        self.job = job
        self.variables: Mapping[str, str] = variables or {**os.environ, **job.variables}
        self.rank = rank
        self._path = list(path)
        self._reserved: set[str] = set()
        self._workers: dict[str, WorkerProcess] = {}
        self._leaving: list[WorkerProcess] = []

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.release(*self._workers)
        self.wait_for_exits()

    @property
    def lanes(self) -> list[str]:
        """The lanes that run checks."""
        return [lane for lane in self._workers if lane not in self._reserved]

    def is_busy(self, lane: str) -> bool:
        return lane in self._workers and self._workers[lane].task is not None

    def has_worked(self, lane: str) -> bool:
        return lane in self._workers and self._workers[lane].tasks_given > 0

    def warm_up(self, lanes: Iterable[str]) -> None:
        """Start these workers ahead of their first task, which reports any that cannot start."""
        with suppress(OSError):
            for lane in lanes:
                self.start(lane, _PRELOADS.get(lane, ()))

    def reserve(self, lane: str, preload: Sequence[str] = (), is_ours: bool = False) -> None:
        """Start a worker that runs no checks, and so stays when they are done."""
        self._reserved.add(lane)
        self.start(lane, preload, is_ours)

    def start(self, lane: str, preload: Sequence[str] = (), is_ours: bool = False) -> None:
        """Start a lane's worker, which at once imports the modules `preload`. Raises `OSError`."""
        is_ours = is_ours or lane == "tool"
        setup = encode(
            "setup",
            job=self.job.packed(),
            variables=self.variables,
            path=[] if is_ours else self._path,
            more_path=[str(entry) for entry in sys.path if entry] if is_ours else [],
            preload=preload,
            rank=self.rank,
        )
        python = Path(sys.executable) if is_ours else self.job.python
        variables = _worker_variables(self.job, self.variables)
        if self.rank:  # a library that saw these would try to join the launch by itself
            from trainworthy.core.ranks import without_rank

            variables = without_rank(variables)
        may_load_torch = not is_ours and lane not in ("job", "jax")
        self._workers[lane] = WorkerProcess(
            python, variables, self.job.timeout, setup, may_load_torch
        )

    def change_job(self, job: Job) -> None:
        """Replace the job, also in the workers that are running."""
        self.job = job
        for worker in self._workers.values():
            worker.child.send(encode("job", job=job.packed()))

    def begin(self, lane: str, task: Task) -> None:
        # One that died before its first task died of its preload, which is that task's finding.
        if self.has_worked(lane) and not self._workers[lane].is_alive:
            self.release(lane)
        try:
            if lane not in self._workers:
                self.start(lane)
        except OSError as error:
            why = error.strerror
            if isinstance(error, FileNotFoundError) and os.path.isfile(error.filename or ""):
                why = "what its #! line names is missing, or that line ends in CRLF"
            task.outcomes.append((Outcome("error", f"no worker could be started: {why}"), 0.0))
            task.is_done = True
        else:
            self._workers[lane].begin(task)

    def advance(self, seconds: float = _TICK_SECONDS) -> None:
        """Wait a moment for the workers, and take in what they say."""
        workers = self._workers.values()
        readers = {pipe for worker in workers for pipe in worker.child.readers}
        writers = {pipe for worker in workers for pipe in worker.child.writers}
        ready = pipes.wait(readers, writers, seconds)
        for worker in workers:
            worker.advance(ready)

    def ask(self, kind: str, **content: Any) -> Outcome:
        """Put a question to the job's interpreter. Raises `UsageError` if that is no use."""
        task = Task(encode(kind, **content))
        self.begin("job", task)
        while not task.is_done:
            self.advance()
        outcome = task.outcomes[-1][0]
        worker = self._workers.get("job")
        if worker is None or not worker.is_ready:
            too_old = worker.too_old if worker else None
            raise UsageError(_why_unusable(self.job.python, too_old, outcome))
        return outcome

    def release(self, *lanes: str) -> None:
        for lane in lanes:
            if worker := self._workers.pop(lane, None):
                worker.hang_up()
                self._leaving.append(worker)

    def wait_for_exits(self) -> None:
        """Wait until released workers have given back their memory and devices."""
        while self._leaving:
            self._leaving.pop().wait()


def _worker_variables(job: Job, variables: Mapping[str, str]) -> dict[str, str]:
    return {
        **variables,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        **({} if job.network else {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def _why_unusable(python: Path, too_old: str | None, outcome: Outcome) -> str:
    if too_old:
        return f"{python} is Python {too_old}; the job's interpreter must be 3.10 or newer"
    if "exit_code" in outcome.data:
        detail = f"it exited with code {outcome.data['exit_code']}"
    elif "signal" in outcome.data:
        detail = f"it was killed by {outcome.data['signal']}"
    else:
        detail = outcome.summary.rstrip(".")
    output = outcome.data.get("output")
    if output and "import sys" not in output[-1]:  # another program may only quote our source
        detail += f" ({output[-1].strip()[:200]})"
    return f"{python} is not a working Python interpreter: {detail}"
