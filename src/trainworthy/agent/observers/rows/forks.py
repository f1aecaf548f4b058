"""Running readers in forks of the job, so that nothing they do reaches the job itself."""

from __future__ import annotations

import gc
import os
import signal
import stat
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import NoReturn

from ...progress import progress
from . import origins
from .tally import Tally

Task = Callable[[], Iterator[Tally]]

_REPORT_SECONDS = 0.2


def run(
    tasks: Sequence[Task], goes_on: Callable[[Tally], bool], patience_seconds: float
) -> tuple[Tally, bool]:
    """Run each task in a process of its own. Returns their sum, and whether all came to an end.

    A fork has none of the job's threads, so a reader that needs one waits for good.
    """
    total, children, finished = Tally(), {}, 0
    heard_at = time.monotonic()
    try:
        for task in tasks:
            pipe, pid = _fork(task)
            children[pipe] = pid
        running = set(children)
        while running and goes_on(total) and time.monotonic() - heard_at < patience_seconds:
            for pipe in running.intersection(wait(running, _REPORT_SECONDS)):
                heard_at = time.monotonic()
                try:
                    tally, is_last = pipe.recv()
                except (EOFError, OSError):  # it died
                    running.remove(pipe)
                else:
                    total.add(tally)
                    finished += is_last
                    if is_last:  # a process that the dataset started may keep the pipe open
                        running.remove(pipe)
    finally:
        for pipe, pid in children.items():
            pipe.close()
            with suppress(OSError):  # the job may reap every child itself
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    return total, finished == len(tasks)


def _fork(task: Task) -> tuple[Connection, int]:
    reader, writer = Pipe(duplex=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of forking with threads, as a DataLoader does too
        pid = os.fork()
    if not pid:
        reader.close()
        _serve(task, writer)
    writer.close()
    return reader, pid


def _serve(task: Task, pipe: Connection) -> NoReturn:
    try:
        _detach()
        unsent, sent_at = Tally(), 0.0
        for tally in task():
            unsent.add(tally)
            if time.monotonic() - sent_at > _REPORT_SECONDS:
                pipe.send((unsent, False))
                unsent, sent_at = Tally(), time.monotonic()
        pipe.send((unsent, True))
    finally:
        os._exit(0)


def _detach() -> None:
    progress.is_loader_worker = True
    gc.freeze()  # a collection would copy every page of the job's objects
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    # A fork shares each open file's position with the job, and with the other readers.
    for name in os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ():
        with suppress(OSError):
            if stat.S_ISREG(os.fstat(int(name)).st_mode) and _is_read_only(int(name)):
                own = os.open(f"/proc/self/fd/{name}", os.O_RDONLY)
                os.lseek(own, os.lseek(int(name), 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, int(name))
                os.close(own)
    nothing = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nothing, 1)
    os.dup2(nothing, 2)
    origins.watch_files()


def _is_read_only(descriptor: int) -> bool:
    import fcntl

    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
