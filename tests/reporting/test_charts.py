import json
import math
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.monitoring import Clock, train
from support.reports import sample_report, saved
from trainworthy import Monitor
from trainworthy.cli.main import main
from trainworthy.reporting.chart_text import history_lines
from trainworthy.reporting.run_history import read_history
from trainworthy.reporting.text import plain

pytestmark = pytest.mark.filterwarnings("ignore:trainworthy")


@pytest.fixture
def show(capsys):
    def run(*options, exit_code=0):
        capsys.readouterr()
        assert main(["show", "run", *options]) == exit_code
        printed = capsys.readouterr()
        return printed.out + printed.err

    return run


@pytest.fixture
def unfinished():
    clock = Clock()
    monitor = Monitor(log_dir="run", log_every=1, clock=clock, reporters=[])
    for step in range(1, 101):
        train(monitor, clock, 1, loss=9 if step == 51 else 1 + 1 / step, tokens=500)
    monitor.validation(loss=1.5)
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 101, "lo')


def write_records(records, name="metrics.jsonl"):
    Path("run").mkdir(exist_ok=True)
    Path("run", name).write_text("".join(json.dumps(record) + "\n" for record in records))


def test_text_charts_mark_the_alert_where_the_curve_peaks(unfinished, show):
    text = show()
    assert text.isascii()
    assert all(
        words in text for words in ("up to step 100", "tokens/s", "memory", "A  The loss spiked")
    )
    top = next(line for line in text.splitlines() if "|" in line and "*" in line)
    axis = next(line for line in text.splitlines() if "+--" in line)
    assert top.index("*") == axis.index("A")


@pytest.mark.parametrize("width", [40, 80, 200])
def test_a_terminals_charts_are_braille_and_fit(unfinished, width):
    lines = map(plain, history_lines(read_history(Path("run"), str), width, has_unicode=True))
    plot = [line for line in lines if "│" in line]
    assert re.search("[\u2801-\u28ff]", plot[-1] + plot[1])
    assert max(map(len, plot)) <= width


def test_the_page_has_its_charts_inline_and_loads_nothing(unfinished, show):
    saved(sample_report(), "run/report.json")
    page = show("--format", "html")
    charts = list(map(ElementTree.fromstring, re.findall("<svg.*?</svg>", page, re.DOTALL)))
    points = [point.split(",") for point in charts[0].find("polyline").get("points").split()]
    peak_x, _ = min(points, key=lambda point: float(point[1]))
    assert (len(charts), len(points)) == (3, 100)
    assert charts[0].find("path[@class='alert']").get("d").startswith(f"M{peak_x} ")
    assert ("tw-finding tw-fail" in page, "READY" in page) == (True, False)
    assert not re.search("<script|<link|src=|href=", page)


@pytest.mark.parametrize("form", ["terminal", "markdown", "html"])
def test_an_alerts_text_stays_text(show, form):
    write_records([{"step": 1, "loss": 1}])
    write_records([{"step": 1, "summary": "<b>\x1b[2J hf_" + "a" * 30}], "alerts.jsonl")
    text = show("--format", form)
    assert not re.search("\x1b|hf_a" + ("|<b>" if form == "html" else ""), text)


def test_ticks_are_round_and_a_spike_between_logs_is_drawn():
    records = [{"step": 1, "loss": 4.3}, {"step": 710, "loss": 1.3, "loss_max": 5.6}]
    write_records([*records, {"step": 1420, "loss": None, "memory_active_bytes": 311 * 2**20}])
    write_records([{"step": 643, "kind": "spike"}], "alerts.jsonl")
    history = read_history(Path("run"), str)
    loss, memory = history.charts
    assert loss.curves[0].points == [(1, 4.3), (643, 5.6), (710, 1.3)]
    assert (loss.caption, list(history.ticks(most=4))) == ("last: train NaN", [500, 1000])
    assert [label for _, label in loss.ticks()] == ["1", "2", "3", "4", "5", "6"]
    assert [label for _, label in memory.ticks()][::4] == ["0 B", "400 MiB"]


def test_a_long_run_keeps_its_spike_and_a_resume_replaces_its_steps():
    steps = [*range(1, 30_001), *range(20_001, 25_001)]
    write_records({"step": n, "loss": 7 if n in (777, 29_999) else 1} for n in steps)
    history = read_history(Path("run"), str)
    points = history.charts[0].curves[0].points
    assert ([step for step, loss in points if loss == 7], history.last_step) == ([777], 25_000)
    assert len(points) <= 4000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_released_file_is_drawn_with_its_nan(show, encoding):
    sample = (Path(__file__).parents[1] / "samples/metrics.jsonl").read_text()
    Path("run").mkdir()
    Path("run/metrics.jsonl").write_text(sample, encoding=encoding, newline="\r\n")
    assert "NaN or missing from step 6" in show()


def test_a_record_that_a_comma_follows_is_kept():
    Path("run").mkdir()
    Path("run/metrics.jsonl").write_text('{"step": 1, "loss": 2},\n{"step": 2, "loss": 1},\n')
    assert read_history(Path("run"), str).charts[0].curves[0].points == [(1, 2), (2, 1)]


@pytest.mark.parametrize("losses", [[0], [-1e299, 1e299], [1e-300, 1e299], [math.inf, "a", None]])
def test_any_values_are_drawn(show, losses):
    write_records({"step": step, "loss": loss} for step, loss in enumerate(losses))
    assert "nan" not in show() + show("--format", "html")


def test_a_folder_without_a_run(show):
    Path("run").mkdir()
    assert "no metrics.jsonl" in show(exit_code=2)
    shutil.copy(saved(sample_report()), "run")
    assert "READY" in show()
