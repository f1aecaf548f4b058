import json
import os
import subprocess
from pathlib import Path

import pexpect
import pytest

from support.running import COMMAND, environment, run_check, run_cli, write_plugin
from trainworthy.cli.main import main

CPU = ("--select", "machine.cpu")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--min-rm 1g", "did you mean --min-ram?"),
        ("--min-r 1g", "unknown flag --min-r"),
        ("--min-ram lots", "--min-ram: 'lots' is not a size"),
        ("--min-ram", "expected one argument"),
        ("--dtype bf17", "did you mean bf16?"),
        ("--device gpu", "cuda:N"),
        ("--timeout 0", "above 0"),
        ("--timeout nan", "above 0"),
        ("--select machine.dsk", "did you mean machine.disk?"),
        ("--require nothing_like_it", "trainworthy list"),
        ("--python /no/python", "/no/python"),
        ("--requirements gone.txt", "gone.txt"),
        ("--plugin gone.py", "gone.py"),
        ("--plugin gone_module", "gone_module"),
        ("--config gone.toml", "gone.toml"),
        ("--quick --full", "exclude"),
        ("--json .", "folder"),
        ("chek", "did you mean check?"),
        ("explain machine.dsk", "did you mean machine.disk?"),
    ],
)
def test_a_wrong_call_exits_2_with_one_line(arguments, words, capsys):
    assert main(arguments.split()) == 2
    out, error = capsys.readouterr()
    assert (out, len(error.splitlines())) == ("", 1)
    assert words in error


def test_json_goes_to_a_new_folder_and_nothing_else_is_left():
    done = run_cli(*CPU, "--json", "a/b/report.json")
    assert json.loads(Path("a/b/report.json").read_text())["verdict"] == "ready"
    assert os.listdir("a/b") == ["report.json"]
    assert "READY" in done.stdout


def test_an_unwritable_report_is_an_error_after_the_verdict_is_shown():
    Path("file").touch()
    done = run_cli(*CPU, "--json", "file/report.json")
    assert (done.returncode, "READY" in done.stdout) == (2, True)
    assert "file/report.json" in done.stderr


def test_users_text_stays_text_in_an_ascii_pipe():
    plugin = write_plugin(r"check('t.x')(lambda job: failed('\x1b[2J[red]é', fix='a\nREADY'))")
    done = run_cli("--plugin", plugin, "--select", "t", env={"PYTHONIOENCODING": "ascii"})
    assert r"\x1b[2J[red]\xe9" in done.stdout
    assert "fix: a READY" in done.stdout
    assert done.returncode == 1


def test_a_reader_that_leaves_early_changes_nothing():
    reader, writer = os.pipe()
    os.close(reader)
    flags = ["--select", "machine.ram", "--min-ram", "900TB"]
    done = subprocess.run(
        [*COMMAND, *flags], stdout=writer, stderr=subprocess.PIPE, env=environment()
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.parametrize("no_color", [None, "1"])
def test_a_terminal_gets_colour_and_lines_as_checks_finish(no_color):
    plugin = write_plugin("""
        check("first.x")(lambda job: warned("[bold]word " * 20, fix="mend it"))

        @check("second.x")
        def waits_for_the_reader(job):
            while not os.path.exists("seen"):
                time.sleep(0.02)
            return passed("done")
    """)
    variables = {"NO_COLOR": no_color, "CI": None, "TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    flags = ["--plugin", plugin, "--select", "first,second"]
    terminal = pexpect.spawn(
        COMMAND[0], [*COMMAND[1:], *flags], env=environment(variables), dimensions=(24, 80)
    )
    terminal.expect("mend it")
    shown = terminal.before.decode()
    Path("seen").touch()
    terminal.expect("READY")
    terminal.expect(pexpect.EOF)
    assert shown.count("[bold]word") == 20
    assert ("\x1b[" in shown) == (no_color is None)
    if no_color:
        assert max(map(len, shown.splitlines())) <= 80


@pytest.mark.parametrize(
    ("content", "status", "commit"),
    [
        ('{"built_from_commit": "abc123"}', "pass", "abc123"),
        ('{"built_from_commit": 5}', "warn", None),
        ("{cut", "warn", None),
        (None, "warn", None),
    ],
)
def test_manifest(content, status, commit):
    if content:
        Path("kit.json").write_text(content, encoding="utf-16")
    run = run_check(*CPU, "--manifest", "kit.json")
    assert run.result("packages.manifest")["status"] == status
    assert (run.exit_code, run.report["facts"]["built_from_commit"]) == (0, commit)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(("redirection", "exit_code"), [(">&- <&-", 0), (">/dev/full", 2)])
def test_output_that_is_closed_or_full_gives_no_traceback(redirection, exit_code):
    done = run_cli("--select", "machine.cpu", prefix=["sh", "-c", f'exec "$@" {redirection}', "sh"])
    assert (done.returncode, len(done.stderr.splitlines())) == (exit_code, int(exit_code == 2))
