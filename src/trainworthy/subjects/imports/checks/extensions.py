"""Compiled packages, and torch.compile, put to work: an import alone proves little about them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from trainworthy.core.context import Context
from trainworthy.core.job import Job
from trainworthy.core.outcome import Outcome, blocked, failed, passed, skipped, warned
from trainworthy.core.registry import AutoEnable, check, fact
from trainworthy.subjects.frameworks.devices import ComputeDevice
from trainworthy.subjects.imports.findings import BrokenUnusedPackages, JobImports
from trainworthy.subjects.packages import distributions
from trainworthy.subjects.script.known_packages import modules_of_options, names_its_code
from trainworthy.util import fix_commands
from trainworthy.util.interpreter import has_code

_PROBES = os.path.join(os.path.dirname(__file__), "..", "extension_ops.py")


class Operation(NamedTuple):
    words: str
    call: tuple[str, ...]  # a function of the probes, and its arguments after the device
    largest_error: float  # relative to plain torch


_ADAMW_8BIT = Operation("an 8-bit AdamW step", ("adamw_8bit",), 0.2)
_QUANTIZED = {
    "4bit": Operation("a 4-bit linear layer", ("quantized_linear", "4bit"), 0.3),
    "8bit": Operation("an 8-bit linear layer", ("quantized_linear", "8bit"), 0.1),
}


class ExtensionSetup(NamedTuple):
    """What decides whether an extension can be tried."""

    device: str | None  # the first usable one
    needed_but_broken: set[str]  # `imports.modules` fails for these
    broken: set[str]


@fact(where="torch", uses="torch.device")
def extension_setup(
    devices: list[ComputeDevice], imports: JobImports | None, unused: list[BrokenUnusedPackages]
) -> ExtensionSetup:
    problems = imports.problems if imports else []
    needed = {name for p in problems if p.outcome.status != "warn" for name in p.stops}
    broken = {name for problem in problems for name in problem.stops}
    broken.update(name for packages in unused for name in packages.names)
    return ExtensionSetup(devices[0].id if devices else None, needed, broken)


def _imports(job: Job, module: str) -> bool:
    """Whether the job is sure to import it."""
    if module in modules_of_options(job):
        return True
    if not names_its_code(job):
        return False
    from trainworthy.subjects.script.import_graph import program_of

    return any(
        statement.package == module and statement.is_required
        for statement in program_of(job).imports()
    )


# Each runs alone, and its child alone opens the GPU: in exclusive mode, torch's worker would lock
# that child out.
_extension_check = partial(check, where="fresh", needs="torch", slow=True)


@_extension_check(
    "imports.bitsandbytes",
    wanted_if=AutoEnable("the job needs bitsandbytes", lambda job: _imports(job, "bitsandbytes")),
)
def bitsandbytes(job: Job, context: Context, setup: ExtensionSetup) -> Iterator[Outcome]:
    """bitsandbytes runs the 8-bit optimizer and the quantized layers that the job asks for.

    It imports even when its native library is missing or was built for another CUDA, and fails at
    the first step. That fails a job that uses it, and is a warning for any other.
    """
    operations = [_ADAMW_8BIT] if job.optimizer == "adamw-8bit" else []
    operations += [_QUANTIZED[job.quantize]] if job.quantize else []
    is_used = _imports(job, "bitsandbytes")
    return _exercise(job, context, setup, "bitsandbytes", operations or [_ADAMW_8BIT], is_used)


@_extension_check("imports.flash-attn")
def flash_attn(job: Job, context: Context, setup: ExtensionSetup) -> Iterator[Outcome]:
    """flash-attn computes attention on the job's GPU.

    A build may import and still have no kernel for the card. When the job names it with
    --attention, the check torch.attention judges it instead.
    """
    if "flash_attn" in modules_of_options(job):
        return iter([skipped("torch.attention judges the job's backend", applies=False)])
    operation = Operation("flash-attn's attention", ("flash_attention",), 0.01)
    return _exercise(job, context, setup, "flash_attn", [operation], _imports(job, "flash_attn"))


@_extension_check(
    "imports.xformers",
    wanted_if=AutoEnable(
        "the job names xformers", lambda job: "xformers" in modules_of_options(job)
    ),
)
def xformers(job: Job, context: Context, setup: ExtensionSetup) -> Iterator[Outcome]:
    """xformers computes attention on the job's GPU.

    A build for another torch imports with only a warning, and then has no operator to offer.
    """
    operation = Operation("xformers' attention", ("xformers_attention",), 0.01)
    return _exercise(job, context, setup, "xformers", [operation], _imports(job, "xformers"))


@_extension_check("imports.triton", uses="imports.compile")
def triton(job: Job, context: Context, setup: ExtensionSetup) -> Iterator[Outcome]:
    """Triton compiles and runs a kernel on the job's GPU.

    It builds a launcher at first use, for which it needs a C compiler, Python's headers and the
    driver's library.
    """
    operation = Operation("a Triton kernel", ("triton_kernel",), 1e-6)
    outcomes = _exercise(job, context, setup, "triton", [operation], _imports(job, "triton"))
    return (outcome.caused_by("imports.compile") for outcome in outcomes)


@_extension_check(
    "imports.compile",
    after="machine.compile-cache",
    wanted_if=AutoEnable("the job compiles", lambda job: job.compile),
)
def torch_compile(job: Job, context: Context, setup: ExtensionSetup) -> Iterator[Outcome]:
    """torch.compile builds and runs a small function and its gradient.

    It needs a C++ compiler on a CPU, and Triton on a GPU. The build goes into an empty cache that
    is then removed, since a warm one would hide a missing compiler. A failure fails a job that
    gives --compile. The job's own model may still hold code that does not compile.
    """
    operation = Operation("torch.compile", ("compiled_step",), 1e-4)
    return _exercise(job, context, setup, "torch", [operation], job.compile)


def _exercise(
    job: Job,
    context: Context,
    setup: ExtensionSetup,
    module: str,
    operations: list[Operation],
    is_used: bool,
) -> Iterator[Outcome]:
    if module in setup.needed_but_broken:
        yield blocked("imports.modules")
    elif not has_code(module):
        yield skipped(f"{module} is not installed", applies=False)
    elif module in setup.broken:
        yield skipped(f"{module} does not import")
    elif not setup.device:
        yield skipped("torch has no device to run it on").caused_by("torch.device")
    else:
        for operation in operations:
            outcome = _run(job, context, module, operation, setup.device, is_used)
            yield outcome
            if outcome.status != "pass":  # the others would fail for the same cause
                return


def _run(
    job: Job, context: Context, module: str, operation: Operation, device: str, is_used: bool
) -> Outcome:
    from tempfile import TemporaryDirectory

    from trainworthy.subjects.imports.causes import describe
    from trainworthy.subjects.imports.child_process import ImportProcess

    own_cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")  # /tmp may forbid running code
    parent = own_cache if os.access(own_cache, os.W_OK) else None
    with TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as cache:
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), cache)
        variables = {**os.environ, **caches, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        if module != "torch":  # on a CPU, bitsandbytes would spend most of its time compiling
            variables["TORCHDYNAMO_DISABLE"] = "1"
        function, *arguments = operation.call
        with ImportProcess(
            sys.path, job.timeout, variables=variables, progress=context.progress
        ) as process:
            request = ("call", os.path.normpath(_PROBES), function, device, *arguments)
            failure, value, _ = process.ask(*request, doing=f"running {operation.words}")
    what = f"{operation.words} on {device}"
    if isinstance(value, str):
        return skipped(f"{module} was not run: {value}", subject=device, applies=False)
    if not failure and value <= operation.largest_error:
        headline = "torch.compile works" if module == "torch" else f"{module} works"
        return passed(f"{what} agrees with torch", subject=device, headline=headline, error=value)
    fix = _fix(job, module, failure.text if failure else "")
    if not failure:
        problem = (
            f"is wrong by {value:.2g} of its size, against at most {operation.largest_error:g}"
        )
    elif failure.kind == "hang":
        summary = f"{what} made no progress for {failure.message} s."
        fix = "if it is only slow, raise --timeout"
        return Outcome("error" if is_used else "warn", summary, fix, device)
    elif failure.kind in ("crash", "exit"):
        problem = f"ends the process ({failure.message})"
    else:
        problem = f"raises {describe(failure)}"
    ending = "the job uses it" if is_used else "the job does not name it"
    return (failed if is_used else warned)(f"{what} {problem}; {ending}.", fix=fix, subject=device)


def _fix(job: Job, module: str, error: str) -> str:
    installed = distributions.installed(sys.path)
    if "Python.h" in error:
        return "apt-get install -y python{}.{}-dev".format(*sys.version_info)
    if "C++ compiler" in error or "C compiler" in error:
        return "apt-get install -y g++  # or point CC and CXX at a compiler"
    if module == "torch" and "triton" not in error.lower():
        return "train without torch.compile, or run it with TORCH_LOGS=+inductor to see the cause"
    name = "triton" if module == "torch" else distributions.normalize(module)
    version = installed[name].version if name in installed else None
    arguments = fix_commands.reinstall_arguments(name, version)
    fix = fix_commands.pip_install(job.python, *arguments, installed=installed)
    return f"{fix}  # in a build for this torch and device"
