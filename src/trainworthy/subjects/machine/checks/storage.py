"""The folders that a job writes to, each tried with a real file."""

import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from trainworthy.core.context import Context
from trainworthy.core.job import Job
from trainworthy.core.outcome import Outcome, failed, passed, skipped, warned
from trainworthy.core.registry import check
from trainworthy.subjects.machine import host, platforms, write_test
from trainworthy.subjects.machine.checks.ulimits import weight_bytes
from trainworthy.subjects.script.frameworks_used import why_unused
from trainworthy.subjects.script.source_search import mentions, unless_loads_datasets
from trainworthy.util import fix_commands
from trainworthy.util.interpreter import has_code
from trainworthy.util.units import format_size, listing, plural

FEW_INODES = 100  # a handful of checkpoints
_NO_RIGHT = (errno.EROFS, errno.EACCES, errno.EPERM)


@check("machine.artifact", uses="machine.disk")
def artifact(job: Job, context: Context) -> Outcome:
    """A file can be written to the output folder, and reads back the same.

    Free space does not show a read-only mount, a quota or a lack of inodes, and a job meets those
    only when it first saves. Random bytes are written, synced, read back and compared by SHA-256.
    With --keep-artifact the file stays, so that its hash can prove that files come back from a
    remote host. A quota with room for this small file and not for a checkpoint is missed.
    """
    folder, shown = job.output_dir, host.shown_folder(job.output_dir)
    context.progress(f"writing a file in {shown}")
    try:
        path, written = _kept_artifact(folder) if job.keep_artifact else _temporary_artifact(folder)
    except OSError as error:
        has_own_cause = error.errno in _NO_RIGHT or write_test.free_inodes(folder) == 0
        summary = f"{shown} is unwritable: {write_test.describe_refusal(error, folder)}"
        outcome = failed(
            f"{summary}, so the job will crash at its first save.",
            fix=_way_to_write(error, folder, context.variables),
            subject=folder,
        )
        return outcome if has_own_cause else outcome.caused_by("machine.disk")
    data: dict[str, Any] = {
        "size_bytes": written.size_bytes,
        "sha256": written.sha256,
        "kept": job.keep_artifact,
    }
    data |= {"subject": folder, "path": str(path) if job.keep_artifact else None}
    if job.keep_artifact:
        data["details"] = [f"{written.sha256}  {path}"]  # as sha256sum prints it
    if not written.is_intact:
        summary = (
            f"A file in {shown} read back with another SHA-256, so checkpoints will be corrupt."
        )
        return failed(summary, fix="write to another disk, and have this one checked", **data)
    if not job.keep_artifact and os.path.lexists(path):
        summary = f"{path} was written but cannot be removed, so old checkpoints will pile up."
        return warned(summary, fix="allow deletion there, or write to another folder", **data)
    inodes = write_test.free_inodes(folder)
    if inodes and inodes < FEW_INODES:
        summary = f"{shown} has only {plural(inodes, 'inode')} left, and each file takes one."
        return warned(summary, fix=_free_inodes(folder), **data)
    size = format_size(written.size_bytes)
    summary = f"{size} written to {shown}, synced and read back"
    return passed(f"{summary}, and kept" if job.keep_artifact else summary, **data)


def _temporary_artifact(folder: Path) -> tuple[Path, write_test.Artifact]:
    with write_test.scratch_file(folder) as path:
        return path, write_test.write_artifact(path)


def _kept_artifact(folder: Path) -> tuple[Path, write_test.Artifact]:
    path = folder.absolute() / f"trainworthy-artifact-{os.urandom(4).hex()}.bin"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return path, write_test.write_artifact(path)
    except OSError:
        with suppress(OSError):
            path.unlink()
        raise


def _way_to_write(error: OSError, folder: Path, variables: Mapping[str, str]) -> str:
    if error.errno == errno.ENOSPC and write_test.free_inodes(folder) == 0:
        return _free_inodes(folder)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "delete files there, or write to another disk"
    hosted = platforms.recognize(variables)
    if hosted and hosted.output_folder and not folder.is_relative_to(hosted.output_folder):
        option = fix_commands.command("--output-dir", hosted.output_folder)
        return f"have the job write to {hosted.name}'s own folder: {option}"
    how = "mount it read-write" if error.errno == errno.EROFS else "get write access to it"
    return f"{how}, or give the job, and --output-dir, another folder"


def _free_inodes(folder: Path) -> str:
    count = fix_commands.command("du", "--inodes", "-xd1", host.nearest_existing(folder))
    return f"delete small files on that disk; this counts them: {count}"


