"""Whether the ranks of a job train one model together."""

from __future__ import annotations

from itertools import zip_longest
from typing import TYPE_CHECKING

from trainworthy.core.outcome import Outcome, blocked, failed, passed, skipped, warned
from trainworthy.core.registry import check
from trainworthy.subjects.rehearsal.results import RUN, Rehearsal, place
from trainworthy.subjects.rehearsal.silent import modules_of, why_unobserved

if TYPE_CHECKING:
    from trainworthy.agent.observers.events import Collective, Replica

_ONE_RANK = "this node runs one rank of the job"


@check("rehearsal.collectives")
def collectives(rehearsal: Rehearsal) -> Outcome:
    """All ranks issue the same collectives, in the same order, on tensors of the same size.

    A mismatch need not hang: it can also mix two unrelated tensors. Only the calls that Python code
    makes on the group of all ranks are compared, among the ranks of this node, so pipeline stages
    and subgroups are left alone.
    """
    from trainworthy.agent.observers.events import Collectives

    if unobserved := why_unobserved("collectives", rehearsal):
        return unobserved
    run = rehearsal.run
    by_rank = {event.rank or 0: event for event in run.all(Collectives) if event.calls}
    ranks = {event.rank for event in run.all(Collectives)} - {None}
    if len(ranks) < 2:
        return skipped(_ONE_RANK, applies=False) if run.has_ended_well else blocked(RUN)
    if not run.has_ended_well:
        return blocked(RUN)
    first, *others = sorted(rank or 0 for rank in ranks)
    calls = {rank: by_rank[rank].calls if rank in by_rank else [] for rank in (first, *others)}
    for other in others:
        for one, two in zip_longest(calls[first], calls[other]):
            if not (one and two and one[:2] == two[:2]):
                summary = (
                    f"Rank {first} issues {_call(one)}, where rank {other} issues {_call(two)}."
                    " Such collectives hang, or mix unrelated tensors."
                )
                fix = "make every rank run the same collectives, outside any `if rank == 0`"
                return failed(summary, fix=fix, subject=place((one or two).line))
    return passed(f"{len(ranks)} ranks issue the same {len(calls[first]):,} collectives")


def _call(call: Collective | None) -> str:
    if call is None:
        return "no further collective"
    size = f" on {call.size}" if call.size else ""
    return f"{call.name}{size}" + (f" at {place(call.line)}" if call.line else "")


@check("rehearsal.replicas")
def replicas(rehearsal: Rehearsal) -> Outcome:
    """The copies of the model on the ranks of this node are equal after a step.

    Ranks that drift apart each train a model of their own, and only one is saved. Checksums are
    compared, with no collective. Shards, tensor-parallel slices and buffers are left out.
    """
    from trainworthy.agent.observers.events import Replica
    from trainworthy.subjects.rehearsal.ranks import echo_level

    if unobserved := why_unobserved("replicas", rehearsal):
        return unobserved
    by_step: dict[int, dict[int, Replica]] = {}
    for replica in rehearsal.run.all(Replica):
        by_step.setdefault(replica.step, {})[replica.rank or 0] = replica
    compared = [ranks for ranks in by_step.values() if len(ranks) > 1]
    if not compared:
        return skipped(_ONE_RANK, applies=False)
    findings = [judge_replicas(ranks) for ranks in compared]
    # Ranks that average their weights now and then are equal at some steps.
    finding = (
        findings[-1]
        if all(findings)
        else next((f for f in findings if f and f.status == "fail"), None)
    )
    if finding:
        # A mismatch of collectives may also be why the run hung or was aborted, but no typo is.
        crash = rehearsal.run.crash
        is_apart = crash and not echo_level(crash)
        return finding if is_apart else finding.caused_by("rehearsal.collectives")
    if compared[0][min(compared[0])].wrapper == "sharded":
        return skipped("the weights are sharded", applies=False)
    return passed(f"{len(compared[0])} ranks hold the same weights after a step")


def judge_replicas(by_rank: dict[int, Replica]) -> Outcome | None:
    rank, *others = sorted(by_rank)
    first = by_rank[rank]
    for other in others:
        theirs = {weight.name: weight for weight in by_rank[other].weights}
        pairs = [(w, theirs[w.name]) for w in first.weights if w.name in theirs]
        pairs = [(one, two) for one, two in pairs if one.size == two.size]
        apart = [(one, two) for one, two in pairs if one.after != two.after]
        if first.wrapper in ("sharded", "local-sgd") or not apart:
            continue
        was_equal = all(one.before == two.before for one, two in pairs)
        if first.wrapper == "none" and first.collectives and not was_equal:  # tensor parallel
            apart = [(one, two) for one, two in apart if one.is_norm and one.before == two.before]
        if not apart:
            continue
        names = modules_of(one.name for one, _ in apart)
        found = f"After step {first.step}, {names} differ between ranks {rank} and {other}"
        at = place(first.line)
        if first.is_bypassed:
            summary = (
                f"{found}: the job bypasses DistributedDataParallel, so no gradient is shared."
            )
            return failed(
                summary, fix="call the DistributedDataParallel wrapper to train", subject=at
            )
        if first.wrapper in ("ddp", "hooked"):  # a hook may gossip, and not average
            report = failed if first.wrapper == "ddp" else warned
            fix = "let the last backward pass of a step synchronize, and update alike on every rank"
            return report(f"{found}, so the replicas drift apart.", fix=fix, subject=at)
        summary = f"{found}, so each rank trains a model of its own."
        fix = "wrap the model in DistributedDataParallel, or all_reduce every gradient"
        return warned(summary, fix=fix, subject=at)
    return None
