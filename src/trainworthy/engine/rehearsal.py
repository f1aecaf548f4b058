"""A preflight with a rehearsal in its middle: the checks that follow know what the job did."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from trainworthy.core.errors import UsageError
from trainworthy.core.job import Job
from trainworthy.core.listener import Listener
from trainworthy.core.outcome import Outcome, blocked
from trainworthy.core.report import Result
from trainworthy.core.selection import is_selected
from trainworthy.engine.catalog import Catalog
from trainworthy.engine.plan import Step, make_plan
from trainworthy.engine.pool import Pool
from trainworthy.engine.record import Record
from trainworthy.engine.scheduler import Scheduler
from trainworthy.subjects.rehearsal.results import NOT_RUN, RUN, Rehearsal
from trainworthy.subjects.script.frameworks_used import frameworks_used
from trainworthy.util.units import GIB

_EARLY_GROUPS = ("facts", "machine", "gpu", "packages")
_WAIT_FOR_REHEARSAL = ("machine.disk", "machine.artifact", "machine.shm", "machine.launch")
# A job that is started on such a GPU could take its memory from another, or hang in the driver.
_GATES = ("gpu.health", "gpu.memory")
_ROOMY_BYTES = 8 * GIB  # with less, the few hundred MiB of our workers could cost the job its life


def will_rehearse(job: Job) -> bool:
    """Whether this preflight runs the command. Raises `UsageError` if it should and cannot."""
    names = (*job.select, *job.require)
    is_wanted = is_selected(RUN, job) or any(name.startswith("rehearsal.") for name in names)
    # A script that calls `preflight()` must not rehearse itself without end.
    if not (job.rehearse and is_wanted) or job.quick or "TRAINWORTHY_AGENT" in os.environ:
        return False
    from trainworthy.sandbox import refuse_writable
    from trainworthy.subjects.rehearsal.session import command_of, policy_of

    if job.cluster or not command_of(job):
        if job.origins.get("rehearse") == "config":  # it is meant for the calls that have a command
            return False
        if job.cluster:
            raise UsageError("--cluster cannot rehearse: rehearse the launch command on each node")
        raise UsageError(
            "a rehearsal needs a command, as in: trainworthy rehearse -- python train.py"
        )
    refuse_writable(policy_of(job))
    return True


def without_rehearsal(job: Job, results: list[Result]) -> list[Result]:
    """A job with a script could be rehearsed, so those checks do apply, and were not run."""
    if not has_script(job):
        return results
    return [
        replace(result, summary=NOT_RUN, data={})
        if result.group == "rehearsal" and not result.applies
        else result
        for result in results
    ]


def has_script(job: Job) -> bool:
    return bool(job.script or job.module or job.launch.command or job.launch.has_command)


def run_with_rehearsal(
    pool: Pool, catalog: Catalog, record: Record, listener: Listener, live: Mapping[Any, Any]
) -> None:
    """Check the machine, run the command, then run the other checks on the job as it was seen."""
    from trainworthy.subjects.rehearsal import one_verdict, session
    from trainworthy.subjects.rehearsal.supervisor import Observer

    job, live = pool.job, dict(live)
    plan = make_plan(job, catalog)
    record.planned(catalog, plan)
    failures: list[str] = []
    reconciler: one_verdict.Reconciler | None = None

    def finished(step: Step, results: list[Result]) -> None:
        results = reconciler.revise(step.check.id, results) if reconciler else results
        failures.extend(result.id for result in results if result.status == "fail")
        record.finished(step, results)

    scheduler = Scheduler(pool, live, record.working, finished)
    early = _early_steps(plan)
    scheduler.run(early.values())
    pool.release(*pool.lanes)
    observer = Observer(
        progress=partial(record.working, RUN),
        output=lambda line: listener.output(record.redactor.text(line)),
        variables=record.redactor.learn,
    )
    seen: Rehearsal | Outcome
    if gate := next((name for name in _GATES if name in failures), None):
        seen = blocked(gate)
    else:
        record.working(RUN, "starting")
        _start_later_workers(pool, [step for step in plan if step.check.id not in early])
        wanted = [step.check.id for step in plan if not step.settled]
        seen = session.rehearse(job, wanted, observer)
    # The first check to take it reports a problem, and the others name that check.
    live[Rehearsal] = seen.caused_by(RUN) if isinstance(seen, Outcome) else seen
    if isinstance(seen, Rehearsal):
        reconciler = one_verdict.Reconciler(job, seen)
        pool.change_job(one_verdict.with_what_was_seen(job, seen))
        again = {step.check.id: step for step in make_plan(pool.job, catalog)}
        if again.keys() <= {step.check.id for step in plan}:  # as announced, or it stays so
            plan = [*again.values(), *(step for step in plan if step.check.id not in again)]
    scheduler.run(step for step in plan if step.check.id not in early)


def _start_later_workers(pool: Pool, steps: list[Step]) -> None:
    """Let the later checks import their framework while the job imports its own."""
    from trainworthy.subjects.machine.cgroups import memory_limits

    if any(limit.limit_bytes - limit.used_bytes < _ROOMY_BYTES for limit in memory_limits()):
        return
    lanes = {step.check.lane for step in steps if not step.settled}
    pool.warm_up(lanes & {"job", "tool", *frameworks_used(pool.job)})


def _early_steps(plan: list[Step]) -> dict[str, Step]:
    """Those that load no framework, and have nothing to learn from the rehearsal."""
    early: dict[str, Step] = {}
    for step in plan:
        check = step.check
        is_plain = not check.framework and check.where in ("job", "tool")
        is_wanted = check.is_fact or check.group in _EARLY_GROUPS
        is_ready = check.id not in _WAIT_FOR_REHEARSAL and early.keys() >= set(step.inputs)
        if is_plain and is_wanted and is_ready:
            early[check.id] = step
    needed = {name for step in early.values() if not step.check.is_fact for name in step.inputs}
    for step in reversed(early.values()):
        needed |= set(step.inputs) if step.check.id in needed else set()
    return {name: step for name, step in early.items() if name in needed or not step.check.is_fact}
