"""What the data checks find out about a `--data`, for the checks that build on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from trainworthy.util.units import plural

EXAMPLES_KEPT = 5
_FIXES = {"damage": "download or export the data again", "encoding": "save the file as UTF-8"}

# Only a loader can tell whether it reads past a fault of syntax or encoding, or takes another
# line for the header. Damage is in the file for any reader, and a shape matters after loading.
FaultKind = Literal["syntax", "encoding", "header", "damage", "shape"]


class Unreadable(NamedTuple):
    """In the place of a row. `reason` follows "line 7 of train.jsonl"."""

    reason: str
    kind: FaultKind = "syntax"
    is_last: bool = False  # nothing after it can be read
    own_fix: str | None = None

    @property
    def fix(self) -> str:
        return self.own_fix or _FIXES.get(self.kind, "correct or remove that row")


class Place(NamedTuple):
    file: str
    unit: str
    number: int  # 0 for the file as a whole

    def __str__(self) -> str:
        return f"{self.unit} {self.number} of {self.file}" if self.number else self.file


@dataclass(eq=False)
class Tally:
    """Rows with one kind of fault: how many, and the first few in words."""

    count: int = 0
    lines: list[int] = field(default_factory=list)
    examples: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.count > 0

    def add(self, place: Place, words: str) -> None:
        self.count += 1
        if len(self.examples) < EXAMPLES_KEPT:
            self.lines.append(place.number)
            self.examples.append(f"{place} {words}")

    def share_of(self, total: int, noun: str = "row") -> str:
        """In words, such as `3 of 200 rows (2%)`."""
        if self.count >= total:
            return f"the only {noun}" if total == 1 else f"all {plural(total, noun)}"
        return f"{self.count:,} of {plural(total, noun)} ({percent(self.count / total)})"

    def evidence(self, has_details: bool = True) -> dict[str, Any]:
        """A result's data. The summary quotes the first example, and the others follow it."""
        details = self.examples[1:]
        if more := self.count - len(self.examples):
            details.append(f"and {more:,} more")
        return {"count": self.count, "lines": self.lines, "details": details if has_details else []}


def percent(share: float) -> str:
    """In words that never give 0% for some, nor 100% for nearly all."""
    if 0 < share < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


class PackedScan(NamedTuple):
    """Files of packed token ids."""

    files: int
    size_bytes: int
    empty_files: Sequence[str]
    ids_read: int
    has_read_all: bool
    id_ends: Sequence[tuple[int, str]]  # the least and the largest id, each with its file
    is_16_bit: bool


class Column(NamedTuple):
    kind: str  # text, list, or the name of another Arrow type; empty if it is mixed or all null
    nulls: int = 0


@dataclass(kw_only=True)
class LoadAttempt:
    """What the job's own `load_dataset` made of the files."""

    version: str
    is_certain: bool = True  # the job passes no option that only running it would tell
    has_own_options: bool = False  # such as `skiprows`, which our readers do not follow
    assumed_options: dict[str, Any] = field(default_factory=dict)  # that the file needs
    error: str | None = None
    cause: str | None = None  # the place of that error, in words, if our readers find it
    misread: str | None = None  # how it differs from what the file says
    fix: str | None = None
    rows: int = 0
    is_whole: bool = True
    columns: dict[str, Column] = field(default_factory=dict)  # of the training rows


@dataclass(kw_only=True)
class RowScan:
    """One pass over the rows of a source, from `data.rows`. Some bad rows do not withhold it."""

    source: str = ""
    files: int = 0
    rows: int = 0
    good_rows: int = 0
    labeled_rows: int = 0
    characters: int = 0
    share_read: float = 0.0
    shapes: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)  # of all rows, in order of appearance
    # Each id that is larger than all before it. The first beyond any limit is among them.
    id_peaks: list[tuple[int, str]] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)
    bad: Tally = field(default_factory=Tally)
    first_bad: dict[FaultKind, tuple[Place, Unreadable]] = field(default_factory=dict)
    empty: Tally = field(default_factory=Tally)
    ties: Tally = field(default_factory=Tally)  # the chosen answer is the rejected one
    roles: Tally = field(default_factory=Tally)
    ragged: Tally = field(default_factory=Tally)
    packed: PackedScan | None = None  # in place of all the above
    loaded: LoadAttempt | None = None  # if bad rows made `data.rows` ask the loader


@dataclass(kw_only=True)
class TokenSurvey:
    """What the rows of a source become under one tokenizer, or as the ids that they are."""

    tokenizer: str | None = None
    limit: int | None = None  # the length at which rows are cut
    has_template: bool | None = None  # None for a bare tokenizer.json
    rows_seen: int = 0  # searched for control strings
    rows: int = 0  # tokenized
    rows_with_answers: int = 0
    chats: int = 0
    tokens: int = 0
    unknown_tokens: int = 0
    cut_tokens: int = 0
    share_read: float = 0.0
    lengths: dict[str, int] = field(default_factory=dict)  # by percentile
    cut: Tally = field(default_factory=Tally)
    unlearnable: Tally = field(default_factory=Tally)
    vanished: Tally = field(default_factory=Tally)
    doubled: Tally = field(default_factory=Tally)
    control: Tally = field(default_factory=Tally)
    unknown: Tally = field(default_factory=Tally)
    dropped: Tally = field(default_factory=Tally)
    raised: Tally = field(default_factory=Tally)


class TokenSurveys(NamedTuple):
    """One for each of the job's tokenizers, from `data.tokens`."""

    surveys: Sequence[TokenSurvey]
    shapes: Sequence[str]


class ImageFolder(NamedTuple):
    """A source that holds images, from `data.images`."""

    source: str
