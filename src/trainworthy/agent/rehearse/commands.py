"""`os.system(f"cp {last} {best}")`, where a path is wrong and the job never hears of it.

Only a missing path is reported, since the sandbox may be why a command fails in any other way.
"""

from __future__ import annotations

import os
import posix
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from types import ModuleType
from typing import Any

from .. import channel, crashes, hooks
from ..events import Crash, Frame
from ..frames import is_user_file, user_line
from ..progress import progress

_COPIERS = ("cp", "mv", "rsync")
_NOT_IN_A_PLAIN_PATH = set("*?[{~$`:;&|<>")

# None once the line has worked: `mv last.pt previous.pt` is meant to fail the first time.
_failures: dict[Frame, Crash | None] = {}


def install() -> None:
    hooks.wrap(posix, "system", _run)
    os.system = posix.system  # pickle looks it up there, as for `pool.map(os.system, ...)`
    hooks.when_imported("subprocess", _patch)
    crashes.exiting.connect(_report)


def _patch(subprocess: ModuleType) -> None:
    for name in ("call", "run"):
        hooks.wrap(subprocess, name, _run)


def _run(run: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    result = run(*arguments, **keywords)
    if progress.steps and arguments and is_user_file(sys._getframe(2).f_code.co_filename):
        with hooks.reporting_faults("rehearse.commands"):
            has_failed = bool(getattr(result, "returncode", result))
            _note(_words(arguments[0]), has_failed, os.fsdecode(keywords.get("cwd") or ""))
    return result


def _words(command: Any) -> list[str]:
    if not isinstance(command, str | bytes | os.PathLike):
        return [os.fsdecode(word) for word in command]
    with suppress(ValueError):
        return shlex.split(os.fsdecode(command))
    return []


def _note(words: list[str], has_failed: bool, folder: str) -> None:
    line = user_line()
    if not (line and words and os.path.basename(words[0]) in _COPIERS):
        return
    if not has_failed:
        _failures[line] = None
    elif line not in _failures and (missing := _missing_path(words[1:], folder)):
        error = ChildProcessError(f"`{shlex.join(words)}` fails, since {missing} does not exist")
        crash = crashes.describe(error)
        _failures[line] = replace(crash, filename=missing, handler=line, ended_in="command")


def _missing_path(arguments: list[str], folder: str) -> str | None:
    """A source that is not there, or else the folder of the target."""
    paths = [word for word in arguments if not word.startswith("-")]
    has_long_option = any(word.startswith("--") for word in arguments)  # which may take a value
    if not paths or has_long_option or _NOT_IN_A_PLAIN_PATH & set("".join(paths)):
        return None
    needed = [*paths[:-1], os.path.dirname(paths[-1]) or "."]
    return next((path for path in needed if not os.path.exists(os.path.join(folder, path))), None)


def _report() -> None:
    for crash in filter(None, _failures.values()):
        channel.emit(crash)
