"""Running the real command, and reading its report."""

import json
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

COMMAND = [sys.executable, "-m", "trainworthy"]


def environment(changes=None):
    """This process's variables with some changed; None removes one."""
    # Without the first two, the job's interpreter is the one that runs the tests.
    merged = {**os.environ, "VIRTUAL_ENV": None, "CONDA_PREFIX": None, **(changes or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run_cli(*arguments, env=None, prefix=(), timeout=300, **more):
    """`prefix` is a command to run it under, such as `taskset -c 0`."""
    return subprocess.run(
        [*map(str, prefix), *COMMAND, *map(str, arguments)],
        env=environment(env),
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
        **more,
    )


@dataclass
class Run:
    exit_code: int
    report: dict
    text: str  # what a person would have read

    def results(self, name):
        """The results of one id or group."""
        return [r for r in self.report["results"] if name in (r["id"], r["id"].split(".")[0])]

    def result(self, check_id, subject=None):
        found = [r for r in self.results(check_id) if subject in (None, r["subject"])]
        assert len(found) == 1, f"{len(found)} results for {check_id}:\n{self.text}"
        return found[0]

    def ids(self, *statuses):
        return [r["id"] for r in self.report["results"] if r["status"] in statuses]


def run_check(*arguments, **more):
    """Run a preflight in a process of its own; takes the keywords of `run_cli`."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    done = run_cli(*arguments[:end], "--json", "-", *arguments[end:], **more)
    assert done.stdout.startswith("{"), f"exit {done.returncode}, no report:\n{done.stderr}"
    return Run(done.returncode, json.loads(done.stdout), done.stderr)


def write_plugin(source, path="plugin.py"):
    """A plugin file that has the usual imports already."""
    header = "import ctypes, os, signal, subprocess, sys, time\nfrom trainworthy import *\n"
    Path(path).write_text(header + textwrap.dedent(source), encoding="utf-8")
    return path


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