class TempFolder(NamedTuple):
    """The folder that `tempfile` will choose for the job."""

    path: Path


@check("machine.temp", gives=TempFolder)
def temp(job: Job, context: Context) -> Outcome:
    """There is a temporary folder that can be written, and run programs from.

    Python passes over a TMPDIR that it cannot write to, which puts large files somewhere
    unintended. On a noexec mount, what torch.compile, Triton and extensions build there cannot be
    loaded. Both warn; no usable folder at all fails.
    """
    folder, refusals = _temporary_folder(context.variables)
    outcome = _judge_temp(folder, refusals)
    return outcome.giving(TempFolder(folder)) if folder else outcome


def _judge_temp(folder: Path | None, refusals: Mapping[str, str]) -> Outcome:
    fix = 'mkdir -p "$HOME/tmp" && export TMPDIR="$HOME/tmp"'
    refused = listing(f"{path} is unwritable ({why})" for path, why in refusals.items())
    if folder is None:
        summary = f"There is no temporary folder: {refused}; the job will crash when it needs one."
        return failed(summary, fix="export TMPDIR=/a/writable/folder")
    if refusals:
        return warned(
            f"{refused}, so temporary files will go to {folder}.", fix=fix, subject=folder
        )
    if write_test.is_mounted(folder, "NOEXEC"):
        return warned(
            f"{folder} is mounted noexec, so code that torch.compile or Triton builds there will "
            "not load.",
            fix=fix,
            subject=folder,
        )
    return passed("temporary files can be written here", subject=folder)


def _temporary_folder(variables: Mapping[str, str]) -> tuple[Path | None, dict[str, str]]:
    """The one that `tempfile` will take, and why it passes over those that come before."""
    refusals: dict[str, str] = {}
    for candidate in (*host.temporary_candidates(variables), os.curdir):
        folder = Path(candidate).absolute()
        if (error := write_test.write_error(folder)) is None:
            return folder, refusals
        refusals[str(folder)] = write_test.describe_refusal(error, folder)
    return None, refusals


@check("machine.hub-cache")
def hub_cache(job: Job, context: Context) -> Outcome:
    """The Hugging Face cache can take what the job must download.

    An unwritable cache fails a job that names a model, tokenizer or dataset which is not in it, and
    is no fault otherwise. A file system without `flock` warns: older Hub clients and `datasets`
    stop or hang on it. Space for the download is not judged.
    """
    from trainworthy.subjects.network import hub

    variables = context.variables
    folder = hub.cache_folder(variables)
    context.progress(f"writing and locking a file in {folder}")
    if error := write_test.write_error(folder):
        found = (
            f"The Hub cache {folder} is unwritable: {write_test.describe_refusal(error, folder)}"
        )
        if not (missing := _to_download(job, variables)):
            return skipped(f"{found}; the job names nothing to download", applies=False)
        summary = f"{found}. {listing(missing)} must be downloaded to it, so the job will crash."
        fix = _export(_hub_variable(variables), "huggingface", job)
        return failed(summary, fix=fix, subject=folder)
    if error := write_test.lock_error(folder):
        return warned(
            f"The file system of the Hub cache {folder} does not support flock ({error.strerror}), "
            "so downloads and `datasets` may stop or hang at a lock.",
            fix=f"mount it with flock, or move it: export {_hub_variable(variables)}=/tmp/hf",
            subject=folder,
        )
    return passed("the Hub cache is writable, and takes locks", subject=folder)


@check("machine.datasets-cache", skip_if=unless_loads_datasets)
def datasets_cache(job: Job, context: Context) -> Outcome:
    """The cache of `datasets` can be written, if the job calls `load_dataset`.

    It converts even local files into that folder, which is in the home by default. Code that names
    a cache of its own is not judged.
    """
    from trainworthy.subjects.network import hub

    if mentions(job, r"\b(cache_dir|HF_HOME|HF_DATASETS_CACHE|XDG_CACHE_HOME)\b"):
        return skipped("the job's code may choose another cache", applies=False)
    folder = hub.datasets_folder(context.variables)
    context.progress(f"writing a file in {folder}")
    if error := write_test.write_error(folder):
        found = f"The cache {folder} is unwritable: {write_test.describe_refusal(error, folder)}"
        fix = _export("HF_DATASETS_CACHE", "datasets-cache", job)
        return warned(f"{found}, so load_dataset will crash.", fix=fix, subject=folder)
    return passed("the cache of datasets is writable", subject=folder)


