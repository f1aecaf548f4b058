"""Faults of the training step that raise nothing."""

from __future__ import annotations

from collections.abc import Iterator

from trainworthy.core.outcome import Outcome, blocked, failed, passed, skipped, warned
from trainworthy.core.registry import check
from trainworthy.subjects.rehearsal.results import Rehearsal, place
from trainworthy.subjects.rehearsal.silent import (
    modules_of,
    reported_by_trainer,
    why_unobserved,
)
from trainworthy.util.units import format_size, listing, plural

OPTIMIZER, WEIGHTS = "rehearsal.optimizer", "rehearsal.weights"
_GRADIENT_FAULTS = {
    "kept": (
        "Gradients are never cleared between steps: each step adds to those of all earlier ones"
        " (seen on {names}), so the updates grow without bound.",
        "call optimizer.zero_grad() once in each step",
    ),
    "discarded": (
        "zero_grad() runs between the backward passes of one step, so gradient accumulation keeps"
        " only the last micro-batch.",
        "call optimizer.zero_grad() only after optimizer.step()",
    ),
    "clipped-early": (
        "clip_grad_norm_ runs before backward() or after step(), so the step's gradients are not"
        " clipped.",
        "clip between loss.backward() and optimizer.step()",
    ),
    "clipped-scaled": (
        "clip_grad_norm_ sees gradients that the GradScaler has scaled up, so after unscaling they"
        " are thousands of times too small.",
        "call scaler.unscale_(optimizer) before clipping",
    ),
    "stepped-scaled": (
        "The optimizer steps on gradients that the GradScaler has scaled up, overflows included.",
        "call scaler.step(optimizer) and scaler.update(), not optimizer.step()",
    ),
}
_LOSS_FAULTS = {
    "softmax": (
        "The loss gets probabilities where it expects logits: softmax is applied twice, which"
        " flattens the gradients.",
        "pass raw logits to cross_entropy, and remove the model's last softmax",
    ),
    "sigmoid": (
        "binary_cross_entropy_with_logits gets probabilities, not logits: sigmoid is applied twice,"
        " so no output can go below 0.5.",
        "pass raw logits to the loss, and remove the model's last sigmoid",
    ),
    "squashed": (
        "Cross-entropy gets the output of a sigmoid where it expects logits, so no class can become"
        " much likelier than another.",
        "pass raw logits to cross_entropy, and remove the model's last sigmoid",
    ),
    "not-log": (
        "nll_loss expects log-probabilities, and gets raw logits or a plain softmax.",
        "use cross_entropy on the logits, or apply log_softmax first",
    ),
    "batch-softmax": (
        "log_softmax runs over dim 0 of shape {0}, which is the batch and not the classes.",
        "use dim=-1",
    ),
    "broadcast": (
        "The output has shape {0} and its target has another, so the loss broadcasts them to {1}"
        " and compares each output with every target. The model learns their mean.",
        "give both the same shape, with squeeze(-1) or unsqueeze(-1)",
    ),
}


