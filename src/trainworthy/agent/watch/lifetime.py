"""A watched process from its start to its end."""

from __future__ import annotations

import faulthandler
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Any

from .. import channel, crashes, heartbeat, hooks, torch_hooks
from ..frames import AGENT_FOLDER, user_line
from ..progress import progress
from .events import Exited, Quit, Started

if TYPE_CHECKING:
    from .jax_training import JaxTraining
    from .recorder import Recorder

_MAX_CHAIN = 20


def install(log_every: int, heartbeat_seconds: float) -> None:
    @cache
    def start() -> Recorder:
        from .recorder import Recorder

        heartbeat.start(heartbeat_seconds)
        _record_fatal_signals()
        channel.emit(Started(pid=os.getpid()))
        recorder = Recorder(log_every)
        crashes.exiting.connect(recorder.finish)
        crashes.exiting.connect(lambda: channel.emit(Exited(step=progress.step)))
        return recorder

    def watch_torch(torch: ModuleType) -> None:
        from .torch_training import TorchTraining

        TorchTraining(torch, start()).connect()

    @cache
    def watch_jax(jax: ModuleType) -> JaxTraining:
        from .jax_training import JaxTraining

        training = JaxTraining(jax, start())
        training.connect()
        return training

    torch_hooks.install()
    hooks.wrap(sys, "excepthook", _print_without_our_frames)
    crashes.install()
    hooks.wrap(sys, "exit", _exit)
    hooks.when_imported("torch", watch_torch)
    hooks.when_imported("jax", watch_jax)
    hooks.when_imported("equinox", lambda eqx: watch_jax(sys.modules["jax"]).connect_equinox(eqx))


def _record_fatal_signals() -> None:
    """Have a segfault's stack written down. The signal still ends the process."""
    if not faulthandler.is_enabled():
        with suppress(OSError):
            file = os.open(channel.own_path(".fault"), os.O_WRONLY | os.O_CREAT, 0o600)
            faulthandler.enable(file, all_threads=False)


def _exit(leave: Callable[..., Any], code: object = None, /) -> Any:
    if code and (frame := user_line()):
        channel.emit(Quit(code=str(code), frame=frame, step=progress.step))
    return leave(code)


def _print_without_our_frames(
    hook: Callable[..., None], kind: Any, error: BaseException, traceback: TracebackType | None
) -> None:
    """Print the traceback that the job would have printed unwatched."""
    link: BaseException | None = error
    for _ in range(_MAX_CHAIN):
        if link is not None:
            link.__traceback__ = _without_our_frames(link.__traceback__)
            link = link.__cause__ or link.__context__
    hook(kind, error, _without_our_frames(traceback))


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept = []
    while traceback is not None:
        if not traceback.tb_frame.f_code.co_filename.startswith(AGENT_FOLDER):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        entry.tb_next, traceback = traceback, entry
    return traceback
