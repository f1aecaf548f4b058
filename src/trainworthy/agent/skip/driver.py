"""Joining the probes, the loops and the job's steps, and reporting where the loops stand."""

from __future__ import annotations

import sys
from dataclasses import replace

from .. import channel, crashes, hooks, torch_hooks
from ..frames import installed_package, stack_of
from ..progress import progress, step_ended
from ..rehearse.options import Options
from . import budget, early_stops, length, loaders, loading, marks, probes, schedulers
from .events import Length, LoopNotSeen, LoopPlace, Loops, MetricTest
from .followers import registry
from .loops import Loop
from .sites import SITES, Site

_MAX_STEPS_UNSEEN = 6  # with no iteration of a rewritten loop between them
# Their frames lie between a loop and its steps.
_NOT_LOOPS = ("torch", "accelerate", "hydra", "click", "typer", "absl", "fire", "deepspeed")

_training: dict[Site, Loop] = {}  # the latest run of each loop in which the job has stepped
_innermost: set[Site] = set()
_handlers: set[tuple[Site, bool]] = set()  # that have caught an error; and whether after a step
_steps_unseen = 0
_total_steps: int | None = None


def install(options: Options) -> None:
    budget.options = options
    probes.install()
    loading.install(options.named_files)
    loaders.install()
    schedulers.install()
    for framework in ("torch", "jax"):
        hooks.when_imported(framework, lambda _: probes.switch_on())
    step_ended.connect(_note_step)
    torch_hooks.backward_ended.connect(probes.cool_down)
    torch_hooks.forward_ended.connect(probes.cool_down)
    probes.iteration_ended.connect(_end_iteration)
    probes.loop_ended.connect(_end_loop)
    probes.error_caught.connect(_report_caught)
    crashes.crashing.connect(report_loops)
    crashes.exiting.connect(report_loops)


def has_own_steps(site: Site) -> bool:
    """Whether the job has stepped in this loop, and not merely in one inside it."""
    return site in _innermost


def report_loops() -> None:
    if not _training:
        return
    places = [
        LoopPlace(site.at, site.end_line, loop.iteration, loop.is_outer)
        for site, loop in _training.items()
    ]
    tests = [MetricTest(s.at, s.was_true) for s in SITES.values() if s.was_true is not None]
    stops = sorted(SITES[key].at for key in early_stops.unreached)
    missed = [site.at for site in marks.missed_intervals()]
    channel.emit(
        Loops(places=places, metric_tests=tests, early_stops=stops, missed_intervals=missed)
    )


def _report_caught(site: Site, error: BaseException) -> None:
    handler = site, progress.steps > 0
    is_error = isinstance(error, Exception) and not isinstance(error, StopIteration)
    if is_error and handler not in _handlers:
        _handlers.add(handler)
        channel.emit(replace(crashes.describe(error), handler=site.at))


def _note_step() -> None:
    global _steps_unseen
    budget.note_step()
    probes.cool_down()
    registry.release()
    is_new = any(loop.site not in _training for loop in probes.running)
    _training.update((loop.site, loop) for loop in probes.running)
    _innermost.update(loop.site for loop in probes.running[-1:])
    if is_new:
        report_loops()
    _steps_unseen += 1
    if _steps_unseen == _MAX_STEPS_UNSEEN:
        files = {frame.file for frame in stack_of(sys._getframe())} - loading.rewritten
        files = {file for file in files if not _is_plumbing(file)}
        channel.emit(LoopNotSeen(files=sorted(files)))


def _is_plumbing(file: str) -> bool:
    if package := installed_package(file):
        return package in _NOT_LOOPS
    return file.startswith(("<", sys.base_prefix + "/lib"))


def _end_iteration(loop: Loop) -> None:
    global _steps_unseen
    has_stepped = progress.step != loop.step
    loop.end_iteration()
    if not has_stepped:
        return
    _steps_unseen = 0
    around = probes.running[: probes.running.index(loop) + 1]
    if loop.rounds > 1:
        for outer in around[:-1]:
            outer.is_outer = True
        _report_length(length.total_steps(around))


def _end_loop(loop: Loop, has_run_out: bool) -> None:
    """A loader that prefetches looks a batch shorter than it is, so count the whole epoch."""
    if has_run_out and loop.is_training and probes.running[-1:] and probes.running[-1].is_outer:
        _report_length(length.total_steps([*probes.running, loop], has_run_out=True))


def _report_length(total: int | None) -> None:
    global _total_steps
    if total is not None and total != _total_steps:
        _total_steps = total
        channel.emit(Length(total_steps=total, is_exact=False))
