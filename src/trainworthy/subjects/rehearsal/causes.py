"""Which of a run's exceptions matter: the one that ended it, and those that it swallowed."""

from __future__ import annotations

import builtins
import re
from collections.abc import Iterator

from trainworthy.agent.events import Crash
from trainworthy.agent.rehearse.events import Step
from trainworthy.subjects.rehearsal import messages, ranks
from trainworthy.subjects.rehearsal.results import Run

NOT_CACHED = re.compile(
    r"OfflineModeIsEnabled|LocalEntryNotFoundError|[Oo]ffline mode is enabled|outgoing traffic"
    r"|We couldn't connect to|Couldn't reach '.*' on the Hub|couldn't find (them|it) in the cached"
)
# A helper process raises these when its parent ends first.
_AT_TEARDOWN = ("BrokenPipeError", "EOFError", "ConnectionResetError", "ConnectionRefusedError")


def crash_of(run: Run) -> Crash | None:
    """The run's first cause. Code 0 proves nothing, as a script's last line may be `echo done`."""
    uncaught = [crash for crash in run.all(Crash) if not crash.handler]
    last = [crash for crash in run.all(Crash) if not _is_survived(crash, run)]
    fatal = [crash for crash in last if _has_ended_training(crash, run)]
    if not run.has_ended_well:
        # What an earlier command of the script raised is no cause, if training came after it.
        return ranks.first_cause([*fatal, *(c for c in last if not c.handler)] or uncaught)
    hidden = [
        crash
        for crash in last
        if not (crash.handler or ranks.echo_level(crash) == 3 or crash.type in _AT_TEARDOWN)
        and ranks.users_frame(crash.frames)
    ]
    return ranks.first_cause([*fatal, *hidden])


def swallowed(run: Run) -> Iterator[Crash]:
    """The errors of saves and evaluations that the job caught, and went on from."""
    for crash in run.all(Crash):
        if crash.handler and crash.step and messages.phase_of(crash, run) in ("save", "evaluate"):
            yield crash


def last_caught(run: Run) -> Crash | None:
    return next((crash for crash in reversed(run.all(Crash)) if crash.handler), None)


def _is_survived(crash: Crash, run: Run) -> bool:
    """Whether its own process stepped again, or one that had not trained before."""
    if crash.handler:
        return any(event.step > crash.step for event in run.all(Step, crash.process))
    before = {event.process for event in run.all(Step) if event.at <= crash.at}
    return crash.rank is None and any(event.process not in before for event in run.all(Step))


def _has_ended_training(crash: Crash, run: Run) -> bool:
    """Whether the job caught it outside the loop that it broke. Its own classes may mean `stop`."""
    if crash.ended_in == "command":
        return False
    is_builtin = crash.type != "Exception" and hasattr(builtins, crash.type)
    loops = messages.loops_around(crash, run)
    return bool(crash.handler and is_builtin) and any(
        not messages.is_inside(crash.handler, loop) for loop in loops[:1]
    )
