"""The ids that the job's embeddings look up, and the targets that its losses are given."""

from __future__ import annotations

import sys
from functools import cache
from traceback import walk_tb
from typing import Any, Literal, NamedTuple

from .. import crashes, torch_hooks
from ..hooks import Signal
from ..progress import progress
from . import tensors

MAX_PASSES = 24  # backward passes; with accumulation, a step has many
_NEAR = 200  # nodes from the loss


class Use(NamedTuple):
    kind: Literal["id", "label", "probability"]
    values: Any
    size: int  # the embedding's rows, or the loss's classes
    ignored: int | None = None
    is_of_linear_head: bool = False  # the logits are a layer's output, and no similarities


used: Signal[[Use]] = Signal()
_has_seen_embedding = False


@cache
def install() -> None:
    torch_hooks.layer_started.connect(_note_layer)
    torch_hooks.forward_ended.connect(_note_compiled_model)
    torch_hooks.backward_started.connect(_read_graph)
    crashes.crashing.connect(_read_traceback)


def is_watching() -> bool:
    return progress.backwards < MAX_PASSES


def _note_layer(layer: Any, arguments: Any) -> None:
    global _has_seen_embedding
    if progress.steps >= 4 or not is_watching():
        torch_hooks.layer_started.disconnect(_note_layer)
    elif arguments and _is_embedding(layer) and (ids := tensors.local(arguments[0])) is not None:
        _has_seen_embedding = True
        used.relay(Use("id", ids, layer.num_embeddings))


def _is_embedding(layer: Any) -> bool:
    """Subclasses with a `forward` of their own shift their ids, or take a mask."""
    nn = sys.modules["torch"].nn
    is_plain = type(layer).forward in (nn.Embedding.forward, nn.EmbeddingBag.forward)
    return is_plain or (isinstance(layer, nn.Embedding) and "Word" in type(layer).__name__)


def _note_compiled_model(model: Any, arguments: Any, keywords: Any, output: Any) -> None:
    """Its layers are not seen, but no id may be beyond its largest embedding."""
    if _has_seen_embedding or progress.steps >= 4 or not is_watching():
        return
    ids = tensors.local(keywords.get("input_ids", arguments[0] if arguments else None))
    if ids is not None and ids.ndim == 2 and str(ids.dtype) in ("torch.int64", "torch.int32"):
        sizes = [layer.num_embeddings for layer in model.modules() if _is_embedding(layer)]
        if sizes and int(ids.min()) >= 0 and int(ids.max()) < max(sizes):
            used.relay(Use("id", ids, max(sizes)))


def _read_graph(loss: Any) -> None:
    for node in tensors.graph_of(loss)[:_NEAR] if is_watching() else ():
        name = tensors.operation(node)
        # Under activation checkpointing, reading a saved tensor would run its block again.
        if getattr(getattr(node, "_raw_saved_target", None), "unpack_hook", None):
            continue
        if name in ("NllLoss", "NllLoss2D"):
            scores = node.next_functions[0][0]
            shape = tensors.shape_of(scores)
            is_linear = tensors.operation(tensors.source_of(scores)) == "Addmm"
            # It is stored unsigned.
            ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63
            if shape and (labels := tensors.local(node._saved_target)) is not None:
                used.relay(Use("label", labels, shape[:2][-1], ignored, is_linear))
        elif name in ("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"):
            labels = tensors.local(node._saved_target)
            if labels is not None:
                used.relay(Use("probability", labels, 2))


def _read_traceback() -> None:
    """A loss that raises leaves no graph."""
    for frame, _ in walk_tb(crashes.latest().__traceback__):
        is_torchs = frame.f_globals.get("__name__") == "torch.nn.functional"
        if is_torchs and frame.f_code.co_name in ("cross_entropy", "nll_loss"):
            scores, labels = (tensors.local(frame.f_locals[name]) for name in ("input", "target"))
            is_readable = scores is not None and labels is not None and labels.device.type == "cpu"
            if is_readable and scores.ndim and not labels.is_floating_point():
                ignored = frame.f_locals["ignore_index"]
                used.relay(Use("label", labels, scores.shape[:2][-1], ignored))
