"""What a rehearsal reached and measured, and what it did not."""

from __future__ import annotations

from trainworthy.agent.rehearse.events import Reached, Resuming
from trainworthy.agent.skip.events import Length, Loops, StreamEnded, StreamUnread
from trainworthy.core.job import Job
from trainworthy.subjects.rehearsal import doubts, messages
from trainworthy.subjects.rehearsal.results import Ending, Rehearsal, Run, place
from trainworthy.util.units import duration, format_size, listing, plural

PHASES = {
    "train": "training",
    "last-batch": "the last batch",
    "evaluate": "evaluation",
    "save": "a save",
    "resume": "a resume",
    "end": "the end",
}


def phases_reached(rehearsal: Rehearsal) -> list[str]:
    run, resumed = rehearsal.run, rehearsal.resumed
    seen: set[str] = {event.phase for event in run.all(Reached)}
    if run.has_ended_well and run.steps:
        seen.add("end")
    if run.crash and messages.is_at_first_save(run.crash, run):
        seen.discard("save")  # it began one
    has_resumed = resumed and (resumed.has_ended_well or resumed.ending is Ending.HALTED)
    if resumed and has_resumed and is_true_resume(resumed, run):
        seen.add("resume")
    return [phase for phase in PHASES if phase in seen]


def is_true_resume(resumed: Run, first: Run) -> bool:
    """A second run that never came to its trainer, as its folder was taken, proves nothing."""
    return not resumed.options.own_checkpoints or resumed.last(Resuming) is not None


def total_steps(run: Run) -> int | None:
    lengths = run.all(Length)
    if any(event.is_cut and not event.is_evaluation for event in run.all(StreamEnded)):
        return next((event.total_steps for event in reversed(lengths) if event.is_exact), None)
    if run.has_ended_well and run.figures:
        return run.figures.step
    exact = [event for event in lengths if event.is_exact]
    total = (exact or lengths)[-1].total_steps if lengths else None
    return total and max(total, run.figures.step if run.figures else 0)


def not_reached(job: Job, rehearsal: Rehearsal, reached: list[str]) -> list[str]:
    run = rehearsal.run
    missed = []
    if any(event.is_cut and not event.is_evaluation for event in run.all(StreamEnded)):
        missed.append("the last batch of a long stream")
    loops = run.last(Loops)
    if "end" in reached and "save" not in reached and loops:
        guards = [test.at for test in loops.metric_tests if doubts.guards_a_save(test)]
        missed += [f"the save that needs a better metric ({place(at)})" for at in guards[:1]]
    if "end" in reached and loops:
        stops = [
            at for at in loops.early_stops for loop in loops.places if messages.is_inside(at, loop)
        ]
        missed += [f"early stopping ({place(at)})" for at in stops[:1]]
        if branches := sorted(set(loops.missed_intervals)):
            missed.append(f"what is due at intervals ({listing(map(place, branches), most=3)})")
    if "end" not in reached:
        line = run.crash and messages.crash_line(run.crash, run)
        lines = messages.after_the_loop(run)
        is_after = run.crash and run.crash.step and not messages.loops_around(run.crash, run)
        if is_after and line and line.is_users:
            lines = messages.lines_after(line, line.line)
        missed.append("the end" + (f" ({lines})" if lines else ""))
    if "resume" not in reached and (rehearsal.resumed or job.resume_args is not None):
        missed.append("a resume")
    return missed


def lines(
    rehearsal: Rehearsal, reached: list[str], total: int | None, peak: int | None, missed: list[str]
) -> list[str]:
    run, rows = rehearsal.run, []
    if run.figures:
        steps = f"{run.steps:,} of {plural(total, 'step')}" if total else plural(run.steps, "step")
        phases = ", ".join([steps, *(PHASES[phase] for phase in reached if phase != "train")])
        seconds = run.figures.step_seconds
        costs = [f"{duration(seconds)} a step"] if seconds else []
        costs += [f"{format_size(peak)} at the peak"] if peak else []
        costs += [f"about {duration(total * seconds)} to finish"] if total and seconds else []
        rows += [f"rehearsed    {phases}", f"measured     {', '.join(costs)}"]
    if missed and run.steps:
        rows.append(f"not reached  {listing(missed)}")
    if unread := run.last(StreamUnread):
        rows.append(
            f"not read     the stream at {place(unread.loop)} past batch {unread.batches:,}, "
            "which is taken to go on; --full reads further"
        )
    for earlier in rehearsal.retried[:1]:
        rows.append(f"tried again  with less skipping, since {earlier.doubt}")
    rows += [f"not held     {gap}" for gap in rehearsal.gaps]
    return rows
