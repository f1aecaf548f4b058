"""Trainers of which only the loops need naming, since a first run would not find them."""

from __future__ import annotations

from ..skip import loading

_FUNCTIONS = {
    # Its loops are generators, and those are otherwise left to their consumers.
    "ignite/engine/engine.py": ("_internal_run_as_gen", "_run_once_on_dataset_as_gen", "_is_done"),
    "ignite/engine/events.py": ("every_event_filter", "once_event_filter"),
    # A step of JAX's is seen only in a loop that has been rewritten.
    "keras/src/backend/jax/trainer.py": ("fit",),
}


def install() -> None:
    loading.library_files.update(_FUNCTIONS)
