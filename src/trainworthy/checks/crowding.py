"""Keeping one check's many findings from burying the rest of the report."""

from collections.abc import Iterable, Iterator

from trainworthy.outcome import Outcome
from trainworthy.units import listing, plural

MOST_RESULTS = 20


def at_most(
    outcomes: Iterable[Outcome], noun: str, fix: str = "mend those above, and run this again"
) -> Iterator[Outcome]:
    """The gravest first. Those past the limit share one outcome, which keeps their data."""
    ordered = sorted(outcomes, key=lambda each: (each.status != "fail", each.status != "error"))
    yield from ordered[:MOST_RESULTS]
    if rest := ordered[MOST_RESULTS:]:
        names = listing((each.data.get("package") or each.subject for each in rest), most=10)
        summary = f"{plural(len(rest), 'more ' + noun)}: {names}."
        yield Outcome(rest[0].status, summary, fix, data={"more": [each.data for each in rest]})