@check(OPTIMIZER)
def optimizer(rehearsal: Rehearsal) -> Outcome:
    """The parameters that get gradients are those that the optimizers hold.

    A layer in a plain list, or a head that is replaced after the optimizer is made, stays at its
    first weights without any error. A teacher in eval mode, frozen layers, unused heads and layers
    that are unfrozen later are not reported.
    """
    from trainworthy.agent.observers.events import Coverage

    if unobserved := why_unobserved("optimizer", rehearsal):
        return unobserved
    seen = rehearsal.run.last(Coverage)
    if seen is None:
        return skipped("no torch optimizer took two steps", applies=False)
    at, loose = place(seen.line), [*seen.unheld, *seen.unregistered]
    if loose and not seen.trained:
        summary = (
            f"The optimizer holds none of the {plural(len(loose), 'parameter')} that get gradients"
            f" ({modules_of(loose)}), so the model never changes."
        )
        fix = "make the optimizer from the final model, after any reload, copy or replacement"
        return failed(summary, fix=fix, subject=at, parameters=loose)
    if seen.unregistered:
        shapes = listing(dict.fromkeys(seen.unregistered), most=3)
        summary = (
            f"{plural(len(seen.unregistered), 'parameter gets', 'parameters get')} gradients, but"
            f" neither model.parameters() nor an optimizer has them ({shapes}): they are never"
            " trained or saved."
        )
        fix = "keep layers in an nn.ModuleList or nn.ModuleDict, not a plain list or dict"
        return warned(summary, fix=fix, subject=at, parameters=seen.unregistered)
    if seen.unheld:
        summary = f"Gradients reach {modules_of(seen.unheld)}, but no optimizer holds them"
        if seen.stale:
            summary += f", while it holds {plural(seen.stale, 'parameter')} that no model uses"
        fix = (
            "make the optimizer once the model is complete; to freeze them, set requires_grad=False"
        )
        return reported_by_trainer(rehearsal.run, "trainer.optimizer") or warned(
            f"{summary}: they are never trained.", fix=fix, subject=at, parameters=seen.unheld
        )
    if seen.cut_off:
        summary = (
            f"No gradient reaches {modules_of(seen.cut_off)}, although they run first and are in"
            " the optimizer: the graph is cut after them, so they are never trained."
        )
        fix = "remove the detach(), .data, numpy() or torch.tensor() that follows these layers"
        return reported_by_trainer(rehearsal.run, "trainer.gradients") or warned(
            summary, fix=fix, subject=place(seen.cut_off_line), parameters=seen.cut_off
        )
    if seen.remade_at:
        summary = "The optimizer is made anew again and again, which drops its momentum each time."
        return warned(summary, fix="make it once, before the loop", subject=place(seen.remade_at))
    return passed(f"an optimizer holds all {seen.trained:,} parameters that get gradients")


@check(WEIGHTS)
def weights(rehearsal: Rehearsal) -> Outcome:
    """An optimizer's step has a gradient, and changes the weights.

    It finds a missing `step()` or `backward()`, `zero_grad()` between the two, updates that round
    away, and a model that is replaced on the way. Steps at a rate of 0 and steps that a GradScaler
    drops do not count, and weight decay does not hide a dead gradient. In JAX it sees whether the
    state that is fed back changes.
    """
    from trainworthy.agent.observers.events import Coverage, Updates

    if unobserved := why_unobserved("weights", rehearsal, needs_torch=False):
        return unobserved
    run = rehearsal.run
    latest = {(seen.process, seen.number): seen for seen in run.all(Updates)}.values()
    coverage = run.last(Coverage)
    has_stepped = any(seen.steps for seen in latest)
    for seen in latest:
        at = place(seen.line)
        if not seen.steps and seen.had_gradient and not seen.is_moved and not has_stepped:
            summary = (
                f"After {seen.backwards:,} backward passes, optimizer.step() has not been called."
            )
            return failed(summary, fix="call optimizer.step() after loss.backward()", subject=at)
        if seen.stalled_steps >= 3 and len({other.number for other in latest}) == 1:
            summary = (
                f"From step {seen.stalled_from:,} on, none of the weights that {seen.kind} holds"
                " gets a gradient, so they stop changing."
            )
            fix = "load weights into the model instead of replacing it, or make a new optimizer"
            is_reported = coverage and (coverage.unheld or coverage.unregistered)
            return blocked(OPTIMIZER) if is_reported else warned(summary, fix=fix, subject=at)
        if seen.changed or seen.steps < 3 or not seen.with_rate:
            continue
        if seen.with_gradient >= 2:
            summary = (
                f"{seen.steps} steps of {seen.kind} left every weight as it was, in {seen.dtype}."
            )
            fix = "raise the learning rate or keep the weights in fp32, and use the step's result"
            report = failed if len(latest) == 1 else warned
            return report(summary, fix=fix, subject=at).caused_by("rehearsal.finite")
        if seen.with_gradient or (seen.is_moved and not seen.backwards and _is_custom(seen.kind)):
            continue
        if seen.had_gradient:
            cause = "zero_grad() runs between backward() and step()"
            fix = "call zero_grad() before backward(), or after step()"
        elif not seen.backwards:
            cause, fix = "backward() is never called", "call loss.backward() before step()"
        elif seen.was_reached:
            cause, fix = (
                "all gradients are exactly 0",
                "see that the loss depends on the model's output",
            )
        else:
            cause = "the loss is not connected to its weights"
            fix = "remove any detach(), item() or no_grad between the model and the loss"
        summary = f"{seen.kind} steps with no gradient, so its weights learn nothing: {cause}."
        finding = (failed if len(latest) == 1 or seen.had_gradient else warned)(
            summary, fix=fix, subject=at
        )
        if coverage and (coverage.unheld or coverage.unregistered) and not seen.was_reached:
            return blocked(OPTIMIZER)
        reported = reported_by_trainer(run, "trainer.labels", "trainer.gradients")
        return reported or finding.caused_by("rehearsal.labels")
    if not any(seen.changed for seen in latest):
        return skipped("too few steps had both a gradient and a learning rate", applies=False)
    return passed("a step changes the weights")


