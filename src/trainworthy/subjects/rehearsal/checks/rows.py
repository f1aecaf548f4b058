"""The rows that the rehearsed steps did not draw."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainworthy.core.outcome import Outcome, blocked, passed, skipped, warned
from trainworthy.core.registry import check
from trainworthy.subjects.rehearsal.results import RUN, Rehearsal, place
from trainworthy.subjects.rehearsal.silent import why_unobserved
from trainworthy.util.units import listing, plural

if TYPE_CHECKING:
    from trainworthy.agent.observers.events import Pixels, Split

ROWS = "rehearsal.rows"
MAX_SHARED = 0.05  # of the validation rows; public text sets have 1 to 4% by accident
MAX_UNSEEN = 0.2  # of them with a class that training lacks; a long tail of rare ones gives less


@check(ROWS)
def rows(rehearsal: Rehearsal) -> Iterator[Outcome]:
    """Every row of the job's data decodes, stacks, is finite, and fits the live model.

    As the job ends, forks of it read its training and validation datasets through their own
    decoding and collation, on all cores: as far as `--budget` allows, and whole under `--full`.
    A label or a token id is held to the loss or embedding that its field was seen to reach. With no
    DataLoader, the memory-mapped file or the array that the model's input came from is read.
    """
    from trainworthy.subjects.rehearsal import bad_rows

    run = rehearsal.run
    found = list(bad_rows.findings(run))
    datasets = bad_rows.datasets(run)
    read = [data for data in datasets if not bad_rows.is_unreadable(data)]
    if found:
        yield from found
    elif unobserved := why_unobserved("rows", rehearsal, needs_torch=False):
        yield unobserved
    elif read:
        shares = listing(map(bad_rows.share_read, read[::-1]), most=4)
        done, totals = sum(data.rows for data in read), [data.total for data in read]
        is_whole = all(data.is_whole for data in read) and len(read) == len(datasets)
        total = sum(filter(None, totals)) if all(totals) else None
        yield passed(
            f"read {shares}" + ("" if is_whole else "; --full reads all that can be read again"),
            headline=f"{'all ' if is_whole else ''}{plural(done, 'row')} read",
            rows_read=done,
            total_rows=total,
            share_read=1.0 if is_whole else total and min(done / total, 1.0),
        )
    elif datasets:
        why = f": {datasets[0].bad[0].found}" if datasets[0].bad else ""
        yield skipped(f"its data could not be read again in a fork of the job{why}")
    elif run.has_ended_well:
        yield skipped("the job reads no DataLoader, token file or array", applies=False)
    else:
        yield blocked(RUN)


@check("rehearsal.validation", uses=[ROWS])
def validation(rehearsal: Rehearsal) -> Outcome:
    """The validation rows are not training rows, and have the same classes and normalization.

    The rows that `rehearsal.rows` has read are compared by contents, by file and by their index in
    a shared dataset. Duplicates that the training set has as often in itself are not reported, nor
    is an evaluation on training rows beside a real one.
    """
    from trainworthy.agent.observers.events import Split, Swept

    if unobserved := why_unobserved("validation", rehearsal, needs_torch=False):
        return unobserved
    splits = rehearsal.run.all(Split)
    if not splits:
        return skipped("no training and validation DataLoader were both read", applies=False)
    is_whole = all(data.is_whole and not data.is_shared for data in rehearsal.run.all(Swept))
    return judge_splits(splits, is_whole)


def judge_splits(splits: list[Split], is_whole: bool) -> Outcome:
    """`is_whole`: one process has read every row."""
    for split in splits:
        at = place(split.line)
        if split.renumbered:
            summary = (
                f"The validation set numbers its classes differently ({listing(split.renumbered)}),"
                f" since only one set has {listing(split.unmatched_classes) or 'that order'}:"
                " right answers are counted as wrong."
            )
            return warned(summary, fix="give both sets the same class folders", subject=at)
        if split.pixels and _is_scaled_differently(*split.pixels):
            one, two = (f"{batch.lowest:.3g} to {batch.highest:.3g}" for batch in split.pixels)
            summary = (
                f"Training images have values from {one}, and validation images from {two}: they"
                " are not normalized alike, so the metrics are off."
            )
            return warned(summary, fix="end both transforms with the same Normalize", subject=at)
        # With no class in common it is an open set, as in face recognition.
        if is_whole and split.unseen_labels and MAX_UNSEEN < split.unseen_share < 1:
            labels = listing(f"{label:g}" for label in split.unseen_labels)
            summary = (
                f"{split.unseen_share:.0%} of the validation rows have a class that no training"
                f" row has ({labels})."
            )
            return warned(summary, fix="shuffle or stratify the rows before the split", subject=at)
    least = min(splits, key=_leaked_share)
    if (share := _leaked_share(least)) > MAX_SHARED:
        amount = f"{share:.0%}" if is_whole else f"At least {share:.0%}"
        summary = (
            f"{amount} of the {plural(least.rows, 'validation row')} are training rows too, so"
            " the metrics will look better than the model is."
        )
        fix = "split the data once, and keep the validation rows out of the training set"
        return warned(summary, fix=fix, subject=place(least.line), shared_share=share)
    return passed(f"{plural(least.rows, 'validation row')}, apart from the training rows")


def _is_scaled_differently(*batches: Pixels) -> bool:
    """0 to 1 against a normalized range, or against 0 to 255. Augmentation does less than that."""
    narrow, wide = sorted(batches, key=lambda pixels: pixels.deviation)
    is_unit = narrow.lowest >= 0 and narrow.highest <= 1
    if is_unit and wide.lowest < -0.3:
        return wide.deviation > 1.8 * narrow.deviation
    return wide.highest > 100 and wide.deviation > 20 * narrow.deviation > 0


def _leaked_share(split: Split) -> float:
    is_by_chance = split.same_contents < MAX_SHARED + 2 * split.repeated
    return max(split.same_origin, 0 if is_by_chance else split.same_contents)
