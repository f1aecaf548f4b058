"""Whether skipping ahead, and not the job, may be to blame for a crash.

Counters and lists move on with a skip, so few crashes qualify: those that need a file that a
skipped step would have written, a metric that only real training reaches, or what a skipped or cut
loop would have collected.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable, Iterable
from functools import partial

from trainworthy.agent.events import Crash, Frame
from trainworthy.agent.rehearse.events import EmptyGlob
from trainworthy.agent.skip.events import Loops, MetricTest, Skipped, StreamEnded
from trainworthy.subjects.rehearsal import dataflow
from trainworthy.subjects.rehearsal.results import Run, place, shown_path

_ABOUT_AMOUNTS = (
    *("IndexError", "ValueError", "ZeroDivisionError", "AssertionError", "StatisticsError"),
    *("KeyError", "RuntimeError", "SystemExit", "StopIteration"),
)
_TOO_FEW = re.compile(r"list index out of|indexer is out|empty|at least|not enough|larger than")
_ABOUT_FORM = re.compile(r"shape|size|dim|type|device|instance|exists|is_?(file|dir)|nan|finite")
_READS = {"glob", "listdir", "iterdir", "read", "readlines", "read_text", "read_csv", "loadtxt"}
_NUMBERED_KEY = re.compile(r"(^\W*|(epoch|step|iter\w*|ckpt|checkpoint)[\W_]*)\d")  # not `top5`
_SAVES = re.compile(r"save|dump|copy|open|write|link|checkpoint")
# Inside these the job is computing on real batches, as it would in the real run.
_COMPUTING = ("torch/utils/data/", "torch/autograd/", "torch/optim/", "torch/nn/")


def find_doubt(run: Run) -> str | None:
    """Say how skipping could explain the run's crash, or return None if it cannot."""
    crash = run.crash
    cut = [event for event in run.all(StreamEnded) if event.is_cut]
    skips = run.all(Skipped)
    if crash is None or not (skips or cut):
        return None
    loops = run.last(Loops, crash.process)
    tests = loops.metric_tests if loops else []
    if any(not event.is_evaluation for event in (*skips, *cut)):
        doubt = _missing_file(crash, run, tests) or _unmet_metric(crash, tests)
        if doubt:
            return doubt
    if not _is_about_amounts(crash):
        return None
    if loop := next((event.loop for event in (*skips, *cut) if event.is_evaluation), None):
        return f"the evaluation at {place(loop)} was cut short"
    followed = {name for skip in skips for name in skip.followed}
    return _left_behind(crash, run, [event.loop for event in (*skips, *cut)], followed)


def _left_behind(crash: Crash, run: Run, loops: list[Frame], followed: set[str]) -> str | None:
    """Say what the failing line uses that the skipped steps would have changed."""
    others = followed | dataflow.imported_in(crash.frames)

    def used(changed_in: Callable[[Frame], Iterable[str]], depth: int = 1) -> str | None:
        seeds = {name for loop in loops for name in changed_in(loop)} - others
        names = dataflow.used_at(crash.frames, depth) & dataflow.derived_from(seeds, crash.frames)
        return min(names & seeds or names, default=None)

    is_check = crash.type in ("AssertionError", "SystemExit")
    is_check &= not any(map(_ABOUT_FORM.search, (*dataflow.used_at(crash.frames), crash.message)))
    is_overrun = crash.type == "IndexError" and dataflow.sets_an_item(crash.frames)
    name = used(partial(dataflow.collected_in, by_index=not is_overrun))  # that grows no array
    if not name and (is_check or _is_short_of_items(crash)):
        name = used(dataflow.acted_on_in, depth=2)
    if name:
        return f"the skipped steps added nothing to `{name}`"
    if is_check and (name := used(dataflow.computed_in)):
        return f"a few steps do not train `{name}` as far as the real run would"
    if _lacks_files(crash, run):
        return "the skipped steps wrote nothing to the files that it reads"
    return None


def _is_short_of_items(crash: Crash) -> bool:
    return crash.type in ("KeyError", "ZeroDivisionError") or bool(_TOO_FEW.search(crash.message))


