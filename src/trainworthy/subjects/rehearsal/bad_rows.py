"""From what the data sweep read to findings, and to the row behind a crash."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from trainworthy.agent.observers.events import BadRow, NotFinite, Swept
from trainworthy.core.outcome import Outcome, failed, warned
from trainworthy.subjects.rehearsal import dataflow, ranks
from trainworthy.subjects.rehearsal.results import RUN, Run, place, shown_path
from trainworthy.util.units import plural

# The job has trained on rows like these and lived, so it must deal with them on the way.
_COMMON_SHARE = {"error": 0.5, "stack": 0.5, "not-finite": 0.05, "id": 0.2, "label": 0.2}
_OUT_OF_RANGE = re.compile(r"out of (range|bounds)|device-side assert|IndexError")
_NOT_OF_A_ROW = re.compile(
    r"Connection|Timeout|MemoryError|CUDA|Too many open files|after shutdown"
)
_FAULTS = {
    "error": ("cannot be read or decoded: {found}", "repair or remove that row, or skip it"),
    "stack": (
        "cannot be collated with the other rows: {found}",
        "give every row the same shape and type, or use a collate_fn that pads",
    ),
    "not-finite": ("holds {found}{where}", "remove that row, or fill in the value"),
    "id": (
        "holds the token id {found}{where}, but the model's embedding has {limit:,} rows",
        "tokenize the data with the model's own vocabulary, or enlarge the embedding",
    ),
    "label": (
        "has the label {found}{where}, but the model has {limit:,} outputs",
        "number the labels from 0, and give the model an output for each",
    ),
    "length": (
        "has {found} tokens, but the model has learned {limit:,} positions",
        "truncate the rows to the model's length",
    ),
}


def datasets(run: Run) -> list[Swept]:
    """One for each dataset, with the shares of its ranks added up."""
    merged: dict[object, Swept] = {}
    for new in run.all(Swept):
        old = merged.setdefault((new.name, new.line, new.total, new.is_training), new)
        if old is not new and new.process != old.process:
            counts = Counter(old.bad_counts), Counter(new.bad_counts)
            merged[new.name, new.line, new.total, new.is_training] = replace(
                old,
                rows=old.rows + new.rows if new.is_shared else max(old.rows, new.rows),
                is_whole=old.is_whole and new.is_whole,
                bad=[*dict.fromkeys([*old.bad, *new.bad])],
                bad_counts=counts[0] + counts[1] if new.is_shared else counts[0] | counts[1],
                at_crash=[*old.at_crash, *new.at_crash],
            )
        elif old is not new:
            merged[len(merged)] = new
    return list(merged.values())


def is_unreadable(data: Swept) -> bool:
    """Whether it could not be read again, as when the job has closed or removed its files."""
    errors = data.bad_counts.get("error", 0)
    return not data.at_crash and errors >= data.rows * _COMMON_SHARE["error"]


def share_read(data: Swept) -> str:
    """`all 120 rows of the training data (ImageFolder)`."""
    noun = "token" if data.is_tokens else "row"
    if data.is_whole and (not data.is_shared or data.rows >= (data.total or 0)):
        amount = f"all {plural(data.rows, noun)}"
    elif data.total:
        percent = int(1000 * min(data.rows / data.total, 1)) / 10
        amount = f"{data.rows:,} of {plural(data.total, noun)} ({percent:g}%)"
    else:
        amount = f"the first {plural(data.rows, noun)}"
    return f"{amount} of {_title(data)}"


def _title(data: Swept) -> str:
    if data.kind in ("file", "array"):
        return shown_path(data.name) if data.kind == "file" else f"`{data.name}`"
    return f"the {'training' if data.is_training else 'validation'} data ({data.name})"


def findings(run: Run) -> Iterator[Outcome]:
    for data in datasets(run):
        for kind in dict.fromkeys(bad.kind for bad in data.bad):
            rows = [bad for bad in data.bad if bad.kind == kind]
            if _NOT_OF_A_ROW.search(rows[0].found):
                continue
            is_cause = _explains_crash(rows[0], data, run)
            if is_cause or not _is_dealt_with(kind, data, run):
                finding = _finding(rows, data, is_cause)
                yield finding.caused_by(RUN).with_data(is_crash=True) if is_cause else finding


def with_bad_row(outcome: Outcome, run: Run) -> Outcome:
    """The result of `rehearsal.run`, naming the row that the job crashed on, if it did."""
    cause = next((finding for finding in findings(run) if finding.data.get("is_crash")), None)
    if cause is None or outcome.status != "fail":
        return outcome
    details = [*outcome.details, cause.summary, *cause.details]
    where = {name: cause.data[name] for name in ("row", "file")}
    return replace(outcome, fix=cause.fix).with_data(details=details, **where)


def _explains_crash(bad: BadRow, data: Swept, run: Run) -> bool:
    is_near = bad in data.at_crash or data.kind != "dataset"
    if run.crash is None or bad.kind == "not-finite":
        return False
    text = ranks.error_text(run.crash)
    if bad.kind in ("error", "stack"):
        is_in_loader = any("torch/utils/data" in frame.file for frame in run.crash.frames)
        return (is_near or is_in_loader or bad.found in text) and bad.found.split(":")[0] in text
    return is_near and bool(_OUT_OF_RANGE.search(text))


def _is_dealt_with(kind: str, data: Swept, run: Run) -> bool:
    is_common = data.bad_counts[kind] >= data.rows * _COMMON_SHARE.get(kind, 0.2)
    if kind == "not-finite":
        has_done_harm = data.is_training and run.last(NotFinite) is not None
        return (data.handles_nan or is_common) and not has_done_harm
    return is_common or (data.was_read_whole and not data.is_training and kind == "error")


def _finding(rows: list[BadRow], data: Swept, is_cause: bool) -> Outcome:
    bad, count = rows[0], data.bad_counts[rows[0].kind]
    sentences = [_sentence(row, data) for row in rows]
    effect = "The job will crash when it draws that row."
    is_certain = is_cause or not (data.was_read_whole and not data.is_training)
    if bad.kind == "not-finite":
        effect = "Its batch will make the loss NaN, and then the weights."
        effect = effect if data.is_training else "It will make the metrics NaN."
        is_certain = data.is_training
    elif not is_cause and data.line and dataflow.is_caught_in_loop(data.line):
        effect, is_certain = "The job catches the error, and loses that batch.", False
    elif not is_certain:
        effect = "The model can never get it right."
    elif bad.kind == "length" and not is_cause:
        effect, is_certain = "Unless the loop truncates it, the job will crash there.", False
    details = sentences[1:3]
    if count > 1:
        details.append(f"{plural(count, 'token' if data.is_tokens else 'row')} are like that")
    details.append(f"read {share_read(data)}")
    return (failed if is_certain else warned)(
        sentences[0] if is_cause else f"{sentences[0]} {effect}",
        fix=_FAULTS[bad.kind][1],
        subject=place(data.line),
        details=details,
        row=bad.row,
        file=bad.file or (data.name if data.kind == "file" else None),
        bad_rows=count,
        rows_read=data.rows,
        total_rows=data.total,
    )


def _sentence(bad: BadRow, data: Swept) -> str:
    noun = "Position" if data.is_tokens else "Row"
    row = "A row" if bad.row is None else f"{noun} {bad.row}"
    file = f", {shown_path(bad.file)}," if bad.file else ""
    found = next(iter(bad.found.splitlines()), "")
    where = f" in batch{bad.field}" if bad.field else ""
    what = _FAULTS[bad.kind][0].format(found=found, where=where, limit=bad.limit)
    return f"{row} of {_title(data)}{file} {what.removesuffix('.')}."