def _is_custom(kind: str) -> bool:
    """Zeroth-order optimizers need no gradient; torch's own all do."""
    return not kind.startswith(("SGD", "Adam", "RMSprop", "Ada", "NAdam", "RAdam", "Muon"))


@check("rehearsal.gradients")
def gradients(rehearsal: Rehearsal) -> Iterator[Outcome]:
    """Gradients are cleared between steps, kept between micro-batches, and clipped in time.

    The gradients themselves are read, so clearing in place, accumulation and the generator's pass
    of a GAN are understood.
    """
    from trainworthy.agent.observers.events import GradientFault

    if unobserved := why_unobserved("gradients", rehearsal):
        yield unobserved
        return
    faults = {fault.kind: fault for fault in reversed(rehearsal.run.all(GradientFault))}
    for kind, fault in faults.items():
        summary, fix = _GRADIENT_FAULTS[kind]
        report = failed if kind == "kept" else warned
        yield report(summary.format(names=listing(fault.names)), fix=fix, subject=place(fault.line))
    if not faults:
        yield passed("gradients are cleared between steps")


@check("rehearsal.finite")
def finite(rehearsal: Rehearsal) -> Outcome:
    """The loss, the gradients and the weights stay finite, and if not, where that begins.

    An overflow that a GradScaler drops does not count. After a skip it only warns, since the jump
    in the learning rate may be the cause. In JAX it sees the state that is fed back.
    """
    from trainworthy.agent.observers.events import NotFinite, Swept

    if unobserved := why_unobserved("finite", rehearsal, needs_torch=False):
        return unobserved
    run = rehearsal.run
    events = run.all(NotFinite)
    if not events:
        return passed("the loss, the gradients and the weights are finite")
    first = events[0]
    is_lasting = any(e.what == "weight" for e in events) or len({e.step for e in events}) >= 3
    names = modules_of(first.names)
    summary, fix = {
        "initial weight": (f"Before the first step, {names} hold NaN or inf", "initialize them"),
        "loss": (
            f"The loss is NaN or inf at step {first.step:,}",
            "look for log(0), a division by 0, NaN in the inputs, or too high a learning rate",
        ),
        "gradient": (
            f"At step {first.step:,} the loss is finite, but {names} get NaN or inf gradients",
            "look for sqrt, log or a norm at 0; torch.autograd.detect_anomaly() names it",
        ),
        "weight": (
            f"Step {first.step:,} leaves NaN or inf in {names}",
            "lower the learning rate; in fp16 Adam's eps rounds to 0, so keep weights in fp32",
        ),
    }[first.what]
    summary += ", and the job cannot recover." if is_lasting else "."
    report = failed if is_lasting and not first.is_after_skip else warned
    finding = report(summary, fix=fix, subject=place(first.line), rank=first.rank)
    reported = reported_by_trainer(run, "trainer.labels", "trainer.gradients", "trainer.weights")
    if run.all(Swept):  # with no rows read, that check stands for a later crash
        finding = finding.caused_by("rehearsal.rows")
    return reported or finding.caused_by(
        "rehearsal.labels", "rehearsal.schedule", "rehearsal.gradients"
    )


