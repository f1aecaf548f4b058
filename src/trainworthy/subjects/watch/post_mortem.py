"""Why a watched job died, and which checkpoint it can resume from."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainworthy.agent.events import Crash, Frame
from trainworthy.agent.watch.events import CheckpointSaved
from trainworthy.core.errors import signal_name
from trainworthy.core.redact import Redactor
from trainworthy.subjects.checkpoint.saved_runs import TRAINER_STEP, check_file, is_saved_file
from trainworthy.subjects.log.diagnosis import Cause, shorten
from trainworthy.subjects.log.known_errors import KnownError, match_error, of_family
from trainworthy.subjects.rehearsal import messages, ranks
from trainworthy.subjects.rehearsal.fatal_signals import dumped_stack, signals_in
from trainworthy.subjects.watch.processes import Process, Processes, place
from trainworthy.subjects.watch.watched_run import Checkpoint
from trainworthy.util.units import format_size

_SURVIVED_SECONDS = 10  # of training after a process ended, so that it was not the cause
_ORDER_SECONDS = 1  # by which we may learn of a process's end later than its peers do
_ECHO, _LAUNCHERS = 2, 3  # levels of `ranks.echo_level`


class PostMortem:
    """`stop_signal` is one that came from outside, with its time."""

    def __init__(
        self,
        processes: Processes,
        exit_code: int,
        stop_signal: tuple[int, float] | None,
        events_dir: Path,
        redactor: Redactor,
    ) -> None:
        self._processes, self._exit_code, self._stop_signal = processes, exit_code, stop_signal
        self._events_dir, self._redactor = events_dir, redactor
        trained_until = max((p.progress_at for p in processes if p.step), default=0)
        self._recent = [p for p in processes if _last_sign(p) > trained_until - _SURVIVED_SECONDS]
        self._has_ranks = any(process.rank for process in processes)

    def cause(self) -> Cause | None:
        """Return the first cause, or None if the job did not fail."""
        crash = self._first_crash()
        if self._exit_code == 0:  # a shell script may go on after its training has died
            return self._of_crash(crash) if crash and crash.step else None
        stop_signal, stopped_at = self._stop_signal or (None, None)
        if stop_signal and stopped_at and not (crash and crash.at < stopped_at):
            return self._of_signal(stop_signal, None)
        vanished = [p for p in self._recent if p.pid and not (p.has_exited or p.crash)]
        victim = min(vanished, key=_last_sign, default=None)
        follows_victim = crash and victim and _last_sign(victim) <= crash.at + _ORDER_SECONDS
        if crash and not (follows_victim and ranks.echo_level(crash)):
            return self._of_early_end(crash) or self._of_crash(crash)
        quitters = [p for p in self._recent if p.quit and not p.crash]
        if quitter := min(quitters, key=_last_sign, default=None):
            return self._of_quit(quitter)
        if number := self._signal(victim):
            return self._of_signal(number, victim)
        return self._of_crash(crash) if crash else self._unknown(victim)

    def _first_crash(self) -> Crash | None:
        """Return the first of the crashes that are no launcher's, and not a mere helper's."""
        crashed = [p for p in self._recent if p.crash and ranks.echo_level(p.crash) < _LAUNCHERS]
        has_trained = any(process.step for process in self._recent)
        main = [p for p in crashed if p.step or p.rank is not None or (p.pid and not has_trained)]
        ends_badly = any(p.pid and (p.quit or not p.has_exited) for p in self._recent)
        candidates = main or ([] if ends_badly else crashed[-1:])
        crashes = [process.crash for process in candidates if process.crash]
        first = ranks.first_cause(crashes)
        is_echo = first is not None and ranks.echo_level(first) == _ECHO
        return None if is_echo and any(p.quit and not p.crash for p in self._recent) else first

    def _of_crash(self, crash: Crash) -> Cause:
        frames = messages.crash_frames(crash)
        known = messages.known_error(crash)
        quote = tuple(shorten(self._redactor.text(line)) for line in messages.error_lines(crash))
        if known and known.family == "worker-killed" and self._processes.oom_kills.has_happened():
            known = self._oom_kill()
        is_training = crash.activity == "train" and crash.step
        remarks = (f"Step {crash.step + 1:,} did not finish.",) if is_training else ()
        cause = self._cause(known, crash.rank, crash.step, ranks.users_frame(frames))
        return replace(cause, quote=quote, remarks=remarks)

    def _of_early_end(self, crash: Crash) -> Cause | None:
        """Blame a rank that ended well, if the crash is that of one which waited for it."""
        known = messages.known_error(crash)
        if known is None or known.family not in ("peer-died", "collective-timeout"):
            return None
        ended = (p for p in self._processes if p.has_exited and not p.crash and p.pid)
        early = [
            p for p in ended if p.rank is not None and p.progress_at < crash.at + _ORDER_SECONDS
        ]
        if (last := max(early, key=lambda process: process.progress_at, default=None)) is None:
            return None
        frame = ranks.users_frame(crash.frames)
        at = f" at {place(frame)}" if frame else ""
        cause = f"That rank ended with no error, while rank {crash.rank} still waited for it{at}."
        fix = "give every rank the same number of batches, and make all ranks stop together"
        return self._cause(KnownError("uneven-ranks", "", cause, fix), last.rank, last.step, None)

    def _of_quit(self, process: Process) -> Cause:
        assert process.quit is not None
        cause = self._cause(None, process.rank, process.quit.step, process.quit.frame)
        words = shorten(self._redactor.text(f"it called sys.exit({process.quit.code})."))
        return replace(cause, quote=(words,))

    def _signal(self, victim: Process | None) -> int | None:
        if victim and victim.signal:
            return victim.signal
        for process in self._recent:  # a launcher's account
            text = process.crash.message.rpartition("Root Cause")[2] if process.crash else ""
            if numbers := signals_in(text):
                return numbers[0]
        is_shells = 128 < self._exit_code < 128 + 32
        return self._exit_code - 128 if is_shells else max(-self._exit_code, 0)

    def _of_signal(self, number: int, victim: Process | None) -> Cause:
        name = signal_name(number)
        known = match_error(name)
        if name == "SIGKILL" and self._processes.oom_kills.has_happened():
            known = self._oom_kill()
        elif name == "SIGABRT":
            cause = "A process aborted in compiled code (SIGABRT)."
            known = KnownError("crash", "", cause, "run `trainworthy diagnose` on its output")
        elif known:
            known = replace(known, cause=f"{known.cause.removesuffix('.')} ({name}).")
        else:
            cause = f"It was ended by {name} from outside: a person, the scheduler or its own code."
            known = KnownError("signal", "", cause, "resume from the last checkpoint")
        frame = None
        with suppress(OSError):
            dump = (self._events_dir / f"{victim and victim.name}.fault").read_text(
                errors="replace"
            )
            frame = ranks.users_frame(dumped_stack(dump))
        return self._cause(known, victim.rank if victim else None, self._processes.step, frame)

    def _oom_kill(self) -> KnownError:
        limit = self._processes.oom_kills.limit_bytes
        of = f"its cgroup's limit of {format_size(limit)}" if limit else "the machine's RAM"
        cause = f"The kernel killed it for running out of memory (OOM kill), at {of}."
        return replace(of_family("host-oom-kill"), cause=cause)

    def _unknown(self, victim: Process | None) -> Cause:
        cause = f"It exited with code {self._exit_code}, and the cause is unknown."
        known = KnownError("unknown", "", cause, "run `trainworthy diagnose` on its output")
        return self._cause(known, victim.rank if victim else None, self._processes.step, None)

    def _cause(
        self, known: KnownError | None, rank: int | None, step: int, frame: Frame | None
    ) -> Cause:
        return Cause(
            known=known,
            quote=(),
            source=tuple(shorten(self._redactor.text(line)) for line in messages.quoted(frame)),
            rank=rank if self._has_ranks else None,
            step=step or None,
            location=frame and place(frame),
        )


def _last_sign(process: Process) -> float:
    if event := process.crash or process.quit:
        return event.at
    return process.ended_at or float("inf")


def last_whole_checkpoint(
    saves: Iterable[CheckpointSaved], before_step: int | None
) -> Checkpoint | None:
    """Return the newest save that is still there and whole, and older than `before_step`."""
    overwritten = set()
    for save in sorted(saves, key=lambda save: save.at, reverse=True):
        with suppress(OSError, ValueError, StopIteration):  # it is gone, or damaged
            path = _follow_rename(save)
            if path in overwritten:
                continue
            overwritten.add(path)
            if before_step is None or save.step < before_step:
                return Checkpoint(str(_checked(path)), save.step)
    return None


def _follow_rename(save: CheckpointSaved) -> Path:
    path = Path(save.path)
    if path.exists():
        return path
    # A file or its folder is written under a temporary name, and renamed once it is whole.
    nearby: Sequence[Path] = [*path.parent.glob("*"), *path.parents[1].glob(f"*/{path.name}")]
    return next(other for other in nearby if os.lstat(other).st_ino == save.inode)


def _checked(path: Path) -> Path:
    """Return the checkpoint that a file is part of. Raises `ValueError` if that is not whole."""
    folder = path.parent
    if not re.fullmatch(TRAINER_STEP, folder.name):
        check_file(path)
        return path
    for file in filter(lambda file: is_saved_file(file.name), folder.iterdir()):
        check_file(file)
    if (folder / "training_args.bin").exists() and not (folder / "trainer_state.json").exists():
        raise ValueError("the Trainer writes its state last")
    return folder