def _lacks_files(crash: Crash, run: Run) -> bool:
    """Whether it may want more checkpoints or lines of a log. A pattern with no match is wrong."""
    if not (_is_short_of_items(crash) and run.written) or run.all(EmptyGlob):
        return False
    return bool(dataflow.used_at(crash.frames) & dataflow.derived_from(_READS, crash.frames))


def is_cut_evaluation(run: Run) -> bool:
    cut = (event for event in run.all(StreamEnded) if event.is_cut)
    return any(event.is_evaluation for event in (*run.all(Skipped), *cut))


def may_need_epochs(run: Run) -> bool:
    """Whether the run passed over epochs or saves, which one more run could afford to visit."""
    loops = run.last(Loops)
    outer = {loop.start for loop in loops.places if loop.is_outer} if loops else set()
    is_file = run.crash and (_missing_file(run.crash, run, []) or _lacks_files(run.crash, run))
    return bool(is_file) or any(skip.loop in outer for skip in run.all(Skipped))


def is_after_empty_loop(resumed: Run, first: Run) -> bool:
    """Whether a run that resumed at the very end crashed on what its loop would have set."""
    loops, crash = first.last(Loops), resumed.crash
    if resumed.steps or not (crash and loops):
        return False
    return any(
        frame.file == loop.start.file and frame.line > loop.end_line
        for frame in crash.frames
        for loop in loops.places
        if frame.function == loop.start.function
    )


def _is_about_amounts(crash: Crash) -> bool:
    if any(part in frame.file for frame in crash.frames for part in _COMPUTING):
        return False
    if crash.type == "KeyError":
        return bool(_NUMBERED_KEY.search(crash.message))
    is_size = re.search(r"size|shape|length|empty|element|range", crash.message)
    return crash.type in _ABOUT_AMOUNTS and (crash.type != "RuntimeError" or bool(is_size))


def _missing_file(crash: Crash, run: Run, tests: list[MetricTest]) -> str | None:
    if not re.search(r"No such file|not exist|not found|an't find|Repo id must", crash.message):
        return None
    words = (
        [crash.filename] if crash.filename else re.findall(r"[\w./=-]*\d[\w./=-]*", crash.message)
    )
    if run.options.skipping == "all":
        written = {_without_numbers(part) for path in run.written for part in path.split("/")}
        for word in words:
            if any(re.search(r"\d", p) and _without_numbers(p) in written for p in word.split("/")):
                folder = os.path.dirname(os.path.abspath(word))
                if any(path.startswith(folder.rstrip("0123456789")) for path in run.written):
                    return f"a skipped step would have written {shown_path(word)}"
    for test in (test for test in tests if not test.was_true):
        if guards_a_save(test) or (not dataflow.branch_at(test.at) and "best" in crash.message):
            return _never_true(test)
    return None


def guards_a_save(test: MetricTest) -> bool:
    calls = (
        node for node in dataflow.walk(dataflow.branch_at(test.at)) if isinstance(node, ast.Call)
    )
    return any(_SAVES.search(dataflow.name_of(call.func)) for call in calls)


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+(\.\d+)?", "0", name)


def _unmet_metric(crash: Crash, tests: list[MetricTest]) -> str | None:
    frame = next((frame for frame in reversed(crash.frames) if frame.is_users), None)
    if frame is None:
        return None
    is_unset = crash.type in ("NameError", "UnboundLocalError") or "NoneType" in crash.message
    needed = {crash.name} if crash.type == "NameError" else dataflow.used_at(crash.frames)
    for test in tests:
        branch = dataflow.branch_at(test.at)
        if is_unset and not test.was_true and needed & dataflow.assigned_in(branch):
            return _never_true(test)
        # A gate on quality, as in `assert accuracy > 0.9`.
        is_gate = test.at.line == frame.line and crash.type == "AssertionError"
        is_gate |= any(isinstance(n, ast.Raise) and n.lineno == frame.line for n in branch)
        is_gate |= crash.type == "SystemExit" and any(n.lineno == frame.line for n in branch)
        is_gate |= not test.was_true and dataflow.is_in_else_of_loop(frame, test.at)
        if is_gate and test.at.file == frame.file:
            return f"a few steps do not train as far as the test at {place(test.at)} expects"
    return None


def _never_true(test: MetricTest) -> str:
    return f"a few steps never made the test at {place(test.at)} true"
