"""Reporting the exception that ends a process, also where Hydra or a launcher catches it first."""

from __future__ import annotations

import atexit
import builtins
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from . import channel, heartbeat, hooks
from .events import Crash
from .frames import AGENT_FOLDER, stack_of, traceback_frames
from .hooks import Signal
from .progress import progress

MAX_MESSAGE = 20_000
exiting: Signal[[]] = Signal()  # once, as the process ends in any orderly way
crashing: Signal[[]] = Signal()  # just before a `Crash` is sent
_reported: list[BaseException] = []
_reports_exits = False


def install(reports_exits: bool = False) -> None:
    """With `reports_exits`, a failing `sys.exit` after the first step is a crash at its line."""
    global _reports_exits
    _reports_exits = reports_exits
    hooks.wrap(sys, "excepthook", _excepthook)
    for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        hooks.wrap(owner, name, _exit)
    hooks.when_imported("multiprocessing.process", _patch_multiprocessing)
    atexit.register(_at_exit)


def report(error: BaseException) -> None:
    """Send a `Crash`, unless this is an exit with code 0 or was sent already."""
    if isinstance(error, SystemExit):
        if error.code in (None, 0):
            return
        error = error.__context__ if isinstance(error.__context__, Exception) else error
    if isinstance(error, KeyboardInterrupt) or any(error is known for known in _reported):
        return
    _reported.append(error)
    with hooks.reporting_faults("crashes"):
        heartbeat.report_variables()
        crashing.send()
        channel.emit(describe(error))


def latest() -> BaseException:
    """For the listeners of `crashing`: the exception."""
    return _reported[-1]


def describe(error: BaseException) -> Crash:
    all_frames = traceback_frames(error.__traceback__, with_ours=True)
    filename = getattr(error, "filename", None) if isinstance(error, OSError) else None
    name = error.name if isinstance(error, NameError | AttributeError) else None
    return Crash(
        type=type(error).__name__,
        message=_message(error),
        frames=traceback_frames(error.__traceback__) or stack_of(sys._getframe()),
        causes="\n".join(f"{type(cause).__name__}: {_message(cause)}" for cause in _causes(error)),
        filename=None if filename is None else str(filename),
        name=name,
        suggestion=name and _similar_name(error, name),
        is_ours=bool(all_frames) and _is_our_fault(error),
        step=progress.step,
        activity=progress.activity,
    )


def _is_our_fault(error: BaseException) -> bool:
    """Whether our own code raised it. A wrapper only hands on what the job's own call raised."""
    traceback = error.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    code = traceback and traceback.tb_frame.f_code
    return bool(code and code.co_filename.startswith(AGENT_FOLDER) and not hooks.is_entry(code))


def _message(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        return ""
    if len(text) <= MAX_MESSAGE:
        return text
    # At white space, since half of a secret would no longer be recognized as one.
    head, tail = text[: MAX_MESSAGE // 2], text[-MAX_MESSAGE // 2 :]
    return " ".join([*head.rsplit(None, 1)[:-1], "...", *tail.split(None, 1)[1:]])


def _causes(error: BaseException) -> Iterator[BaseException]:
    for _ in range(8):
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if cause is None:
            return
        yield (error := cause)


def _similar_name(error: BaseException, name: str) -> str | None:
    from difflib import get_close_matches
    from traceback import walk_tb

    if isinstance(error, AttributeError):
        known = dir(error.obj)
    else:
        frames = [frame for frame, _ in walk_tb(error.__traceback__)]
        known = [*frames[-1].f_locals, *frames[-1].f_globals] if frames else []
    others = [word for word in known if isinstance(word, str) and word != name]
    return next(iter(get_close_matches(name, others, n=1, cutoff=0.75)), None)


def _excepthook(hook: Callable[..., None], kind: Any, error: BaseException, traceback: Any) -> None:
    report(error)
    hook(kind, error, traceback)


def _exit(leave: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if any(codes := (*arguments, *keywords.values())):
        if isinstance(error := sys.exc_info()[1], Exception):
            report(error)
        elif _reports_exits and progress.steps:
            report(SystemExit(*codes))
    return leave(*arguments, **keywords)


def _patch_multiprocessing(process: ModuleType) -> None:
    hooks.wrap(process.BaseProcess, "_bootstrap", _bootstrap)


def _bootstrap(bootstrap: Callable[..., int], child: Any, /, *rest: Any, **keywords: Any) -> int:
    """A child of multiprocessing prints its own exception, and runs no exit handlers."""
    hooks.wrap(child, "run", _run_child)
    return bootstrap(child, *rest, **keywords)


def _run_child(run: Callable[[], None]) -> None:
    try:
        run()
    except BaseException as error:
        report(error)
        raise
    finally:
        _at_exit()


def _at_exit() -> None:
    if error := getattr(sys, "last_value", None):  # where the job has an `excepthook` of its own
        report(error)
    if not progress.is_loader_worker:
        exiting.send()
    exiting.listeners.clear()
