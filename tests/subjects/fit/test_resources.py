from pathlib import Path

import pytest

from support.inline import run_inline
from trainworthy.subjects.fit.checks.resources import judge_disk, judge_ram
from trainworthy.subjects.fit.plan import Footprint
from trainworthy.util.units import GIB, TIB

FOOTPRINT = Footprint(15 * GIB, 15 * GIB, 45 * GIB)


@pytest.mark.parametrize(
    ("changes", "ranks", "gib", "status"),
    [
        pytest.param({}, 1, 64, "pass", id="one-copy"),
        pytest.param({}, 8, 64, "warn", id="a-copy-in-each-rank"),
        pytest.param({"on_gpu": False}, 1, 8, "skip", id="a-cpu-job-fails-once"),
    ],
)
def test_ram(changes, ranks, gib, status):
    assert judge_ram(FOOTPRINT._replace(**changes), ranks, gib * GIB).status == status


@pytest.mark.parametrize(
    ("changes", "gib", "status"),
    [
        pytest.param({}, 45, "pass", id="room"),
        pytest.param({}, 20, "warn", id="no-room-for-the-state"),
        pytest.param({}, 10, "fail", id="no-room-for-the-weights"),
        pytest.param({"is_dtype_assumed": True}, 10, "warn", id="they-may-be-narrower"),
    ],
)
def test_disk(changes, gib, status):
    assert judge_disk(FOOTPRINT._replace(**changes), Path("out"), gib * GIB).status == status


def test_each_model_is_held_to_the_real_output_folder():
    sizes = {"small": Footprint(1, 1, 3), "vast": Footprint(1, 10**6 * TIB, 3 * 10**6 * TIB)}
    job = {"model": list(sizes), "batch_size": 1, "output_dir": "not/made/yet"}
    results = run_inline("fit.disk", {Footprint: sizes}, **job).results["fit.disk"]
    assert [(result.subject, result.status) for result in results] == [
        ("small", "pass"),
        ("vast", "fail"),
    ]
