"""Arrays that the job slices by hand, with no DataLoader: token files, and tables in memory.

An array counts as the job's data if a row that the model was given is found in it.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from ... import hooks, torch_hooks
from ...events import Frame
from ...frames import innermost_user_frame, user_line
from ...hooks import Signal
from ...progress import progress
from .. import feeds, targets, tensors
from ..events import BadRow
from .tally import Tally

_MAX_ARRAYS = 256
_SAMPLE_VALUES = 16
_CHUNK_VALUES = 2**20
_HEADER_BYTES = 16  # a file of tokens may begin with a magic number and its length
_MAX_HELD_BYTES = 32 * 2**20


@dataclass
class Array:
    name: str  # its file, or its variable
    is_file: bool
    line: Frame | None
    open: Callable[[], Any]  # as a NumPy array, or None if it is gone
    shape: tuple[int, ...]
    dtype: str


arrays: dict[str, Array] = {}
_mapped: Signal[[Any]] = Signal()
_ids: dict[int, list[int]] = {}  # a run of ids, by the size of the embedding that got them
_inputs: list[float] = []


def install() -> None:
    hooks.when_imported("numpy", _patch)
    _mapped.connect(_note_file)
    targets.used.connect(_note_ids)
    torch_hooks.forward_started.connect(_note_inputs)


def _patch(numpy: ModuleType) -> None:
    hooks.wrap(numpy.memmap, "__new__", _map)


def _map(new: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    mapped = new(*arguments, **keywords)
    _mapped.send(mapped)
    return mapped


def _note_file(mapped: Any) -> None:
    if mapped.filename and mapped.mode != "w+" and mapped.flags.c_contiguous:
        path = os.fspath(mapped.filename)
        layout = mapped.dtype, "r", mapped.offset, mapped.shape
        _add(path, True, mapped, partial(sys.modules["numpy"].memmap, path, *layout))


def _add(name: str, is_file: bool, array: Any, read: Callable[[], Any]) -> None:
    dtype = str(array.dtype).removeprefix("torch.")
    is_numeric = dtype.startswith(("int", "uint", "float16", "float32", "float64"))
    if is_numeric and name not in arrays and len(arrays) < _MAX_ARRAYS:
        arrays[name] = Array(name, is_file, user_line(), read, tuple(array.shape), dtype)


def _note_ids(use: targets.Use) -> None:
    if use.kind == "id" and use.values.ndim == 2 and use.size not in _ids:
        run = use.values[0, :_SAMPLE_VALUES].tolist()
        if len(set(run)) > 3 and run != list(range(len(run))):  # those are positions
            _ids[use.size] = run


def _note_inputs(model: Any, arguments: Any, keywords: Any) -> None:
    if not sys.modules["torch"].is_grad_enabled() or next(model.parameters(), None) is None:
        return
    torch_hooks.forward_started.disconnect(_note_inputs)
    if feeds.feeds or progress.steps:
        return
    given = tensors.local(next(tensors.tensors_in((arguments, keywords)), None))
    if given is not None and given.is_floating_point() and given.ndim > 1:
        _inputs[:] = given[0].flatten()[:_SAMPLE_VALUES].tolist()
    for name, value in tensors.variables(innermost_user_frame(sys._getframe())):
        is_on_cpu = type(value).__name__ == "Tensor" and value.device.type == "cpu"
        is_plain = type(value).__name__ == "ndarray" or (is_on_cpu and not value.requires_grad)
        if is_plain and given is not None and value.ndim and len(value) > len(given):
            # The job may free a large one, and so we only watch it.
            held = weakref.ref(value) if value.nbytes > _MAX_HELD_BYTES else partial(_same, value)
            _add(name, False, value, held)


def _same(value: Any) -> Any:
    return value


def candidates() -> list[Array]:
    if "numpy" not in sys.modules:
        return []
    return [array for array in arrays.values() if (_ids if "int" in array.dtype else _inputs[3:])]


def read_share(array: Array, share: int, shares: int) -> Iterator[Tally]:
    """Its `labels` count the samples that were found, by the size of their embedding or by 0."""
    numpy, held = sys.modules["numpy"], array.open()
    if held is None:
        return
    flat = numpy.asarray(held).reshape(-1)
    width = len(flat) // max(array.shape[0], 1)
    is_ids = "int" in array.dtype
    samples = _ids if is_ids else {0: _inputs}
    for start in range(share * _CHUNK_VALUES, len(flat), shares * _CHUNK_VALUES):
        chunk, tally = flat[start : start + _CHUNK_VALUES], Tally()
        data = flat[start : start + _CHUNK_VALUES + _SAMPLE_VALUES]
        data = data if is_ids else data.astype("float32")
        for size, sample in samples.items():
            tally.labels[size] += (
                numpy.asarray(sample).astype(data.dtype).tobytes() in data.tobytes()
            )
        size = max(samples)
        is_bad = (chunk >= size) | (chunk < 0) if is_ids else ~numpy.isfinite(chunk)
        if array.is_file and is_ids and not start and not held.offset:
            is_bad[: _HEADER_BYTES // chunk.itemsize] = False
        places = is_bad.nonzero()[0]
        kind: Any = "id" if is_ids else "not-finite"
        for place in places[:5].tolist():
            value = str(chunk[place]).replace("nan", "NaN")
            tally.bad.append(BadRow(kind, (start + place) // width, None, value, "", size))
        tally.bad_counts[kind] = len(numpy.unique((start + places) // width))
        tally.rows = (start + len(chunk)) // width - start // width
        yield tally


def is_sampled(tally: Tally) -> bool:
    """Whether the model's input was found among these rows."""
    return tally.labels[max(_ids, default=0)] + tally.labels[0] > 0
