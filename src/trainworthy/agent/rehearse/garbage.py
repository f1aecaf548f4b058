"""Sparing a rehearsal the garbage collector's passes over torch, as it starts and as it ends."""

from __future__ import annotations

import atexit
import gc
import io
from contextlib import suppress

from .. import torch_hooks
from ..progress import step_ended

_START_THRESHOLD = 50_000  # new objects; imports make many, and no garbage
_WRITERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_usual_threshold = gc.get_threshold()[0]


def install() -> None:
    """Call it first, so that its exit handler runs last."""
    gc.set_threshold(_START_THRESHOLD)
    torch_hooks.forward_started.connect(_collect_as_usual)
    step_ended.connect(_collect_as_usual)
    atexit.register(_freeze)


def _collect_as_usual(*_: object) -> None:
    """From here on garbage may hold tensors, and the peak must be the real run's."""
    torch_hooks.forward_started.disconnect(_collect_as_usual)
    step_ended.disconnect(_collect_as_usual)
    if gc.get_threshold()[0] == _START_THRESHOLD:  # or the job has set its own
        gc.set_threshold(_usual_threshold)


def _freeze() -> None:
    # The last collection would have flushed a file that was left open inside a cycle.
    for file in [found for found in gc.get_objects() if type(found) in _WRITERS]:
        with suppress(Exception):
            file.flush()
    gc.freeze()
