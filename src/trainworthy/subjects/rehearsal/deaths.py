"""The failure for a run that died: of an exception, of a signal, or with a bare exit code."""

from __future__ import annotations

import re
import signal
from typing import NamedTuple

from trainworthy.agent.events import Crash, Frame
from trainworthy.agent.frames import is_user_file
from trainworthy.agent.rehearse.events import Resuming
from trainworthy.core.errors import signal_name
from trainworthy.core.outcome import Outcome, failed
from trainworthy.subjects.log.known_errors import KnownError, match_error
from trainworthy.subjects.rehearsal import messages, ranks
from trainworthy.subjects.rehearsal.fatal_signals import dumped_stack, signals_in
from trainworthy.subjects.rehearsal.results import Run, place, shown_path


class Death(NamedTuple):
    outcome: Outcome
    happened: str  # as in "the job crashed at its first save", if the job may not be to blame
    text: str  # the error, or the end of the output


def describe(run: Run, first: Run | None) -> Death:
    """`first` is the run that this one resumed."""
    crash = run.crash
    is_alone = sum(not other.handler for other in run.all(Crash)) == 1
    if crash and (ranks.echo_level(crash) < 3 or (crash.type == "SystemExit" and is_alone)):
        return _exception(crash, run, first)
    return _exit(run)


def _exception(crash: Crash, run: Run, first: Run | None) -> Death:
    line = messages.crash_line(crash, run)
    if ranks.echo_level(crash) == 2 and _signal_of(run):  # that rank left no exception
        return _exit(run)
    when = messages.when(crash, run)
    if first is not None:
        source = run.last(Resuming)
        from_where = f" from {shown_path(source.path)}" if source else ""
        when = f"when it resumes{from_where}" + (f", {when}" if run.steps else "")
    details = [*messages.quoted(line), *messages.error_lines(crash)]
    innermost = next(reversed(messages.crash_frames(crash)), None)
    if innermost and innermost != line:
        details.append(
            f"raised in {innermost.function} ({_short(innermost.file)}:{innermost.line})"
        )
    details += messages.callers(crash, line)
    fix = f"correct {place(line)}" if line else "correct the job"
    if known := messages.known_error(crash):
        details.append(known.cause)
        fix = known.fix
    if ranks.echo_level(crash) == 2:
        details.append("No rank raised an error of its own, so one of them had ended already.")
        fix = "give every rank the same number of batches, and the same collectives"
    if crash.handler:
        details.append(messages.caught_by(crash))
    if run.exit_code == 0:
        details.append("The command would still exit with code 0, and look like a success.")
    if not crash.step:
        details += messages.empty_globs(run)
    if crash.type == "SystemExit":
        details += [f"  | {text}" for text in messages.last_output(run, 4)]
    when = f"{messages.on_rank(crash.rank, run)} {when}"
    outcome = failed(
        f"The job would crash{when}:",
        fix=fix,
        subject=place(line),
        details=details,
        error=crash.type,
        family=known.family if known else None,
        phase="resume" if first else messages.phase_of(crash, run),
        rank=crash.rank,
        step=crash.step,
    )
    return Death(outcome, f"crashed{when}", ranks.error_text(crash))


def _short(file: str) -> str:
    return re.sub(r".*/(site-packages|dist-packages|lib/python[\d.]+)/", "", shown_path(file))


def _signal_of(run: Run) -> int | None:
    """The signal that ended the command, or else one of its ranks, by the launcher's words."""
    if (run.exit_code or 0) < 0:
        return -(run.exit_code or 0)
    numbers = signals_in("\n".join(run.output))
    return next((n for n in numbers if n != signal.SIGTERM), None)  # that one ends its peers


def _exit(run: Run) -> Death:
    code, number = run.exit_code or 0, _signal_of(run)
    would, did = _how_it_ended(code, number)
    last_words, dump = _around_fatal_error(run.output)
    known = _known_cause(last_words, dump, number)
    frame = ranks.users_frame(dumped_stack("\n".join(dump)) or _last_traceback(run.output))
    step = run.figures.step if run.figures else 0
    when = "while it runs" + messages.how_far(step, run) if step else "before its first step"
    fix = known.fix if known else "read its output, all of which -v shows"
    if frame and dump and not (known and known.role == "root"):
        fix = f"check the compiled library that {place(frame)} calls, and what it is given"
    outcome = failed(
        f"The job would {would} {when}:",
        fix=fix,
        subject=place(frame),
        details=[*messages.quoted(frame), *([known.cause] if known else [])],
        output=[*last_words[-4:], dump[0]] if dump else last_words[-12:],
        family=known.family if known else None,
        phase="train" if step else "start",
        exit_code=code,
    )
    return Death(outcome, f"{did} {when}", "\n".join(last_words[-20:]))


def _how_it_ended(code: int, signal_number: int | None) -> tuple[str, str]:
    """Word it twice: as what the job would do, and as what it did."""
    if name := signal_number and signal_name(signal_number):
        return f"be killed by {name}", f"was killed by {name}"
    return f"exit with code {code}", f"exited with code {code}"


def _known_cause(
    last_words: list[str], dump: list[str], signal_number: int | None
) -> KnownError | None:
    """Match what a library printed before it aborted, or else the signal, or else the output."""
    if dump and (known := match_error("\n".join(last_words[-4:]))):
        return known
    if signal_number:
        return match_error(f"exitcode : -{signal_number}")
    return match_error("\n".join([*last_words, *dump][-60:]))


def _around_fatal_error(output: list[str]) -> tuple[list[str], list[str]]:
    """Split the output where faulthandler's first dump begins, if there is one."""
    at = next((n for n, line in enumerate(output) if "Fatal Python error" in line), len(output))
    return output[:at], output[at:]


def _last_traceback(output: list[str]) -> list[Frame]:
    found = re.findall(r'File "(.*)", line (\d+)', "\n".join(output))
    return [Frame(f, int(n), "", f.endswith(".py") and is_user_file(f)) for f, n in found]
