"""Recurrent and attention layers that take a batch's rows for its positions."""

from __future__ import annotations

import sys
from typing import Any

from .. import channel, torch_hooks
from ..frames import user_line
from ..progress import progress
from . import feeds, tensors, values
from .events import BatchAsTime

_shapes: list[tuple[int, ...]] = []  # of the fields of the first batch that have its rows first


def install() -> None:
    feeds.install()
    feeds.fetched.connect(_note_batch)
    torch_hooks.layer_started.connect(_note_layer)


def _note_batch(epoch: feeds.Epoch, batch: Any) -> None:
    if not progress.backwards:
        rows = getattr(epoch.feed.sampler, "batch_size", None)
        _shapes[:] = [t.shape for t in values.fields(batch).values() if t.shape[:1] == (rows,)]


def _note_layer(layer: Any, arguments: Any) -> None:
    nn = sys.modules["torch"].nn
    if progress.backwards:
        torch_hooks.layer_started.disconnect(_note_layer)
    elif isinstance(layer, nn.RNNBase | nn.MultiheadAttention) and not layer.batch_first:
        given = tensors.local(arguments[0]) if arguments else None
        if given is None or given.ndim != 3:
            return
        rows, length = given.shape[:2]
        is_telling = 1 not in (rows, length) and rows != length
        if is_telling and any(shape[0] == rows and length in shape[1:] for shape in _shapes):
            _shapes.clear()
            name, shape = type(layer).__name__, list(given.shape)
            channel.emit(BatchAsTime(layer=name, shape=shape, line=user_line()))