@check("rehearsal.mode")
def mode(rehearsal: Rehearsal) -> Iterator[Outcome]:
    """The model trains in train mode, and is evaluated in eval mode.

    It matters only with dropout or BatchNorm. A teacher, frozen BatchNorm, Monte Carlo dropout and
    a job that calls `eval()` before its first step, as RL does, are not reported.
    """
    from trainworthy.agent.observers.events import DropoutInEval, WrongMode

    if unobserved := why_unobserved("mode", rehearsal):
        yield unobserved
        return
    faults = {fault.phase: fault for fault in reversed(rehearsal.run.all(WrongMode))}
    if fault := faults.get("training"):
        start = f"epoch {fault.epoch:,}" if fault.epoch else f"step {fault.step + 1:,}"
        effects = {"dropout": "dropout is off", "BatchNorm": "BatchNorm is frozen"}
        summary = (
            f"From {start} on, {fault.model} trains in eval mode, so"
            f" {listing(effects[kind] for kind in fault.layers)}."
        )
        if fault.switched_at:
            summary += f" It was put in eval mode at {place(fault.switched_at)}."
        fix = "call model.train() before training, and again after each evaluation"
        yield warned(summary, fix=fix, subject=place(fault.line))
    if fault := faults.get("evaluation"):
        effects = {"dropout": "dropout is on", "BatchNorm": "BatchNorm learns from those rows"}
        summary = (
            f"{fault.model} is evaluated in train mode, so"
            f" {listing(effects[kind] for kind in fault.layers)}, and the metrics are off."
        )
        fix = "call model.eval() before evaluating, and model.train() afterwards"
        yield warned(summary, fix=fix, subject=place(fault.line))
    if always_on := rehearsal.run.last(DropoutInEval):
        summary = f"Dropout stays on in eval mode ({always_on.function}), so the metrics are off."
        fix = "pass training=self.training to dropout, and dropout_p=0 to attention in eval mode"
        yield warned(summary, fix=fix, subject=place(always_on.line))
    elif not faults:
        yield passed("it trains in train mode, and evaluates in eval mode")


@check("rehearsal.loss")
def loss(rehearsal: Rehearsal) -> Iterator[Outcome]:
    """The loss gets logits where it expects them, and targets of the output's shape.

    It reads the loss's graph, so it sees through any wrapper. Soft labels and losses that compare
    outputs with each other are not reported.
    """
    from trainworthy.agent.observers.events import LossFault
    from trainworthy.subjects.rehearsal.messages import loss_line

    if unobserved := why_unobserved("loss", rehearsal):
        yield unobserved
        return
    faults = {fault.kind: fault for fault in reversed(rehearsal.run.all(LossFault))}
    for kind, fault in faults.items():
        summary, fix = _LOSS_FAULTS[kind]
        yield warned(summary.format(*fault.shapes), fix=fix, subject=place(loss_line(fault.line)))
    if not faults:
        yield passed("the loss gets logits, and targets of the output's shape")


@check("rehearsal.memory")
def memory(rehearsal: Rehearsal) -> Outcome:
    """The job does not hold more memory after each step.

    `total += loss` keeps every step's graph, which is seen directly. Otherwise only a steady growth
    of 4 MiB a step or more shows in so few steps.
    """
    from trainworthy.agent.observers.events import Growth

    if unobserved := why_unobserved("memory", rehearsal, needs_torch=False):
        return unobserved
    growth = rehearsal.run.last(Growth)
    if growth is None:
        return passed("memory is flat from step to step")
    if growth.kept_graphs:
        summary = (
            f"The autograd graphs of {growth.kept_graphs} earlier steps are still alive, so memory"
            " grows with every step: the job keeps a loss or an output, as `total += loss` does."
        )
        fix = "keep loss.item() or loss.detach() instead"
    else:
        summary = f"Memory grows by {format_size(growth.bytes_per_step or 0)} with every step."
        fix = "find the list or cache that keeps each batch's tensors, and keep numbers instead"
    return warned(
        summary, fix=fix, subject=place(growth.line), bytes_per_step=growth.bytes_per_step
    )
