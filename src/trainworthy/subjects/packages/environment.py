"""The job's interpreter and its packages, as facts for other checks."""

from typing import NamedTuple


class JobPython(NamedTuple):
    executable: str
    version: str
    implementation: str
    prefix: str
    base_prefix: str
    path: list[str]  # its sys.path
    markers: dict[str, str]  # PEP 508's environment markers
    frameworks: list[str]  # those that are installed


class PackageVersions(NamedTuple):
    by_name: dict[str, str]  # by normalized name
