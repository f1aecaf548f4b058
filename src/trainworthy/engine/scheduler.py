"""Running a plan: each step as soon as its inputs are in and its worker is free."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from trainworthy.core.context import Context
from trainworthy.core.errors import quotes_device_error
from trainworthy.core.facts import pack
from trainworthy.core.outcome import Outcome, blocked, passed
from trainworthy.core.registry import FRAMEWORKS, module_of
from trainworthy.core.report import Result
from trainworthy.engine.execute import execute_timed
from trainworthy.engine.ledger import Call, Ledger, Timed
from trainworthy.engine.plan import Step
from trainworthy.engine.pool import Pool
from trainworthy.engine.process import Task
from trainworthy.engine.protocol import encode

if TYPE_CHECKING:
    from trainworthy.engine.distributed.coordinator import Coordinator

_ACCELERATOR_NODES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "/dev/accel0", "/dev/dri")


@dataclass
class _Started:
    """A step whose calls are under way."""

    waiting: list[Call | Outcome]
    outcomes: list[Timed] = field(default_factory=list)
    task: Task | None = None
    subject: str | None = None  # of that task


class Scheduler:
    """Runs steps in the pool's workers. `on_working` takes an id, then `Progress`'s arguments.

    Under --cluster, a joint step's outcome goes to the coordinator for rank 0 to judge.
    """

    def __init__(
        self,
        pool: Pool,
        live: Mapping[Any, Any],
        on_working: Callable[..., None],
        on_finished: Callable[[Step, list[Result]], None],
        coordinator: Coordinator | None = None,
    ) -> None:
        self._pool = pool
        self._on_working = on_working
        self._on_finished = on_finished
        self._coordinator = coordinator
        self._submitted: Step | None = None
        self._ledger = Ledger(pool.job, live)
        self._unfinished: dict[str, Step] = {}
        self._started: dict[str, _Started] = {}
        self._fresh_user: str | None = None
        self._shares_a_device = pool.job.device != "cpu" and (
            sys.platform != "linux" or any(map(os.path.exists, _ACCELERATOR_NODES))
        )

    def run(self, plan: Iterable[Step]) -> None:
        """Run these steps. A later call may run more, which see what these have found."""
        self._unfinished = {step.check.id: step for step in plan}
        steps = _unblocking_first(self._unfinished)
        while steps := [step for step in steps if step.check.id in self._unfinished]:
            for step in steps:
                if step is not self._submitted:
                    self._advance(step)
            self._release_idle_workers()
            if self._coordinator and self._submitted:
                self._pool.advance(self._coordinator.poll_seconds)
            elif any(started.task for started in self._started.values()):
                self._pool.advance()
            for check_id, started in self._started.items():
                if started.task and started.task.is_done:
                    self._collect(self._unfinished[check_id], started, started.task)
            if self._coordinator:
                self._coordinator.poll()
                self._take_decision(self._coordinator)

    def _advance(self, step: Step) -> None:
        """Start a step's next call if it can start, and finish the step once none is left."""
        check = step.check
        if check.id not in self._started:
            if any(name not in self._ledger.results for name in step.inputs):
                return
            if check.is_joint and not step.settled and not self._has_its_turn(step):
                return
            self._started[check.id] = _Started(self._ledger.calls(step))
        started = self._started[check.id]
        while started.waiting and not started.task:
            if isinstance(call := started.waiting[0], Outcome):
                started.outcomes.append((call, 0.0))
            elif check.lane == "ranks":
                started.outcomes.append((passed(), 0.0))
            elif not self._pool.is_busy(check.lane) and self._has_its_turn(step):
                self._start(step, started, call)
            else:
                return
            del started.waiting[0]
        if not started.task and not self._awaits_a_cause(step, started.outcomes):
            self._conclude(step, self._started.pop(check.id).outcomes)

    def _start(self, step: Step, started: _Started, call: Call) -> None:
        check, pool = step.check, self._pool
        self._free_device(step)
        if check.lane == "fresh" and self._fresh_user != check.id:
            pool.release("fresh")  # another step may have left it between two of its calls
            self._fresh_user = check.id
        progress = partial(self._on_working, step.label)
        progress("")
        if check.lane == "caller":
            context = Context(
                variables=pool.variables, rank=pool.rank, progress=progress, subject=call.subject
            )
            started.outcomes += execute_timed(check, pool.job, context, call.facts)
            return
        request = encode(
            "check",
            id=check.id,
            module=module_of(check),
            plugin=check.plugin,
            subject=call.subject,
            facts=pack(call.facts).text if call.facts else None,
        )
        started.task, started.subject = Task(request, progress), call.subject
        pool.begin(check.lane, started.task)

    def _awaits_a_cause(self, step: Step, outcomes: list[Timed]) -> bool:
        """Whether an earlier step, still running, may report the same cause.

        Only a step with a problem waits, so this costs a healthy run nothing.
        """
        if step.check.is_fact or step.check.is_joint:
            return False
        unfinished = list(self._unfinished)
        earlier = unfinished[: unfinished.index(step.check.id)]
        return bool(self._ledger.possible_causes(outcomes, earlier))

    def _holds_device(self, step: Step) -> bool:
        if self._is_gpu_exclusive:  # then even one of the job's imports may lock the others out
            return step.check.lane in (*FRAMEWORKS, "fresh")
        return self._shares_a_device and step.check.lane in FRAMEWORKS

    @property
    def _is_gpu_exclusive(self) -> bool:
        return any(r.data.get("is_exclusive") for r in self._ledger.results.get("facts.gpus", ()))

    def _has_its_turn(self, step: Step) -> bool:
        """Whether it may start.

        Workers that hold a device run one at a time, in the plan's order.
        """
        waits_for_all = step.runs_alone or step.check.is_joint
        for earlier in self._unfinished.values():
            if earlier is step:
                break
            if waits_for_all or (self._holds_device(step) and self._holds_device(earlier)):
                return False
        return True

    def _free_device(self, step: Step) -> None:
        if step.runs_alone or self._holds_device(step):
            pool = self._pool
            others = [lane for lane in FRAMEWORKS if lane != step.check.lane]
            pool.release(*(n for n in others if pool.has_worked(n) and not pool.is_busy(n)))
            pool.wait_for_exits()

    def _release_idle_workers(self) -> None:
        needed = {step.check.lane for step in self._unfinished.values() if not step.settled}
        self._pool.release(*(lane for lane in self._pool.lanes if lane not in needed))

    def _collect(self, step: Step, started: _Started, task: Task) -> None:
        outcomes = [
            (replace(outcome, subject=outcome.subject or started.subject), seconds)
            for outcome, seconds in task.outcomes
        ]
        started.task = None
        started.outcomes += outcomes
        if "timeout_seconds" in outcomes[-1][0].data and not step.check.is_fact:
            # Its other subjects would most likely hang for as long again.
            started.waiting = [
                blocked(step.check.id, call.subject) if isinstance(call, Call) else call
                for call in started.waiting
            ]
        is_spent = step.check.lane == "fresh" and not started.waiting
        if is_spent or any(_spoils_worker(outcome) for outcome, _ in outcomes):
            self._pool.release(step.check.lane)

    def _conclude(self, step: Step, outcomes: list[Timed]) -> None:
        if self._coordinator and step.check.is_joint and not step.settled:
            self._submitted = step
            self._coordinator.submit(step, self._ledger.deduplicated(outcomes[-1][0]))
        else:
            self._finish(step, outcomes)

    def _take_decision(self, coordinator: Coordinator) -> None:
        """Finish the current joint step if rank 0 has judged it.

        It may come while this rank is still at work, or stuck, because another rank failed.
        """
        step = next(iter(self._unfinished.values()), None)
        if step is None or not (decision := coordinator.decision(step)):
            return
        started = self._started.pop(step.check.id, None)
        if (started and started.task) or any(outcome.restart_worker for outcome, _ in decision):
            self._pool.release(step.check.lane)
        self._submitted = None
        self._finish(step, decision)

    def _finish(self, step: Step, outcomes: list[Timed]) -> None:
        del self._unfinished[step.check.id]
        self._on_finished(step, self._ledger.record(step, outcomes))


def _spoils_worker(outcome: Outcome) -> bool:
    is_problem = outcome.status in ("warn", "fail", "error")
    return outcome.restart_worker or (is_problem and quotes_device_error(outcome.summary))


def _unblocking_first(plan: Mapping[str, Step]) -> list[Step]:
    """Put first what one worker waits for from another, so that all have work."""
    awaited = {
        name
        for step in plan.values()
        if not step.settled
        for name in step.inputs
        if name in plan and plan[name].check.lane != step.check.lane
    }
    return sorted(plan.values(), key=lambda step: step.check.id not in awaited)
