"""Joining a rehearsal with the other checks: what it tells them, and what it disproves."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainworthy.agent.events import AgentFault
from trainworthy.agent.rehearse.events import Saved, Setup, TrainerResults
from trainworthy.core.job import Job
from trainworthy.core.outcome import blocked, skipped
from trainworthy.core.report import Result
from trainworthy.subjects.rehearsal import bad_rows, messages
from trainworthy.subjects.rehearsal.results import RUN, Rehearsal

# Their findings say that the job cannot start, or cannot take a step.
_START_UP = (
    *("imports.arguments", "trainer.flags", "torch.device", "jax.device", "machine.launch"),
    *("checkpoint.files", "checkpoint.config", "checkpoint.targets", "checkpoint.resume"),
    *("tokenizer.files", "tokenizer.load", "model.load", "data.loader", "trainer.reporters"),
)
# These may show later, so only a job that has run to its end disproves them.
_ANY_TIME = (
    *("imports.modules", "tokenizer.embedding", "tokenizer.chat", "model.positions"),
    *("fit.memory", "fit.ram", "trainer.batch", "trainer.evaluation"),
)
_LIVE_TRAINER = {
    "start": ("batch", "optimizer", "weights", "gradients", "evaluation"),
    "train": ("batch", "optimizer", "weights", "gradients"),
    "evaluate": ("evaluation",),
    "save": ("evaluation", "save"),
    "end": ("evaluation", "save"),
}


def with_what_was_seen(job: Job, rehearsal: Rehearsal) -> Job:
    """Fill in the options that the user left open with what the job really used."""
    run = rehearsal.run
    seen: dict[str, Any] = {}
    if setup := run.last(Setup):
        seen = {"batch_size": setup.batch_size, "loader_workers": setup.loader_workers}
        seen["framework"] = (setup.framework,)
        if setup.device and setup.device != "cpu":
            seen |= {"device": setup.device.partition(":")[0], "dtype": setup.dtype}
    if saves := [os.path.dirname(event.path) for event in run.all(Saved)]:
        folder = os.path.commonpath(saves)
        size = sum(size for path, size in run.written.items() if path.startswith(folder + os.sep))
        if folder != os.sep and job.output_dir == Path():
            seen |= {"output_dir": Path(os.path.relpath(folder)), "min_disk": size or None}
    defaults = Job()
    open_options = {
        name: value
        for name, value in seen.items()
        if value is not None
        and (getattr(job, name) == getattr(defaults, name) or job.origins.get(name) == "implied")
    }
    origins = {**job.origins, **dict.fromkeys(open_options, "implied")}
    is_whole = run.has_ended_well and run.steps
    launch = job.launch._replace(rehearsed="whole" if is_whole else "partly")
    return replace(job, **open_options, origins=origins, launch=launch)  # type: ignore[arg-type]


class Reconciler:
    """Revises each check's results as they come. Those of the rehearsal come last."""

    def __init__(self, job: Job, rehearsal: Rehearsal) -> None:
        self._job = job
        self._run = run = rehearsal.run
        self._disproved: set[str] = set()
        self._predictions: list[Result] = []  # of the crash that the rehearsal has shown
        self._live: dict[str, list[Result]] = {}
        found = run.all(TrainerResults)
        for fields in min(found, key=lambda event: event.rank or 0).results if found else ():
            self._live.setdefault(fields["id"], []).append(Result(**fields))

    def revise(self, check_id: str, results: list[Result]) -> list[Result]:
        return [self._revised(result) for result in self._live.get(check_id, results)]

    def _revised(self, result: Result) -> Result:
        if result.id == RUN:
            return self._with_predictions(result)
        if result.blocked_by in self._disproved:
            return self._skipped(result, f"{result.blocked_by} does not apply to this job")
        if result.status in ("warn", "fail") and self._is_disproved(result):
            self._disproved.add(result.id)
            return self._skipped(result, f"the rehearsal disproved this: {result.summary}")
        if result.status == "fail" and self._predicts_crash(result):
            self._predictions.append(result)
            return Result.of(result.id, blocked(RUN, result.subject))
        if (result.id, result.status) == ("trainer.batch", "fail") and self._has_bad_row():
            return Result.of(result.id, blocked("rehearsal.rows"))  # which names the row
        return result

    def _has_bad_row(self) -> bool:
        return any(finding.status == "fail" for finding in bad_rows.findings(self._run))

    def _skipped(self, result: Result, why: str) -> Result:
        return Result.of(result.id, skipped(why, subject=result.subject, applies=False))

    def _is_disproved(self, result: Result) -> bool:
        job, run = self._job, self._run
        if not run.steps or not self._is_about_the_command(result) or result.id in job.require:
            return False
        is_lenient = any(name in (result.id, result.group) for name in job.launch.lenient)
        if result.status == "warn" and not is_lenient:
            return False  # it says that the job runs, but at some cost
        # The agent's own imports of the standard library would hide a local file that shadows it.
        is_shadowing = "shadow" in str(result.data.get("cause", ""))
        return result.id in _START_UP or (
            result.id in _ANY_TIME and run.has_ended_well and not is_shadowing
        )

    def _is_about_the_command(self, result: Result) -> bool:
        """What the user named beside the command is theirs to have checked, used or not."""
        option = {"checkpoint": "model", "model": "model", "tokenizer": "model", "data": "data"}
        name = option.get(result.group) or ("device" if result.id.endswith(".device") else None)
        if result.id == "imports.modules":
            name = "imports"
        is_given = name and getattr(self._job, name) != getattr(Job(), name)
        return not is_given or self._job.origins.get(name or "") in ("launch", "implied")

    def _predicts_crash(self, result: Result) -> bool:
        run = self._run
        if not run.has_crashed or run.doubt or run.refusal or run.all(AgentFault):
            return False
        crash = run.crash
        phase = messages.phase_of(crash, run) if crash else "start"
        if result.id in self._live:
            return result.id.partition(".")[2] in _LIVE_TRAINER.get(phase, ())
        text = f"{crash.type}: {crash.message} {crash.causes}" if crash else ""
        text += " ".join(run.output[-10:])
        if result.id == "imports.modules":
            return bool(result.subject and result.subject.partition(".")[0] in text)
        return not run.steps and result.id in _START_UP and self._is_about_the_command(result)

    def _with_predictions(self, result: Result) -> Result:
        """The check that foresaw the crash knows more of its cause, and has the better fix."""
        if not self._predictions or result.status != "fail":
            return result
        causes = [f"{prediction.id}: {prediction.summary}" for prediction in self._predictions[:3]]
        data = {**result.data, "details": [*result.details, *causes]}
        return replace(result, fix=self._predictions[0].fix or result.fix, data=data)
