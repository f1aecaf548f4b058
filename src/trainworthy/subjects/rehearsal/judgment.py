"""From how a rehearsal ended to the result of `rehearsal.run`."""

from __future__ import annotations

import os
from dataclasses import replace

from trainworthy.agent.events import AgentFault, Crash
from trainworthy.agent.rehearse.events import Setup, Step
from trainworthy.core.job import Job
from trainworthy.core.outcome import Outcome, failed, passed, warned
from trainworthy.subjects.network import hub
from trainworthy.subjects.rehearsal import account, causes, deaths, doubts, messages, ranks
from trainworthy.subjects.rehearsal.results import Ending, Rehearsal, Run, place, shown_path
from trainworthy.util.units import duration, listing

_REFUSED = {
    "write": ("refused a write to", "if that is a cache, add --writable with its folder"),
    "network": ("kept it from reaching", "add --network to let it reach other hosts"),
    "handoff": (
        "kept it from handing its work to",
        "rehearse the command that this would start, on the machine where it would run",
    ),
    "signal": ("kept it from signaling", "rehearse the training command alone"),
}
_OVERRUN = 1.25  # of a time limit; a few steps do not time a job more closely
_WAITED_FOR = ("network", "handoff")
REPORT_IT = "this is a fault of trainworthy's, not of the job: please report it"


def judge(job: Job, rehearsal: Rehearsal) -> Outcome:
    run, resumed = rehearsal.run, rehearsal.resumed
    reached = account.phases_reached(rehearsal)
    outcome = _judge_run(job, run)
    if outcome.status == "pass" and resumed and account.is_true_resume(resumed, run):
        second = _judge_run(job, resumed, first=run)
        outcome = outcome if second.status == "pass" else second
    total = account.total_steps(run)
    figures = run.figures
    seconds = figures.step_seconds if figures else None
    if outcome.status == "pass" and total and seconds:
        outcome = _out_of_time(job, run, total, seconds) or outcome
    peak = max((event.peak_bytes or 0 for event in run.all(Step)), default=0) or None
    missed = account.not_reached(job, rehearsal, reached)
    notes = [*outcome.data.get("notes", ())]
    if missed:
        notes.append(f"not reached: {listing(missed)}")
    return outcome.with_data(
        account=account.lines(rehearsal, reached, total, peak, missed),
        notes=notes,
        steps=run.steps,
        total_steps=total,
        step_seconds=seconds,
        seconds_to_finish=total * seconds if total and seconds else None,
        peak_bytes=peak,
        reached=reached,
        sandbox=rehearsal.sandbox,
        sandbox_gaps=list(rehearsal.gaps),
    )


def _judge_run(job: Job, run: Run, first: Run | None = None) -> Outcome:
    """`first` is the run that this one resumed."""
    fault = next((f for f in run.all(AgentFault) if not f.part.startswith("observers")), None)
    if fault or (run.crash and run.crash.is_ours):
        error = fault.error if fault else f"{run.crash and messages.error_lines(run.crash)[0]}"
        frames = [f"{place(frame)} in {frame.function}" for frame in fault.frames] if fault else []
        summary = f"trainworthy's agent failed inside the job, so nothing is proven: {error}"
        return Outcome("error", summary, REPORT_IT, data={"frames": frames[-4:]})
    if run.has_crashed:
        return _judge_crash(job, run, first)
    if run.ending is Ending.DEADLOCK:
        return _deadlock(run)
    if run.ending is Ending.STALLED:
        return _stall(job, run)
    if run.ending in (Ending.BUDGET, Ending.LOOP_NOT_SEEN):
        what = "resumed job" if first else "job"
        summary = f"The {what} was still running when the budget of {job.budget:g} s ended."
        details = list(messages.standing(run, False)) if _is_still(run) else []
        fix = "raise --budget to rehearse the rest"
        if run.ending is Ending.BUDGET and run.steps and account.total_steps(run) is None:
            details.append("Its loop shows no last step, so there was no end to skip to.")
            fix = "give the job a last step, if it has an option for one; else raise --budget"
        return warned(summary, fix=fix, details=details)
    if not run.steps and first is None:
        return _no_training(run)
    if run.swallowed:
        return _swallowed(run.swallowed, run)
    return passed("The job trained, and ran to its end.", headline="ran to its end")


def _out_of_time(job: Job, run: Run, total_steps: int, step_seconds: float) -> Outcome | None:
    """A warning, since a job may be meant to resume. A login node's speed says nothing."""
    limit, setup = job.launch.time_limit, run.last(Setup)
    is_on_cpu = setup is None or setup.device in (None, "cpu")
    asks_for_gpus = "SLURM_GPUS_ON_NODE" in (job.launch.slurm_variables or {})
    is_elsewhere = (job.nodes or 1) > 1 or (is_on_cpu and asks_for_gpus)
    if not limit or is_elsewhere or total_steps * step_seconds < limit * _OVERRUN:
        return None
    return warned(
        f"At this machine's speed, Slurm's limit of {duration(limit)} would end the job near step "
        f"{int(limit / step_seconds):,} of {total_steps:,}.",
        fix="raise --time, or see that the job saves before then and resumes",
    )


def _swallowed(error: Crash, run: Run) -> Outcome:
    line = messages.crash_line(error, run)
    what = "A save" if messages.phase_of(error, run) == "save" else "An evaluation"
    return warned(
        f"{what} would fail{messages.how_far(error.step, run)}, and the job would go on:",
        fix=f"correct {place(line)}",
        subject=place(line),
        details=[*messages.quoted(line), *messages.error_lines(error), messages.caught_by(error)],
    )


