"""The preflight of one machine, from the job to the report."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainworthy.core.errors import UsageError
from trainworthy.core.job import Job
from trainworthy.core.listener import Listener
from trainworthy.core.redact import Redactor
from trainworthy.core.registry import FRAMEWORKS
from trainworthy.core.report import Result
from trainworthy.engine.catalog import Catalog, find_checks
from trainworthy.engine.plan import Step, make_plan
from trainworthy.engine.pool import Pool
from trainworthy.engine.record import Record
from trainworthy.engine.rehearsal import run_with_rehearsal, will_rehearse, without_rehearsal
from trainworthy.engine.scheduler import Scheduler
from trainworthy.reporting.report import Report
from trainworthy.subjects.script.frameworks_used import frameworks_used


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with what was known by then."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report


def run_alone(
    job: Job,
    listener: Listener,
    path: Sequence[str],
    live: Mapping[str, Any],
    deliver: Callable[[Report], None] | None,
) -> Report:
    """Run the checks of a job on this machine alone."""
    pool = Pool(job, path)
    record = Record(job, pool.variables, listener)
    is_interrupted = False

    def finished(step: Step, results: list[Result]) -> None:
        record.finished(step, without_rehearsal(job, results))

    try:
        with pool:
            if will_rehearse(job):
                pool.warm_up(("job", "tool"))
                run_with_rehearsal(pool, find_checks(pool), record, listener, live)
            else:
                start_workers(pool)
                catalog = find_checks(pool)
                plan = make_plan(job, catalog)
                record.planned(catalog, plan)
                Scheduler(pool, live, record.working, finished).run(plan)
    except KeyboardInterrupt:
        is_interrupted = True
    except UsageError as error:
        raise UsageError(record.redactor.text(str(error))) from None
    report = record.report(is_interrupted)
    if deliver:
        deliver(report)
    if is_interrupted:
        raise Interrupted(report)
    return report


def list_checks(job: Job) -> Catalog:
    with Pool(job) as pool:
        catalog = find_checks(pool)
    redactor = Redactor(pool.variables)
    return Catalog(catalog.checks, [redactor.result(problem) for problem in catalog.problems])


def start_workers(pool: Pool) -> None:
    """A framework's import is most of a run, so it begins before the plan is even made."""
    job = pool.job
    selected = {name.partition(".")[0] for name in job.select}
    frameworks = [
        name
        for name in frameworks_used(job) or FRAMEWORKS
        if not job.quick and name not in job.ignore and (name in selected or not selected)
    ]
    pool.warm_up((*frameworks, "tool", "job"))
