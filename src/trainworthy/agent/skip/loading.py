"""Rewriting the job's code as Python loads it: its script, its modules, and its trainer's loops."""

from __future__ import annotations

import ast
import os
import re
import runpy
import sys
from collections.abc import Callable, Collection
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from .. import hooks
from ..frames import installed_package, is_user_file
from .rewrite import rewrite

# Rewriting costs ten times as much as loading bytecode, so other modules are left alone.
_MAY_MATTER = re.compile(
    rb"backward\(|\.step\(|\.eval\(|inference_mode|[<>].*best|best.*[<>]|\bnext\(|%.*[=!]="
    rb"|^\s*(for|while|if|elif|return)\b.*(step|epoch|iter|batch|loader)|(step|iter|epoch)\w* \+= ",
    re.MULTILINE,
)
_CALLBACKS = re.compile(r"(callback|hook|handler)s?(/[^/]*)?\.py$")
library_files: dict[str, Collection[str]] = {}  # by the end of a path: its functions, or all
rewritten: set[str] = set()
_named_files: set[str] = set()


def install(named_files: Collection[str]) -> None:
    """`named_files` are rewritten wherever they are: an earlier attempt found a loop in them."""
    _named_files.update(named_files)
    hooks.wrap(SourceFileLoader, "get_code", _module_code)
    hooks.wrap(runpy, "_get_code_from_file", _script_code)


def run_script(path: str) -> None:
    """Run the user's script, rewritten, in place of the interpreter. Returns if it is not one."""
    code = _rewritten_code(path, is_script=True) if path.endswith(".py") else None
    if code is not None:
        main = vars(sys.modules["__main__"])
        main.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        exec(code, main)
        raise SystemExit


def _module_code(get_code: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
    is_script = sys.argv[:1] == ["-m"] and not loader.path.endswith("__init__.py")
    return _rewritten_code(loader.path, is_script) or get_code(loader, name)


def _script_code(get_code: Callable[..., Any], *arguments: str) -> Any:
    """For the children that multiprocessing spawns, which run the script again by its path."""
    found = get_code(*arguments)
    code = _rewritten_code(arguments[-1], is_script=True) if arguments[-1].endswith(".py") else None
    if code is None:
        return found
    return (code, *found[1:]) if isinstance(found, tuple) else code  # a pair before Python 3.12


def _is_named(path: str) -> bool:
    """A trainer's callbacks count too: they decide when it saves, and are on no step's stack."""
    if path in _named_files:
        return True
    package = installed_package(path) if _named_files and _CALLBACKS.search(path) else None
    return package is not None and package in map(installed_package, _named_files)


def _rewritten_code(path: str, is_script: bool) -> CodeType | None:
    """None for a file that is left alone. One that does not compile is, so Python says why."""
    full_path = os.path.abspath(path)
    only = next((names for end, names in library_files.items() if path.endswith(end)), None)
    is_users, is_named = only is None and is_user_file(path), _is_named(full_path)
    if only is None and not is_users and not is_named:
        return None
    try:
        with open(path, "rb") as file:
            source = file.read()
        if is_users and not (is_script or is_named or _MAY_MATTER.search(source)):
            return None
        tree = ast.parse(source, path)
        tree = rewrite(tree, full_path, only is None, only or ())
        code = compile(tree, path, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None
    except Exception as error:
        hooks.report_fault("skip.rewrite", error)
        return None
    rewritten.add(full_path)
    return code


hooks.entry_point(run_script)
