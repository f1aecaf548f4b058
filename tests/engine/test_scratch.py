"""Workers leave no temporary file or compile cache behind, and do not trip over the job's."""

import os
import signal
import subprocess
from functools import partial
from pathlib import Path

import pytest

from support.running import COMMAND, environment, run_check, wait_until, write_plugin

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
COMPILING = f"""
@check("t.compiles", needs="torch")
def compiles(job):
    folder = os.environ["{VARIABLE}"]
    os.makedirs(os.path.join(folder, "kernels"))
    return passed(folder=folder)

@check("t.crashes", needs="torch")
def crashes(job):
    os.abort()
"""


@pytest.mark.parametrize("named", [None, "not-yet", "file/impossible", "kept"])
def test_only_a_cache_that_is_there_already_is_written(bare, named):
    bare.write("torch/__init__.py")
    for folder in ("temp", "kept"):
        Path(folder).mkdir()
    Path("file").touch()
    flags = ["--python", bare.python, "--plugin", write_plugin(COMPILING)]
    flags += ["--select", "t,machine.compile-cache", "--ignore", "torch"]
    before = set(os.listdir())
    run = run_check(*flags, env={"TMPDIR": Path("temp").absolute(), VARIABLE: named})
    assert run.result("t.compiles")["status"] == "pass"
    assert ("machine.compile-cache" in run.ids("fail")) == (named == "file/impossible")
    assert (set(os.listdir()), os.listdir("temp")) == (before, [])
    assert os.listdir("kept") == ["kernels"] * (named == "kept")


def test_ctrl_c_in_the_middle_of_a_save_leaves_no_copy():
    plugin = write_plugin("""
        @check("t.saves")
        def saves(job):
            import tempfile
            with tempfile.TemporaryDirectory() as folder, open(f"{folder}/weights", "w"):
                time.sleep(60)
    """)
    Path("temp").mkdir()
    variables = environment({"TMPDIR": Path("temp").absolute()})
    command = [*COMMAND, "--plugin", plugin, "--select", "t"]
    heeds_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # `pytest &` ignores it
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.DEVNULL, preexec_fn=heeds_ctrl_c
    ) as run:
        wait_until(lambda: any("weights" in files for _, _, files in os.walk("temp")))
        run.send_signal(signal.SIGINT)
        assert run.wait() == 130
    assert os.listdir("temp") == []
