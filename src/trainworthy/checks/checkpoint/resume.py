"""The checkpoint that a job goes on from."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trainworthy.checks.checkpoint.folder import judge_folder
from trainworthy.context import Context, Progress, no_progress
from trainworthy.facts import checkpoints
from trainworthy.facts.weight_files import DamagedFileError, LocalFiles, check_pickle, read_header
from trainworthy.fixes import command
from trainworthy.job import Job
from trainworthy.outcome import Outcome, failed, passed, skipped, warned
from trainworthy.registry import check
from trainworthy.units import listing

STATE = "trainer_state.json"
_PICKLE = (
    r"(optimizer|scheduler|scaler|rng_state|random_states|pytorch_model_fsdp).*\.(pt|pth|bin|pkl)"
)
_OF_A_TRAINER = r"optimizer\.pt|scheduler\.pt|rng_state.*\.pth|trainer_state\.json"
_SHARDED = r"global_step\d+|(pytorch_model_fsdp|optimizer)_\d+"  # DeepSpeed's and FSDP's folders


def _starts_afresh(job: Job) -> str | None:
    return None if job.launch.resume or job.launch.resumes_newest else "the job does not resume"


@check("checkpoint.resume", where="tool", skip_if=_starts_afresh)
def resume(job: Job, context: Context) -> Outcome:
    """The checkpoint that the job resumes from is whole.

    The newest checkpoint is the one that a killed job was writing. Its weights, optimizer,
    schedule and trainer state must all be there and end where they say: the Trainer crashes on a
    cut-off file, and silently restarts an optimizer that is absent. Nothing is unpickled, so wrong
    values are not seen, nor is a cut in one of FSDP's `.distcp` shards.
    """
    saved = _saved_in(job.output_dir)
    if job.launch.resume is None and not saved:
        found = f"{job.output_dir} holds no checkpoint-N folder"
        if job.launch.resumes_newest == "if any":
            return skipped(f"{found}, so the job starts afresh", applies=False)
        summary = f"{found} to resume from, so the job will stop at its start."
        return failed(summary, fix="leave out resume_from_checkpoint", subject=job.output_dir)
    path = Path(job.launch.resume or saved[-1])
    is_trainer = job.launch.is_trainer or job.launch.resumes_newest == "always"
    outcome = judge_resume(path, is_trainer, context.progress)
    if outcome.status == "fail":
        others = [each for each in _saved_in(path.parent) or saved if each.name != path.name]
        whole = (each for each in reversed(others) if judge_resume(each, True).status == "pass")
        if other := next(whole, None):
            fix = f"resume from a whole one: {command('--resume_from_checkpoint', other)}"
            outcome = replace(outcome, fix=fix)
    return replace(outcome, subject=str(path))


def judge_resume(path: Path, is_trainer: bool, progress: Progress = no_progress) -> Outcome:
    try:
        if os.path.isfile(path) and not is_trainer:
            return _judge_file(path)
        if not os.path.isdir(path):
            summary = (
                f"there is no folder {path} to resume from, so the job will stop at its start."
            )
            return failed(summary, fix="correct the path, or mount its disk")
        return _judge_state(path, is_trainer, progress)
    except DamagedFileError as error:
        summary = f"{error}, so the job will crash as it resumes."
        fix = f"copy {error.name} again, or resume from an earlier checkpoint"
        return failed(summary, fix=error.repair(path / error.name) or fix, damaged=[error.name])
    except OSError as error:
        summary = f"cannot read {error.filename or path}: {error.strerror}. Nor can the job."
        return failed(summary, fix=command("chmod", "-R", "u+rX", path) + ", as its owner")


def _saved_in(folder: Path) -> list[Path]:
    """The oldest first."""
    try:
        names = [name for name in os.listdir(folder) if re.fullmatch(r"checkpoint-\d+", name)]
    except OSError:
        return []
    paths = (folder / name for name in sorted(names, key=lambda name: (len(name), name)))
    return list(filter(os.path.isdir, paths))


def _judge_file(path: Path) -> Outcome:
    files = LocalFiles(path.parent)
    if path.suffix == ".safetensors":
        read_header(files, path.name)
    elif path.suffix in (".pt", ".pth", ".ckpt"):
        check_pickle(files, path.name)
    else:
        return skipped("only the files of torch and safetensors are read")
    return passed(f"{path.name} is whole", headline=f"resumes from {path.name}")


def _judge_state(folder: Path, is_trainer: bool, progress: Progress) -> Outcome:
    files = LocalFiles(folder)
    names = files.names()

    def has(pattern: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in names)

    is_trainer |= has(_OF_A_TRAINER)
    if names and not is_trainer and not has(rf".*\.(safetensors|bin)|.*config\.json|{_SHARDED}"):
        return skipped(f"{folder} is not a checkpoint of the Trainer or accelerate")
    weights = passed()
    if not has(rf"{_SHARDED}|pytorch_model_fsdp\.bin") or has(r".*\.safetensors(\.index\.json)?"):
        weights = judge_folder(folder, needs_config=False)
        if weights.status == "fail":
            return weights
    for name in _pickles(folder, names):
        progress(f"reading the end of {name}")
        check_pickle(files, name)
    is_long = (files.size(STATE) or 0) > checkpoints.MOST_JSON_BYTES  # it holds the whole log
    state = {} if is_long else checkpoints.read_json_strictly(files, STATE)
    has_optimizer = has(r"optimizer.*|global_step\d+")
    lacks = [STATE] * (state is None and is_trainer) + list(_absent_shards(folder, names))
    if has(r"optimizer\.pt|scheduler\.pt|rng_state.*") and not has(r"global_step\d+"):
        lacks += ["optimizer.pt"] * (not has_optimizer) + ["scheduler.pt"] * (not has("sched.*"))
    if lacks:
        effect = "will stop at its start"
        if set(lacks) <= {"optimizer.pt", "scheduler.pt"}:
            effect = "would silently restart its optimizer and its schedule"
        summary = f"{folder} lacks {listing(lacks)}, so the job {effect}."
        return failed(summary, fix="copy it again, or resume from an earlier one", absent=lacks)
    if not has_optimizer:
        return warned(
            f"{folder} holds weights and no optimizer state, as with save_only_model, so the"
            " optimizer and the schedule will start again.",
            fix="resume from a checkpoint saved without save_only_model",
        )
    if weights.status == "warn":
        return weights
    step = (state or {}).get("global_step")
    headline = f"resumes at step {step:,}" if type(step) is int else f"resumes from {folder.name}"
    return passed(f"weights and optimizer are whole; it {headline}", headline=headline, step=step)


def _pickles(folder: Path, names: list[str]) -> Iterator[str]:
    for name in names:
        if re.fullmatch(_PICKLE, name):
            yield name
        elif re.fullmatch(_SHARDED, name) and os.path.isdir(folder / name):
            inner = sorted(os.listdir(folder / name))
            yield from (f"{name}/{each}" for each in inner if each.endswith(".pt"))


def _absent_shards(folder: Path, names: list[str]) -> Iterator[str]:
    """Each of the two sharded layouts writes one small file last."""
    for name in names:
        if re.fullmatch(_SHARDED, name) and os.path.isdir(folder / name):
            inner = os.listdir(folder / name)
            if not name.startswith("global_step"):
                yield from [f"{name}/.metadata"] * (".metadata" not in inner)
            elif not any(each.endswith("optim_states.pt") for each in inner):
                yield f"{name}/*optim_states.pt"
            elif "latest" not in names:
                yield "latest"
