"""The words for how a run ended: its crash, its deadlock, or where it stood."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterator, Sequence

from trainworthy.agent.events import Crash, Frame, Status
from trainworthy.agent.frames import is_user_file
from trainworthy.agent.rehearse.events import Context, EmptyGlob, Saved
from trainworthy.agent.skip.events import LoopPlace, Loops
from trainworthy.subjects.log import gpu_oom
from trainworthy.subjects.log.known_errors import KnownError, match_error
from trainworthy.subjects.rehearsal import dataflow, ranks
from trainworthy.subjects.rehearsal.results import Run, place, shown_path, without_colors
from trainworthy.util.units import duration, listing, plural

_MAX_MESSAGE_LINES = 6
_SAVES = re.compile(r"save|state_dict|checkpoint|ckpt|dump(?!s)|export", re.IGNORECASE)
_EVALUATES = re.compile(r"(^|_)(eval|valid|test|predict)|metric", re.IGNORECASE)
_VAGUE_FAMILIES = ("code-error", "bad-record")


def crash_frames(crash: Crash) -> list[Frame]:
    """Its frames, and after them those of a loader worker, which torch puts in the message."""
    inner = re.findall(r'File "(.*)", line (\d+), in (.*)', crash.message)
    return [*crash.frames, *(Frame(f, int(n), name, is_user_file(f)) for f, n, name in inner)]


def crash_line(crash: Crash, run: Run) -> Frame | None:
    """The user's own line; for a job that is an installed package, that package's."""
    frames = crash_frames(crash)
    named = [frame for frame in frames if frame.file in run.options.named_files]
    return ranks.users_frame(frames) or (named or frames or [None])[-1]  # type: ignore[list-item]


def quoted(frame: Frame | None) -> list[str]:
    text = linecache.getline(frame.file, frame.line).strip() if frame else ""
    return [f"    {frame.line} | {text}"] if frame and text else []


def error_lines(crash: Crash) -> list[str]:
    text = f"{crash.type}: {without_colors(crash.message)}".strip().removesuffix(":")
    if crash.type == "SystemExit" and crash.message.lstrip("-").isdigit():
        return [f"It exits with code {crash.message}."]
    if crash.ended_in == "command":
        return [f"{crash.message}."]
    if "Traceback (most recent call last)" in text:  # of a worker: its last lines are the error
        text = re.split(r'(?m)^  File ".*\n(?:    .*\n)*', f"{text}\n")[-1]
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if crash.suggestion and "Did you mean" not in text:
        lines[0] = f"{lines[0].removesuffix('.')}. Did you mean: {crash.suggestion!r}?"
    return [*lines[:_MAX_MESSAGE_LINES], *(["..."] if lines[_MAX_MESSAGE_LINES:] else [])]


def callers(crash: Crash, line: Frame | None) -> list[str]:
    """The lines of the user's that led to this one, innermost first."""
    frames = [frame for frame in reversed(crash_frames(crash)) if frame.is_users and frame != line]
    places = dict.fromkeys(place(frame) or "" for frame in frames if not _is_main_call(frame))
    return [f"called from {', from '.join(list(places)[:3])}"] if places else []


def _is_main_call(frame: Frame) -> bool:
    return frame.function == "<module>" and "main" in linecache.getline(frame.file, frame.line)


def caught_by(crash: Crash) -> str:
    at = place(crash.handler)
    return {
        "except": f"The `except` at {at} catches it.",
        "thread": f"It ends only the thread that {at} starts.",
        "command": "Python raises no error for that; subprocess.run(..., check=True) would.",
    }[crash.ended_in]


def known_error(crash: Crash) -> KnownError | None:
    """The row of the table of errors, unless it says no more than the error itself."""
    known = match_error(ranks.error_text(crash))
    if known is None or known.family in _VAGUE_FAMILIES:
        return None
    stack = (f"{frame.file} {frame.function}" for frame in crash.frames)
    return gpu_oom.refine(known, crash.message, stack)


def phase_of(crash: Crash, run: Run) -> str:
    """The phase that it crashed in: start, train, last-batch, evaluate, save or end."""
    if crash.ended_in == "command":
        return "save"
    line = crash_line(crash, run)
    is_in_loop = bool(loops_around(crash, run))
    functions = [frame.function for frame in crash.frames]
    statement = _statement_at(line) if line and line.is_users else ""
    is_saving = any(_SAVES.search(name) for name in functions) or _SAVES.search(statement)
    if crash.step and is_saving and not re.search(r"load", statement + functions[-1]):
        return "save"
    context = run.last(Context, crash.process)
    is_evaluating = crash.activity == "evaluate" and (is_in_loop or not crash.step)
    if is_evaluating or _is_in_evaluation(crash, context):
        return "evaluate"
    if crash.step and not is_in_loop and run.last(Loops, crash.process):
        return "end"
    inner = loops_around(crash, run)[-1:]
    is_last_batch = context and context.is_last_batch and crash.type != "StopIteration"
    if is_last_batch and not any(loop.is_outer for loop in inner):
        return "last-batch"
    return "train" if crash.step or crash.activity == "train" else "start"


def _is_in_evaluation(crash: Crash, context: Context | None) -> bool:
    functions = (frame.function for frame in crash.frames)
    is_named = any(_EVALUATES.search(name) and "maybe" not in name for name in functions)
    return is_named or bool(context and _is_around(context.evaluation, crash))


def _statement_at(line: Frame) -> str:
    """The line, and the few before it that belong to the same statement."""
    lines = [linecache.getline(line.file, line.line)]
    for number in range(line.line - 1, max(line.line - 12, 0), -1):
        text = linecache.getline(line.file, number)
        if not text.rstrip().endswith((",", "(", "{", "[")):
            break
        lines.append(text)
    return "".join(lines)


