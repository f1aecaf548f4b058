"""The loop in the child: read a request, answer it with outcomes, say that it is done."""

from __future__ import annotations

import faulthandler
import os
import sys
import time
from _thread import allocate_lock
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import Any

from trainworthy.core.context import Context
from trainworthy.core.errors import describe_error
from trainworthy.core.facts import unpack
from trainworthy.core.job import Job
from trainworthy.core.outcome import Outcome, passed, skipped
from trainworthy.core.registry import Check, declared
from trainworthy.engine import plugins
from trainworthy.engine.execute import execute, outcome_of_exception
from trainworthy.engine.protocol import Message, decode, encode, outcome_to_json
from trainworthy.util.pipes import MAX_LINE_BYTES

_PROGRESS_INTERVAL_SECONDS = 0.05


def serve(requests: int, channel: int) -> None:
    with open(requests, "rb") as lines:
        messages = filter(None, map(decode, lines))
        if setup := next(messages, None):
            server = _Server(channel, setup)
            for request in messages:
                server.answer(request)


class _Server:
    def __init__(self, channel: int, setup: Message) -> None:
        self._channel = channel
        self._sending = allocate_lock()  # a check's threads may report progress
        self._pid = os.getpid()
        self._folder = os.getcwd()
        self._job = Job.from_dict(*setup["job"])
        self._variables = setup["variables"]
        self._rank = None
        if setup["rank"]:
            from trainworthy.core.ranks import Rank

            self._rank = Rank(*setup["rank"])
        self._last_progress = ("", 0.0)
        self._unclaimed_seconds = 0.0
        if setup["path"]:
            sys.path[:] = setup["path"]
        sys.path += [entry for entry in setup["more_path"] if entry not in sys.path]
        self._putenv, os.putenv = os.putenv, self._report_variable
        self._send(encode("ready"))
        if setup["preload"]:
            self._preload(setup["preload"])

    def answer(self, request: Message) -> None:
        if request["kind"] == "job":
            self._job = Job.from_dict(*request["job"])
            return
        since = time.perf_counter() - self._unclaimed_seconds
        self._unclaimed_seconds = 0.0
        self._restart_clock()
        for outcome in self._outcomes(request):
            now = time.perf_counter()
            self._send_outcome(outcome, now - since)
            since = now
            self._restart_clock()
        faulthandler.cancel_dump_traceback_later()
        with suppress(OSError):
            os.chdir(self._folder)
        self._send(encode("done"))

    def _report_variable(self, name: Any, value: Any, /) -> None:
        """Set an environment variable, and report it for redaction.

        A plugin may load secrets, as dotenv does, and the parent must know them to mask them.
        """
        self._putenv(name, value)
        if os.getpid() == self._pid:
            self._send(encode("variable", name=os.fsdecode(name), value=os.fsdecode(value)))

    def _preload(self, modules: list[str]) -> None:
        """Import them while the parent plans. A framework's first check reports how that went."""
        from trainworthy.subjects.script.frameworks_used import load, without_collecting

        started = time.perf_counter()
        self._restart_clock()
        with suppress(BaseException), without_collecting():
            for module in modules:
                load(module)
        faulthandler.cancel_dump_traceback_later()
        self._unclaimed_seconds = time.perf_counter() - started

    def _outcomes(self, request: Message) -> Iterator[Outcome]:
        try:
            if request["kind"] == "find-plugins":
                yield passed(plugins=plugins.installed_plugins())
            elif request["kind"] == "load-plugin":
                checks = plugins.load_plugin(request["plugin"])
                yield passed(checks=[plugins.describe_check(check, self._job) for check in checks])
            elif request["kind"] == "call":
                yield self._call(request["module"], request["function"], request["arguments"])
            else:
                check = _find_check(request)  # first, since its module defines its facts
                facts = unpack(request["facts"]) if request["facts"] else {}
                yield from execute(check, self._job, self._context(request), facts)
        except plugins.PluginNotFoundError as error:
            yield skipped(str(error))
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            yield outcome_of_exception(
                error, "importing it" if request["kind"] == "load-plugin" else "the check"
            )

    def _call(self, module: str, name: str, arguments: list[object]) -> Outcome:
        """Call one of our functions. An exception is described in the data, for the caller."""
        try:
            return passed(answer=getattr(import_module(module), name)(self._progress, *arguments))
        except Exception as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            is_import = isinstance(error, ImportError)
            data = {"is_import_error": is_import, "missing": missing}
            return Outcome("error", describe_error(error), data=data)

    def _context(self, request: Message) -> Context:
        return Context(
            subject=request["subject"],
            variables=self._variables,
            progress=self._progress,
            rank=self._rank,
        )

    def _progress(self, doing: str, done: float | None = None, total: float | None = None) -> None:
        now = time.monotonic()
        last_doing, last_time = self._last_progress
        if doing != last_doing or now - last_time >= _PROGRESS_INTERVAL_SECONDS:
            self._last_progress = (doing, now)
            self._send(encode("progress", doing=doing, done=done, total=total))
            self._restart_clock()

    def _restart_clock(self) -> None:
        # This watchdog needs no GIL, so it can show where native code hangs.
        with suppress(RuntimeError):  # no thread to be had; the parent keeps a deadline too
            faulthandler.dump_traceback_later(self._job.timeout, file=self._channel, exit=True)

    def _send_outcome(self, outcome: Outcome, seconds: float) -> None:
        message = encode("outcome", outcome=outcome_to_json(outcome), seconds=seconds)
        if len(message) > MAX_LINE_BYTES:
            summary = outcome.summary[: MAX_LINE_BYTES // 16]
            smaller = replace(outcome, summary=summary, data={"dropped_bytes": len(message)})
            message = encode("outcome", outcome=outcome_to_json(smaller), seconds=seconds)
        if len(message) > MAX_LINE_BYTES:
            summary = f"its fact takes over {MAX_LINE_BYTES >> 20} MiB"
            smaller = Outcome("error", summary, "keep less in the fact", outcome.subject)
            message = encode("outcome", outcome=outcome_to_json(smaller), seconds=seconds)
        self._send(message)

    def _send(self, message: bytes) -> None:
        if os.getpid() != self._pid:  # a check forked, and its child came back here
            os._exit(0)
        with self._sending:
            while message:
                message = message[os.write(self._channel, message) :]


def _find_check(request: Message) -> Check:
    if request["plugin"]:
        candidates = plugins.load_plugin(request["plugin"])
    else:
        import_module(request["module"])
        candidates = declared
    # If another plugin imported this one first, its checks are among all the declared ones.
    for check in (*candidates, *declared):
        if check.id == request["id"]:
            return check
    raise LookupError(f"{request['id']} was not declared when its module was imported again")
