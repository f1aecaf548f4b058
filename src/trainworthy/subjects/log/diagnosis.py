"""What was found in a job's logs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from trainworthy.core.facts import supplied
from trainworthy.subjects.log.known_errors import KnownError

_MAX_QUOTE_CHARS = 600


@dataclass(frozen=True, kw_only=True)
class Cause:
    """The error that ended a job. Its text has no secrets."""

    known: KnownError | None
    quote: tuple[str, ...]  # the error's own words
    rank: int | None = None
    step: int | None = None  # the last one that was finished
    location: str | None = None  # in the user's code, as `train.py:12`
    source: tuple[str, ...] = ()  # the code at that location
    remarks: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        """Say where the job failed, and why: in the table's words, or else in the error's."""
        place = [
            "" if self.rank is None else f"on rank {self.rank}",
            "" if self.step is None else f"after step {self.step:,}",
            "" if self.location is None else f"at {self.location}",
        ]
        where = f"The job failed {', '.join(filter(None, place))}".strip()
        if self._explained:
            return f"{where}. {self._explained.cause}" if any(place) else self._explained.cause
        return ": ".join((where, *self.quote[:1]))

    @property
    def details(self) -> list[str]:
        """What the summary leaves out."""
        return [*self.source, *self.quote[0 if self._explained else 1 :], *self.remarks]

    @property
    def fix(self) -> str:
        if self._explained:
            return self._explained.fix
        return f"correct {self.location or 'what the error names'}"

    @property
    def _explained(self) -> KnownError | None:
        """The table's row, unless the exception says more than it does."""
        return None if self.known is None or self.known.family == "code-error" else self.known


class LogFinding(NamedTuple):
    cause: Cause
    log: str
    line: int


@supplied("needs a log; run `trainworthy diagnose LOG`")
class Diagnosis(NamedTuple):
    lines: int
    last_step: int | None
    failure: LogFinding | None = None
    is_explained: bool = False  # or the failure is only a sign that something went wrong
    nan_loss: LogFinding | None = None  # the first of the losses that stayed NaN


def shorten(quote: str) -> str:
    """Cut a long message. Mask its secrets first: half of one is not recognized."""
    return quote if len(quote) <= _MAX_QUOTE_CHARS else quote[:_MAX_QUOTE_CHARS] + " ..."
