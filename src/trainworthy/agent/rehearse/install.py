"""Switching on the parts of the agent that a rehearsal needs."""

from __future__ import annotations

from .. import crashes, heartbeat, hooks, observers, torch_hooks
from ..adapters import flax, hub, jax, lightning, loops_only, trackers, transformers
from ..skip import driver
from . import audit, commands, figures, garbage, optimizers, phases, threads
from .options import Options

HEARTBEAT_SECONDS = 0.25


def install(options: Options) -> None:
    garbage.install()
    torch_hooks.install()
    crashes.install(reports_exits=True)
    threads.install()
    commands.install()
    optimizers.install()
    driver.install(options)
    phases.install(options)
    figures.install()
    for adapter in (transformers, lightning):
        adapter.install(options)
    loops_only.install()
    jax.install()
    flax.install()
    observers.install(options)
    hub.install()
    trackers.install()
    for framework in ("torch", "jax"):
        hooks.when_imported(framework, lambda _: heartbeat.start(HEARTBEAT_SECONDS))
    audit.install(before_script=lambda: heartbeat.start(HEARTBEAT_SECONDS))
