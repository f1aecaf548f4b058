"""The parent's end of the worker that talks to torch's store.

That worker touches no device and joins no collective, so it lives to tell what became of the one
that does.
"""

from __future__ import annotations

import json
import time
from typing import Any, NamedTuple

from trainworthy.core.outcome import Outcome
from trainworthy.core.ranks import Rank
from trainworthy.engine.pool import Pool
from trainworthy.engine.process import Task
from trainworthy.engine.protocol import Message, encode

_LANE = "store"


class StoreFailure(NamedTuple):
    cause: str
    is_import_error: bool = False
    lacks_torch: bool = False


class StoreClient:
    """A non-blocking client. It works while the pool advances and `receive` is called."""

    def __init__(self, pool: Pool, rank: Rank) -> None:
        self._pool = pool
        self._rank = rank
        self._task: Task | None = None
        self._outbox: list[str] = []
        self._function = ""  # of that task
        self._is_posting = False
        self._last_call = 0.0
        self.is_started = self.is_open = False
        self.failure: StoreFailure | None = None
        self.heard_at = 0.0  # whatever was posted before this time has been received
        try:
            pool.reserve(_LANE, preload=["torch"])
        except OSError as error:
            self.failure = StoreFailure(f"no worker could be started: {error}")

    @property
    def is_flushed(self) -> bool:
        return not self.is_open or not (self._outbox or self._is_posting)

    def open(self) -> None:
        if not self.is_started and not self.failure:
            self.is_started = True
            self._call("await_rank_0", self._rank, self._pool.job.timeout)

    def send(self, message: Message) -> None:
        self._outbox.append(json.dumps(message))

    def receive(self, interval_seconds: float) -> list[Message]:
        """Return the messages that have come. With nothing to send, poll only at this interval."""
        messages = self._collect(self._task) if self._task and self._task.is_done else []
        is_due = time.monotonic() - self._last_call >= interval_seconds
        if self.is_open and self._task is None and (self._outbox or messages or is_due):
            self._call("exchange", self._outbox)
            self._is_posting, self._outbox = bool(self._outbox), []
        return list(map(json.loads, messages))

    def _call(self, function: str, *arguments: Any) -> None:
        module = "trainworthy.subjects.cluster.store"
        self._task = Task(encode("call", module=module, function=function, arguments=arguments))
        self._function, self._last_call = function, time.monotonic()
        self._pool.begin(_LANE, self._task)

    def _collect(self, task: Task) -> list[str]:
        self._task, self._is_posting = None, False
        outcome = task.outcomes[-1][0]
        answer = outcome.data.get("answer")
        if isinstance(answer, list):
            if not answer:
                self.heard_at = self._last_call
            return answer
        if outcome.status != "pass" or answer:
            self.is_open, self.failure = False, self._failure(outcome, has_begun=bool(task.doing))
        elif self._function == "await_rank_0":
            attempt = self._pool.variables.get("TORCHELASTIC_RESTART_COUNT", "0")
            self._call("connect", self._rank, attempt, self._pool.job.timeout)
        else:
            self.is_open, self.heard_at = True, time.monotonic()
        return []

    def _failure(self, outcome: Outcome, has_begun: bool) -> StoreFailure:
        data = outcome.data
        if "timeout_seconds" in data and self._function == "await_rank_0" and not has_begun:
            return StoreFailure("importing torch took longer than that; raise --timeout")
        if "timeout_seconds" in data and self._function == "connect" and not self._rank.hosts_store:
            return StoreFailure(
                "something listens there, but it does not answer as torch's store does"
            )
        cause = data.get("answer") or outcome.summary.rstrip(".").replace("the check's", "its")
        return StoreFailure(
            cause, bool(data.get("is_import_error")), data.get("missing") == "torch"
        )
