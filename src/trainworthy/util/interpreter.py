"""The running interpreter: its packages, its garbage collector, and its description."""

import gc
import os
import platform
import sys
from importlib.util import find_spec
from typing import Any


def collect_garbage_rarely() -> None:
    """Speed up a process's start: importing our modules makes many objects and no garbage."""
    gc.set_threshold(50_000)  # new objects; the default is 700, and 2,000 from Python 3.13


def is_installed(package: str) -> bool:
    """Whether a top-level package can be found, without importing it."""
    try:
        return package in sys.modules or find_spec(package) is not None
    except (ImportError, ValueError):
        return False


def has_code(package: str) -> bool:
    """Like `is_installed`, but a bare folder of that name does not count."""
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):
        return False
    return spec is not None and spec.origin is not None


def describe_interpreter() -> dict[str, Any]:
    return {
        "executable": sys.executable,
        "version": platform.python_version(),
        "implementation": platform.python_implementation(),
        "prefix": sys.prefix,
        "base_prefix": sys.base_prefix,
        "path": list(sys.path),
        "markers": _marker_environment(),
    }


def _marker_environment() -> dict[str, str]:
    """The variables of PEP 508's environment markers."""
    release = sys.implementation.version
    version = f"{release.major}.{release.minor}.{release.micro}"
    if release.releaselevel != "final":
        version += f"{release.releaselevel[0]}{release.serial}"
    return {
        "implementation_name": sys.implementation.name,
        "implementation_version": version,
        "os_name": os.name,
        "platform_machine": platform.machine(),
        "platform_python_implementation": platform.python_implementation(),
        "platform_release": platform.release(),
        "platform_system": platform.system(),
        "platform_version": platform.version(),
        "python_full_version": platform.python_version(),
        "python_version": ".".join(platform.python_version_tuple()[:2]),
        "sys_platform": sys.platform,
    }
