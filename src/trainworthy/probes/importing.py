"""Importing transformers in a worker: quickly, and without a trace on the disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from trainworthy.facts.frameworks import without_collecting

_COMPILE_CACHE = "TORCHINDUCTOR_CACHE_DIR"


@contextmanager
def importing_transformers() -> Iterator[None]:
    """Never use this in the caller's process, or around anything large that should be freed."""
    with without_collecting(), _no_compile_cache():
        yield


@contextmanager
def _no_compile_cache() -> Iterator[None]:
    """Importing `torch._dynamo` makes that folder, or raises what `machine.compile-cache` reports.

    It writes nothing there, so any folder that exists will do.
    """
    before = os.environ.pop(_COMPILE_CACHE, None)
    os.environ[_COMPILE_CACHE] = os.path.dirname(os.__file__)
    try:
        yield
    finally:
        del os.environ[_COMPILE_CACHE]
        if before is not None:
            os.environ[_COMPILE_CACHE] = before
