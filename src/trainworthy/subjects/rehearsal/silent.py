"""What the checks of silent faults share."""

from __future__ import annotations

import re
from collections.abc import Iterable

from trainworthy.core.outcome import Outcome, blocked, skipped
from trainworthy.subjects.rehearsal.results import RUN, Rehearsal, Run
from trainworthy.util.units import listing

# The other observers that a check needs.
_SHARED = {
    "rows": ("feeds", "targets"),
    "labels": ("feeds", "targets"),
    "batches": ("feeds",),
    "causality": ("targets", "sequences"),
    "mode": ("dropout",),
}


def why_unobserved(name: str, rehearsal: Rehearsal, needs_torch: bool = True) -> Outcome | None:
    """The outcome of the check `rehearsal.NAME`, if its observer had nothing to see or broke."""
    from trainworthy.agent.events import AgentFault
    from trainworthy.agent.rehearse.events import Setup

    run = rehearsal.run
    for fault in run.all(AgentFault):
        if fault.part.split(".")[:2] in (
            ["observers", part] for part in (name, *_SHARED.get(name, ()))
        ):
            frames = [f"{frame.file}:{frame.line} in {frame.function}" for frame in fault.frames]
            summary = f"trainworthy's observer failed inside the job: {fault.error}"
            fix = "this is a fault of trainworthy's, not of the job: please report it"
            return Outcome("error", summary, fix, data={"frames": frames[-4:]})
    setup = run.last(Setup)
    if setup is None:
        return blocked(RUN)
    if needs_torch and setup.framework != "torch":
        return skipped("that cannot be seen from outside a jitted step", applies=False)
    return None


def reported_by_trainer(run: Run, *check_ids: str) -> Outcome | None:
    """A skip, if one of these checks of the job's live Trainer has reported the same cause."""
    from trainworthy.agent.rehearse.events import TrainerResults

    results = (fields for event in run.all(TrainerResults) for fields in event.results)
    problems = {fields["id"] for fields in results if fields["status"] in ("warn", "fail")}
    return next((blocked(name) for name in check_ids if name in problems), None)


def modules_of(parameters: Iterable[str]) -> str:
    """`the weights of head and encoder.0`, from the names of parameters."""
    modules = dict.fromkeys(re.sub(r"\.(weight|bias)$", "", name) for name in parameters)
    return f"the weights of {listing(modules, most=4)}"
