"""Why a framework lacks the job's device, or cannot use it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from trainworthy.core.outcome import Outcome, failed, passed
from trainworthy.subjects.frameworks.devices import (
    Accelerators,
    ComputeDevice,
    FrameworkBuild,
    parse_version,
)
from trainworthy.util import fix_commands
from trainworthy.util.units import format_size, listing, plural

if TYPE_CHECKING:
    from trainworthy.subjects.script.cuda_calls import GpuCall

_JAX_EXTRAS = {"cuda": "jax[cuda12]", "tpu": "jax[tpu]"}
_LOWEST_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA's major version
_JETSONS = ((5, 3), (6, 2), (7, 2), (8, 7), (10, 1))  # no other card's machine code runs on these


class DeviceSearch(NamedTuple):
    """What a framework found, beside what NVML says that there is."""

    build: FrameworkBuild
    accelerators: Accelerators
    python: Path
    visible_devices: str | None = None  # CUDA_VISIBLE_DEVICES
    nvml_gpus: tuple[str, ...] = ()  # the names of the job's
    driver: str | None = None
    driver_cuda: str | None = None

    def to_data(self) -> dict[str, Any]:
        return {
            "found": self.accelerators.found,
            "reason": self.accelerators.reason or None,
            "visible_devices": self.visible_devices,
            "nvml_gpus": self.nvml_gpus,
            "driver": self.driver,
            "driver_cuda": self.driver_cuda,
        }


def judge_absence(asked: str, search: DeviceSearch) -> Outcome:
    """Say why the framework has not found the device that the job asks for."""
    found, fix = _explain_absence(asked.partition(":")[0], search)
    summary = f"{found}; the job asks for {asked}."
    return failed(summary, fix=fix, subject=asked, **search.to_data())


def judge_call(call: GpuCall, search: DeviceSearch) -> Outcome:
    """Fail an entry point that needs CUDA or NCCL whatever the options say, if torch lacks it."""
    other = (
        'use the backend "gloo" there'
        if call.needs_nccl
        else "test torch.cuda.is_available() first"
    )
    if search.accelerators.found.get("cuda"):
        found, fix = f"{search.build.title} has no NCCL", other
    else:
        found, fix = _explain_absence("cuda", search)
        fix = fix if search.nvml_gpus else f"move to a machine with a GPU, or {other}"
    summary = f"{found}, but {call.place} calls {call.code}, so the job will crash there."
    return failed(summary, fix=fix, subject="cuda", **search.to_data())


def judge_fallback(on_cpu: Outcome, search: DeviceSearch, in_doubt: bool) -> Outcome:
    """Judge `--device auto` coming to the CPU, which is a problem only beside an unused GPU."""
    if not search.nvml_gpus and (search.driver or not search.accelerators.is_driver_warning):
        return on_cpu
    found, fix = _explain_absence("cuda", search)
    is_broken = _old_driver(search) and not search.accelerators.is_cpu_forced and not in_doubt
    summary = f"{found}, so the job will run on the CPU."
    return replace(on_cpu, status="fail" if is_broken else "warn", summary=summary, fix=fix)


def judge_shortfall(framework: str, devices: list[str], needed: int) -> Outcome:
    return failed(
        f"{framework} sees {plural(len(devices), 'GPU')}; the job needs {needed} (--gpus), so a "
        "rank will stop with an invalid device.",
        fix=f"use --gpus {len(devices)}, or make more GPUs visible to the job",
        subject=f"{devices[0].partition(':')[0]}:{len(devices)}",
    )


def _explain_absence(kind: str, search: DeviceSearch) -> tuple[str, str]:
    """Return the cause and the fix."""
    build, name, visible = search.build, search.build.title, search.visible_devices
    count = search.accelerators.found.get(kind, 0)
    gpus = search.nvml_gpus if kind == "cuda" else ()
    has_gpus = ""
    if gpus:
        has_gpus = (
            f" and this machine has {plural(len(gpus), 'GPU')} ({listing(dict.fromkeys(gpus))})"
        )
    if count:
        found = f"{name} sees {plural(count, 'GPU')}, numbered from 0"
        found += f" (CUDA_VISIBLE_DEVICES={visible})" if visible else ""
        return found, f"use --device {kind}:{count - 1}"
    if kind not in build.built_for or (gpus and build.hip):
        found = f"is not built for {kind}" if build.built_for else "is a CPU-only build"
        found = "is a build for AMD's ROCm" if gpus and build.hip else found
        return f"{name} {found}{has_gpus}", other_build(build, kind, search.python)
    if search.accelerators.is_cpu_forced:
        return f"JAX_PLATFORMS=cpu leaves {name} no {kind} device", "unset JAX_PLATFORMS"
    if gpus and (old_driver := _old_driver(search)):
        return f"{name} cannot start its GPU: {old_driver[0]}", old_driver[1]
    reason = search.accelerators.reason
    if kind == "cuda" and visible is not None and not gpus and "driver" not in reason:
        found = f"{name} sees no GPU with CUDA_VISIBLE_DEVICES={shlex.quote(visible)}"
        return found, "unset CUDA_VISIBLE_DEVICES, or set it to indices that exist"
    found = f"{name} is built for {kind}{has_gpus}, but it finds no such device"
    found += f" ({reason})" if reason else ""
    if gpus:  # the driver answers NVML, so it is CUDA's own part of it that is out of reach
        return (
            found,
            "take other CUDA libraries off LD_LIBRARY_PATH; else: sudo modprobe nvidia_uvm",
        )
    return found, _driver_fix(kind, build)


def _old_driver(search: DeviceSearch) -> tuple[str, str] | None:
    """Return the cause and the fix. It only explains: a compatibility package may be there."""
    built, offered = search.build.cuda, search.driver_cuda
    if not built or not offered or (major := parse_version(built)[0]) <= parse_version(offered)[0]:
        return None
    cause = (
        f"the NVIDIA driver is too old for this build (driver {search.driver} runs CUDA up to "
        f"{offered}, and the build needs CUDA {built})"
    )
    driver = f"{_LOWEST_DRIVER[major]} or newer" if major in _LOWEST_DRIVER else f"one for {built}"
    return (
        cause,
        f"install a build for CUDA {parse_version(offered)[0]}, or upgrade the driver to {driver}",
    )


def _driver_fix(kind: str, build: FrameworkBuild) -> str:
    if kind != "cuda" or build.hip:
        return "install the device's driver and give the container the device, or use --device cpu"
    cuda = f"CUDA {build.cuda}" if build.cuda else "this build"
    return f"install an NVIDIA driver for {cuda}, and start any container with --gpus all"


def other_build(build: FrameworkBuild, kind: str, python: Path) -> str:
    framework, version = build.framework, build.version
    if framework == "jax" and kind in _JAX_EXTRAS:
        return fix_commands.pip_install(python, "--upgrade", _JAX_EXTRAS[kind])
    if framework == "torch" and kind == "cuda":
        command = fix_commands.pip_install(
            python, "--force-reinstall", f"torch=={version.partition('+')[0]}"
        )
        return f"{command}  # from an index of CUDA builds"
    return f"install a build of {framework} for {kind}, or use --device cpu"


def judge_usable(device: ComputeDevice) -> Outcome:
    details = [
        device.name,
        device.capability and f"compute capability {device.capability}",
        device.sms and f"{device.sms} SMs",
        device.memory_bytes and format_size(device.memory_bytes),
    ]
    summary = ", ".join(str(detail) for detail in details if detail)
    data = {"usable": True, "native": device.native_dtypes, **device.to_data()}
    return passed(summary, subject=device.id).with_data(**data).giving(device)


def judge_failed_launch(device: ComputeDevice, launch_error: str, search: DeviceSearch) -> Outcome:
    """Explain a kernel that did not run. The build's architectures never decide, only explain."""
    capability, architectures = device.capability, search.build.architectures
    why, fix = "", "reset the device or move to another machine"
    if capability and architectures and not has_kernels_for(capability, architectures):
        why = (
            f" This build has no kernels for sm_{capability.replace('.', '')} (compute capability"
            f" {capability}), only for {listing(architectures, most=12)}."
        )
        fix = f"install a build of torch with kernels for sm_{capability.replace('.', '')}"
        if parse_version(capability) < (7, 5):
            fix += ", such as one for CUDA 12.6"
        elif parse_version(capability) >= (10, 0):
            fix += ": one for CUDA 12.8 or newer"
    elif old_driver := _old_driver(search):
        why, fix = f" The likely cause: {old_driver[0]}.", old_driver[1]
    elif "JAX_PLATFORMS" in launch_error:
        fix = "unset JAX_PLATFORMS"
    elif re.search("out of memory|busy or unavailable|RESOURCE_EXHAUSTED", launch_error):
        fix = "end the process that holds the device (nvidia-smi lists it), or choose another"
    summary = f"{device.name or device.id} cannot run a kernel, so the job will crash at its first"
    return failed(
        f"{summary}: {launch_error}.{why}", fix=fix, subject=device.id, **device.to_data()
    )


def has_kernels_for(capability: str, architectures: Sequence[str]) -> bool:
    """Whether a build runs on a card.

    `sm_XY` serves later minors of one major, `compute_XY` all later GPUs, and `..a` only itself.
    """
    device = parse_version(capability)
    for architecture in architectures:
        if match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture):
            form, major, minor, suffix = match.groups()
            built = (int(major), int(minor))
            crosses_majors = form == "compute" and not suffix
            is_later = suffix != "a" and device > built
            is_kin = device[0] == built[0] and (form == "compute" or device not in _JETSONS)
            if device == built or (is_later and (crosses_majors or is_kin)):
                return True
    return False