def _is_around(loop: LoopPlace | None, crash: Crash) -> bool:
    return loop is not None and any(is_inside(frame, loop) for frame in crash.frames)


def is_inside(frame: Frame | None, loop: LoopPlace) -> bool:
    start = loop.start
    return bool(frame and frame.file == start.file and start.line <= frame.line <= loop.end_line)


def loops_around(crash: Crash, run: Run) -> list[LoopPlace]:
    loops = run.last(Loops, crash.process)
    return [loop for loop in loops.places if _is_around(loop, crash)] if loops else []


def when(crash: Crash, run: Run) -> str:
    """`at its first save, in epoch 10 (after step 50,050, about 6.8 hours in)`."""
    phase = phase_of(crash, run)
    context = run.last(Context, crash.process)
    which = "its first" if context and context.is_first_evaluation else "an"
    is_in_model = any(frame.function == "forward" for frame in crash.frames)
    where = "in" if is_in_model or _is_in_evaluation(crash, context) else "after"
    rows = context and context.batch_rows
    words = {
        "start": "before its first step",
        "train": "while it trains" if crash.step else "in its first step",
        "last-batch": "on the last batch" + (f", which has {plural(rows, 'row')}" if rows else ""),
        "evaluate": f"{where} {which} evaluation",
        "save": "at its first save" if is_at_first_save(crash, run) else "at a save",
        "end": "after its training loop",
    }[phase]
    loops = loops_around(crash, run)
    if epoch := next((loop.iteration for loop in loops if loop.is_outer), None):
        words += f", in epoch {epoch:,}"
    elif phase == "save" and not loops:
        words += ", after its training loop"
    return words + how_far(crash.step, run)


def is_at_first_save(crash: Crash, run: Run) -> bool:
    is_first = all(event.step == crash.step for event in run.all(Saved))
    return is_first and phase_of(crash, run) == "save"


def how_far(step: int, run: Run) -> str:
    seconds = run.figures and run.figures.step_seconds
    if not step:
        return ""
    return f" (after step {step:,}" + (
        f", about {duration(step * seconds)} in)" if seconds else ")"
    )


def on_rank(rank: int | None, run: Run) -> str:
    has_several = any(event.rank for event in (*run.events, *run.statuses.values()))
    return f" on rank {rank}" if rank is not None and has_several else ""


def standing(run: Run, has_timed_out: bool) -> Iterator[str]:
    """Where each rank stood, with equal places as one."""
    groups: dict[tuple[Frame | None, str], list[Status]] = {}
    statuses = list(run.statuses.values())
    for status in ranks.trainers(statuses):
        groups.setdefault(_standpoint(status, has_timed_out), []).append(status)
    is_loading = any("loader" in doing for _, doing in groups)
    for status in (s for s in statuses if s.is_loader_worker and is_loading):
        frame = ranks.users_frame(status.stack)
        if frame and not status.stack[-1].file.endswith(("selectors.py", "connection.py")):
            groups.setdefault((frame, "is in a loader worker"), []).append(status)
    for (frame, doing), members in groups.items():
        numbers = sorted({status.rank for status in members if status.rank is not None})
        who = (
            f"{'ranks' if numbers[1:] else 'rank'} {listing(numbers, most=8)}" if numbers else "it"
        )
        if numbers[1:]:
            doing = doing.replace("is ", "are ", 1).replace("waits ", "wait ", 1)
        yield f"{who} {doing}" + (f" at {place(frame)}" if frame else "")
        yield from quoted(frame)
        if empty := members[0].empty_names:
            yield f"    where {listing(f'`{name}`' for name in empty)} is empty"


def _standpoint(status: Status, has_timed_out: bool) -> tuple[Frame | None, str]:
    frame = ranks.users_frame(status.stack) or next(reversed(status.stack), None)
    if status.world_size > 1 and (collective := ranks.waits_in(status, has_timed_out)):
        return frame, f"waits in {collective}"
    if any("torch/utils/data/" in caller.file for caller in status.stack):
        return frame, "waits for a batch that its loader does not yield"
    return frame, "is busy" if status.busy_share > 0.5 else "waits"


def empty_globs(run: Run) -> list[str]:
    patterns = dict.fromkeys(event.pattern for event in run.all(EmptyGlob))
    return [f"no files match {shown_path(pattern)}" for pattern in patterns][-3:]


def after_the_loop(run: Run) -> str | None:
    """`train.py:306-331`: the lines that follow the outermost training loop of the user's."""
    loops = run.last(Loops)
    loop = next((seen for seen in loops.places if seen.start.is_users), None) if loops else None
    return loop and lines_after(loop.start, loop.end_line)


def lines_after(frame: Frame, line: int) -> str | None:
    """The rest of this frame's function, or of its file."""
    text = "".join(linecache.getlines(frame.file)).rstrip()
    last = dataflow.end_of_function(frame) or text.count("\n") + 1
    if last <= line:
        return None
    return f"{shown_path(frame.file)}:{line + 1}" + (f"-{last}" if last > line + 1 else "")


def last_output(run: Run, count: int = 8) -> Sequence[str]:
    return run.output[-count:]


def loss_line(backward: Frame | None) -> Frame | None:
    """The nearest line before a backward pass that sets a loss, or else that pass's own."""
    if backward is None:
        return None
    for number in range(backward.line, max(backward.line - 25, 0), -1):
        text = linecache.getline(backward.file, number)
        if re.search(r"loss\w* *= *[\w.]+\(|(loss|criterion|entropy)\w*\(\w", text):
            return backward._replace(line=number)
        if text.lstrip().startswith(("def ", "for ", "while ")):
            break
    return backward
