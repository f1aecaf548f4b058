import json
import os
import zipfile
from pathlib import Path

import pytest

from trainworthy.checks.checkpoint.resume import judge_resume, resume
from trainworthy.context import Context
from trainworthy.job import Job, Launch

TRAINER = (
    "model.safetensors",
    "trainer_state.json",
    "optimizer.pt",
    "scheduler.pt",
    "rng_state.pth",
)
DEEPSPEED = ("trainer_state.json", "latest", "global_step5/rank_0_optim_states.pt")
FSDP = (
    "trainer_state.json",
    "scheduler.pt",
    "pytorch_model_fsdp_0/.metadata",
    "optimizer_0/.metadata",
)
ACCELERATE = ("model.safetensors", "optimizer.bin", "random_states_0.pkl")


def save(names, folder="out/checkpoint-5"):
    for path in (Path(folder, name) for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":
            header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}})
            path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(4))
        elif path.suffix == ".json":
            path.write_text('{"global_step": 5}')
        else:
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("data.pkl", "not a pickle, and never taken for one")
    return Path(folder)


@pytest.mark.parametrize("names", [TRAINER, DEEPSPEED, FSDP, ACCELERATE])
def test_whole_checkpoints_pass(names):
    assert judge_resume(save(names), is_trainer=names is not ACCELERATE).status == "pass"


@pytest.mark.parametrize(
    ("names", "name"), [*((TRAINER, name) for name in TRAINER), (DEEPSPEED, DEEPSPEED[-1])]
)
def test_any_file_that_is_cut_short_fails(names, name):
    folder = save(names)
    os.truncate(folder / name, (folder / name).stat().st_size - 3)
    outcome = judge_resume(folder, is_trainer=False)
    assert (outcome.status, name in outcome.summary) == ("fail", True)


@pytest.mark.parametrize(
    ("names", "name"),
    [*((TRAINER, name) for name in TRAINER[:-1]), (DEEPSPEED, "latest"), (FSDP, FSDP[-1])],
)
def test_a_file_that_was_never_written_fails(names, name):
    folder = save(names)
    (folder / name).unlink()
    outcome = judge_resume(folder, is_trainer=False)
    assert (outcome.status, name in outcome.summary) == ("fail", True)


def test_weights_alone_warn_and_a_format_of_ones_own_is_skipped():
    assert judge_resume(save(TRAINER[:2]), is_trainer=True).status == "warn"
    assert judge_resume(save(["state.npz"], "own"), is_trainer=False).status == "skip"
    assert judge_resume(Path("gone"), is_trainer=False).status == "fail"


def test_the_newest_is_chosen_by_its_number():
    def outcome(newest):
        return resume(Job(output_dir=Path("out"), launch=Launch(resumes_newest=newest)), Context())

    assert (outcome("always").status, outcome("if any").status) == ("fail", "skip")
    save(TRAINER, "out/checkpoint-900")
    save(TRAINER[:1], "out/checkpoint-1000")
    found = outcome("always")
    assert (found.status, found.subject) == ("fail", "out/checkpoint-1000")
    assert found.fix.endswith("out/checkpoint-900")


def test_the_trainer_state_must_be_plain_utf8_but_may_be_long():
    state = save(TRAINER) / "trainer_state.json"
    state.write_text("{}", encoding="utf-8-sig")
    assert judge_resume(state.parent, True).fix == f"save {state} as UTF-8 without a BOM"
    os.truncate(state, 2**27)
    assert judge_resume(state.parent, True).status == "pass"
