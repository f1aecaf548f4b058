"""The facts that joint checks give.

Nothing pickled travels between machines, so each rank rebuilds these from rank 0's outcome.
"""

from dataclasses import dataclass
from typing import NamedTuple

from trainworthy.core.outcome import Outcome


class Session(NamedTuple):
    """All ranks have arrived."""

    id: str  # the same on every rank, and new in every run


@dataclass(frozen=True)
class Deadlock:
    """A collective hung on every rank."""


def with_fact(outcome: Outcome) -> Outcome:
    if "session" in outcome.data:
        return outcome.giving(Session(outcome.data["session"]))
    return outcome.giving(Deadlock()) if outcome.data.get("is_deadlock") else outcome
