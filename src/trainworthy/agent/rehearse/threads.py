"""Errors in the threads that the job's own code starts, as for a save in the background.

They end no process, and a future that nobody asks does not even print its own.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .. import channel, crashes, hooks
from ..events import Frame
from ..frames import is_user_file, user_line
from ..progress import progress

_reported: set[Frame] = set()


def install() -> None:
    hooks.when_imported("threading", lambda module: hooks.wrap(module.Thread, "start", _start))
    hooks.when_imported(
        "concurrent.futures.thread",
        lambda module: hooks.wrap(module.ThreadPoolExecutor, "submit", _submit),
    )


def _start(start: Callable[[Any], None], thread: Any) -> None:
    line, step = _calling_line(), progress.step

    def run(original: Callable[[], None]) -> None:
        try:
            original()
        except Exception as error:
            _report(error, line, step)
            raise

    if line:
        hooks.wrap(thread, "run", run)
    start(thread)


def _submit(submit: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    line, step = _calling_line(), progress.step
    future = submit(*arguments, **keywords)

    def done(future: Any) -> None:
        if not future.cancelled():
            _report(future.exception(), line, step)

    if line:
        future.add_done_callback(done)
    return future


def _calling_line() -> Frame | None:
    """None for a library's call, as it answers for its own threads."""
    return user_line() if is_user_file(sys._getframe(3).f_code.co_filename) else None


def _report(error: BaseException | None, line: Frame | None, step: int) -> None:
    """`step` is that of the thread's start, since the loop may have skipped on meanwhile."""
    if error and line and line not in _reported:
        _reported.add(line)
        with hooks.reporting_faults("rehearse.threads"):
            crash = crashes.describe(error)
            frames, step = [line, *crash.frames], step or crash.step
            channel.emit(replace(crash, frames=frames, step=step, handler=line, ended_in="thread"))
