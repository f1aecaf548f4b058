"""What came of the job's imports, as facts for other checks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from trainworthy.core.facts import supplied
from trainworthy.core.outcome import Outcome


class ImportProblem(NamedTuple):
    """One fault of the job's imports. The outcome's data hold the same fields, for the report."""

    outcome: Outcome
    cause: str  # the name of a `causes.Cause`, or `shadow` or `source`
    broken: str | None = None  # the package or the environment variable at fault
    place: str = ""  # of the import statement
    error: str = ""
    projects: Sequence[str] = ()  # on the way to the error, the innermost first
    stops: Sequence[str] = ()  # the job's own imports that it breaks
    framework: str | None = None  # one that fails to import by itself

    @classmethod
    def of(cls, outcome: Outcome) -> ImportProblem:
        names = outcome.data.keys() & cls._fields
        return cls(outcome, **{name: outcome.data[name] for name in names})

    @property
    def is_failure(self) -> bool:
        return self.outcome.status == "fail"

    def explained_by(self, check_id: str) -> str:
        """The root cause that a check of `packages` names if its finding explains this one."""
        return f"{check_id}:{self.outcome.subject}"


class JobImports(NamedTuple):
    problems: list[ImportProblem]
    packages: list[str]  # the top-level ones that were loaded, outside the standard library

    @property
    def failures(self) -> list[ImportProblem]:
        return [problem for problem in self.problems if problem.is_failure]


class BrokenUnusedPackages(NamedTuple):
    """ML packages that do not import, and that the job does not name."""

    names: Sequence[str]


@supplied("only preflight() has a process of the job to look at")
class CallerProcess:
    """Says that this process runs the job's interpreter, as a notebook's kernel does."""
