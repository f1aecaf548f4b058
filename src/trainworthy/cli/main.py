"""Choosing the command, and turning a wrong call into one line."""

from __future__ import annotations

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module

import trainworthy
from trainworthy.cli.parser import Parser, described
from trainworthy.core.errors import UsageError, did_you_mean
from trainworthy.util.interpreter import collect_garbage_rarely

EXIT_USAGE, EXIT_INTERRUPTED = 2, 130

# Each is a module here with `add_arguments(parser)` and `run(arguments) -> exit code`.
COMMANDS = {
    "check": "prove that a job will run here, be right and fit",
    "run": "check the job of a launch command, then start it if it is ready",
    "rehearse": "check a job, then run its command in a sandbox, skipping ahead to its end",
    "watch": "run a command with its loss, speed and memory logged, and say what goes wrong",
    "diagnose": "say why a job died, from its log",
    "fit": "predict a job's peak memory, before any weight is loaded",
    "trial": "take a few real training steps: speed, memory, time to finish",
    "show": "show a saved report, one inside a log, or a run's charts",
    "diff": "say what differs between two reports",
    "list": "list every check",
    "explain": "say what a check does, and why",
}
_DEFAULT = "The default is `check`, whose options follow. Each command has its own --help."


def main(argv: Sequence[str] | None = None) -> int:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed, as some daemons and schedulers leave them
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    collect_garbage_rarely()
    atexit.register(gc.freeze)  # which spares the search for it at exit
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except UsageError as error:
        complain(str(error))
        return EXIT_USAGE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED


def complain(words: str) -> None:
    from trainworthy.core.redact import Redactor
    from trainworthy.reporting.text import printable

    print(f"trainworthy: {printable(Redactor(os.environ).text(words))}", file=sys.stderr)


def _run(words: list[str]) -> int:
    if words and not words[0].startswith("-"):
        name = words.pop(0)
        if name not in COMMANDS:
            if hint := did_you_mean(name, COMMANDS):
                raise UsageError(f"unknown command {name!r}{hint}")
            known = ", ".join(COMMANDS)
            raise UsageError(f"unknown command {described(name)}; the commands are {known}")
        parser = Parser(f"trainworthy {name}", COMMANDS[name].capitalize() + ".")
    else:
        name = "check"
        commands = "".join(f"\n  {command:<10}{about}" for command, about in COMMANDS.items())
        about = (trainworthy.__doc__ or "").partition("\n")[0]
        parser = Parser("trainworthy [COMMAND]", f"{about}\n\ncommands:{commands}\n\n{_DEFAULT}")
        version = f"trainworthy {trainworthy.__version__}"
        parser.add_argument("--version", action="version", version=version)
    command = import_module(f"trainworthy.cli.{name}")
    command.add_arguments(parser)
    exit_code: int = command.run(parser.parse(words))
    return exit_code