def _is_still(run: Run) -> bool:
    return any(status.stack for status in ranks.trainers(list(run.statuses.values())))


def _judge_crash(job: Job, run: Run, first: Run | None) -> Outcome:
    death = deaths.describe(run, first)
    is_uncached = causes.NOT_CACHED.search(death.text) and not (job.network or _is_offline(job))
    if is_uncached and not run.steps:
        summary = "The job needs a model or a dataset that is not cached, and may not download it."
        fix = "add --network, and --writable ~/.cache/huggingface to keep what it downloads"
        return replace(death.outcome, status="error", summary=summary, fix=fix)
    if run.refusal or is_uncached:
        did, fix = _REFUSED[run.refusal.kind if run.refusal else "network"]
        target = shown_path(run.refusal.target) if run.refusal else "the Hub"
        return _excused(death, f"the sandbox {did} {target}", fix, bool(run.steps or first))
    if run.doubt:
        fix = "read that line; a larger --budget lets the rehearsal try again without skipping"
        return _excused(death, run.doubt, fix, True)
    if first and doubts.is_after_empty_loop(run, first):
        fix = "read that line; it matters only to a job that is resumed after its last step"
        return _excused(death, "it resumed at its very end, with no step left", fix, True)
    return death.outcome


def _is_offline(job: Job) -> bool:
    return bool(hub.offline_variable({**os.environ, **job.variables}))


def _excused(death: deaths.Death, why: str, fix: str, has_trained: bool) -> Outcome:
    outcome = death.outcome
    at = f" at {outcome.subject}" if outcome.subject else ""
    return replace(
        outcome,
        status="warn" if has_trained else "error",
        summary=f"The job {death.happened}, but the rehearsal itself may be the cause: {why}.",
        fix=fix,
    ).with_data(notes=[f"the job crashed{at}, perhaps only because it was rehearsed"])


def _deadlock(run: Run) -> Outcome:
    waiting = ranks.trainers(list(run.statuses.values()))
    gone = sorted(set(range(waiting[0].world_size)) - {status.rank for status in waiting})
    details = list(messages.standing(run, True))
    if gone:
        details.append(f"{'ranks' if gone[1:] else 'rank'} {listing(gone)} had ended already")
    waits = [ranks.waits_in(status, True) or "" for status in waiting]
    fix = "make every rank run the same collectives, in the same order"
    if "broadcast" in waits[0] and not all("broadcast" in wait for wait in waits):
        fix = "on the main process alone, call the unwrapped model: model.module, or unwrap_model()"
    elif any("backward" in wait for wait in waits):
        fix = "give every rank the same number of batches, and let all or none skip a step"
        if "barrier" in waits:
            fix += "; and call the barrier on every rank"
    step = min(status.step for status in waiting)  # the others may have skipped on alone
    line = place(ranks.users_frame(waiting[0].stack))
    summary = f"The job would hang{messages.how_far(step, run)}: its ranks wait for each other."
    return failed(summary, fix=fix, subject=line, details=details)


def _stall(job: Job, run: Run) -> Outcome:
    own = ranks.trainers(list(run.statuses.values()))
    busy = [status for status in own if not ranks.collective_of(status.stack)] or own
    frame = ranks.users_frame(busy[0].stack) if busy else None
    step = run.figures.step if run.figures else 0
    when = messages.how_far(step, run) if step else " before its first step"
    details = [*messages.standing(run, False), *messages.empty_globs(run)]
    fix = "if it is only slow there, raise --timeout; if not, that line is where it hangs"
    summary = f"The job stopped making progress{when}, so it may hang:"
    if not step and any(status.busy_share > 0.1 for status in own):
        summary = "The job runs, but has taken no training step, so it may never take one:"
        fix = "see what its first step waits for, such as a warm-up; if it is slow, raise --timeout"
    if dead := next((crash for crash in run.all(Crash) if crash.ended_in == "thread"), None):
        line = place(messages.crash_line(dead, run))
        details += [f"A thread has died at {line}:", *messages.error_lines(dead)]
        fix = f"correct {line}, if the job waits for that thread"
    elif messages.empty_globs(run) and not step:
        fix = "put the files where the job looks for them, or correct the pattern"
    elif refusal := next((r for r in reversed(run.refusals) if r.kind in _WAITED_FOR), None):
        did, remedy = _REFUSED[refusal.kind]
        details.append(f"It may be waiting because the sandbox {did} {refusal.target}.")
        fix = fix if step else remedy
    data = {"details": details, **({} if own else {"output": list(messages.last_output(run))})}
    return Outcome("error", summary, fix, place(frame), data)


def _no_training(run: Run) -> Outcome:
    summary = "The command ended with code 0, but no training step was seen."
    fix = "rehearse the command that trains, and see that its data is not empty"
    if handoff := next((refusal for refusal in run.refusals if refusal.kind == "handoff"), None):
        did, fix = _REFUSED["handoff"]
        summary = f"No training step was seen: the sandbox {did} {handoff.target}."
    elif not run.statuses and not run.events:
        fix = "rehearse the Python command that trains, without -I, -E or -S, which keep us out"
    details = messages.empty_globs(run)
    if error := causes.last_caught(run):
        details += [*messages.error_lines(error), messages.caught_by(error)]
    data = {"details": details, "output": list(messages.last_output(run, 5))}
    return Outcome("error", summary, fix, data=data)