def _to_download(job: Job, variables: Mapping[str, str]) -> list[str]:
    """List the Hub ids that the job must download.

    An offline job downloads nothing: what it lacks is a finding of the checks that read it.
    """
    from trainworthy.subjects.network import hub

    named: list[tuple[str, hub.RepoType]] = [(name, "dataset") for name in job.data]
    named += [(name, "model") for name in (*job.model, job.tokenizer) if name]
    return [
        name
        for name, kind in dict.fromkeys(named)
        if hub.kind_of(name, variables, kind) == "hub"
        and not hub.is_offline(variables, kind)
        and not (
            weight_bytes(name, variables)  # a config alone may have been fetched
            if name in job.model
            else hub.cached_snapshot(name, variables, kind)
        )
    ]


def _hub_variable(variables: Mapping[str, str]) -> str:
    has_own = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE")
    return "HF_HUB_CACHE" if has_own else "HF_HOME"


def _export(variable: str, cache: str, job: Job) -> str:
    """Move a cache to the output folder, unless that is unwritable too."""
    is_unwritable = write_test.write_error(job.output_dir)
    parent = Path("/tmp") if is_unwritable else job.output_dir.absolute()
    return f"export {variable}={fix_commands.command(parent / cache)}"


@check("machine.compile-cache")
def compile_caches(job: Job, context: Context, temporary: list[TempFolder]) -> Iterator[Outcome]:
    """The caches of torch.compile, Triton, torch's extensions and JAX can be written.

    torch makes its compiler's cache folder as soon as an optimizer is built, so one that cannot be
    made fails every torch job. Any other unwritable or noexec cache warns, and fails only a job
    that compiles into it.
    """
    variables = context.variables
    caches = {name: Path(variables[name]) for name in _cache_variables(job) if variables.get(name)}
    if "TORCHINDUCTOR_CACHE_DIR" in _cache_variables(job):
        if temporary:
            default = Path(temporary[0].path, f"torchinductor_{_login(variables)}")
            caches.setdefault("TORCHINDUCTOR_CACHE_DIR", default)
        if job.compile and has_code("triton"):
            home = variables.get("TRITON_HOME") or os.path.expanduser("~")
            caches.setdefault("TRITON_CACHE_DIR", Path(home, ".triton", "cache"))
    if not caches:
        yield skipped("the job has no such cache", applies=False).caused_by("machine.temp")
    for name, folder in caches.items():
        yield _judge_cache(job, name, folder, is_named=bool(variables.get(name)))


def _cache_variables(job: Job) -> list[str]:
    names = {
        "torch": ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR"],
        "jax": ["JAX_COMPILATION_CACHE_DIR"],
    }
    used = (name for name in names if not why_unused(name, job) and has_code(name))
    return [name for framework in used for name in names[framework]]


def _login(variables: Mapping[str, str]) -> str:
    named = (variables.get(name) for name in ("LOGNAME", "USER", "LNAME", "USERNAME"))
    return next(filter(None, named), None) or host.user_name(variables).replace(" ", "_")


def _judge_cache(job: Job, name: str, folder: Path, is_named: bool) -> Outcome:
    if str(folder).startswith(("gs:", "s3:")):
        return skipped(f"{name} is not a local folder", subject=folder, applies=False)
    found = f"{name} ({folder})" if is_named else f"The cache {folder}"
    error = write_test.write_error(folder)
    # Of a default cache below the temporary folder, `machine.temp` has said so.
    is_noexec = is_named and not name.startswith("JAX") and write_test.is_mounted(folder, "NOEXEC")
    if error is None and not is_noexec:
        return passed(f"{found} is writable", subject=folder)
    fix = _export(name, name.removesuffix("_DIR").lower(), job)
    if error is None:
        summary = f"{found} is mounted noexec, so code that is compiled there will not load."
        return warned(summary, fix=fix, subject=folder)
    found += f" is unwritable: {write_test.describe_refusal(error, folder)}"
    if name == "TORCHINDUCTOR_CACHE_DIR" and not os.path.isdir(folder):
        summary = f"{found}. torch makes it when an optimizer is built, so the job will crash."
        return failed(summary, fix=fix, subject=folder)
    if name == "TORCHINDUCTOR_CACHE_DIR" and job.compile:
        return failed(f"{found}, so torch.compile will crash.", fix=fix, subject=folder)
    return warned(f"{found}, so nothing can be compiled into it.", fix=fix, subject=folder)
