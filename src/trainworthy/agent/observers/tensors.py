"""Reading the job's tensors, models and graphs, without copying or changing them."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from types import FrameType
from typing import Any

from .. import torch_hooks
from ..frames import innermost_user_frame

MAX_NODES = 50_000
WATCHED_STEPS = 40  # the observers that read every weight stop after so many real steps
_RESHAPES = (
    *("View", "Reshape", "UnsafeView", "Squeeze", "Unsqueeze", "Transpose", "Permute", "Slice"),
    *("ToCopy", "Clone", "Alias", "Select"),
)

models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # outermost ones


@cache
def install() -> None:
    torch_hooks.forward_started.connect(_note_model)


def _note_model(module: Any, arguments: Any, keywords: Any) -> None:
    if id(module) not in models and next(module.parameters(), None) is not None:
        models[id(module)] = module


def unwrapped(model: Any) -> Any:
    """Return the model inside any DistributedDataParallel, DeepSpeed engine or torch.compile."""
    while inner := [model._modules[n] for n in ("module", "_orig_mod") if n in model._modules]:
        model = inner[0]
    return model


def names() -> dict[int, str]:
    """The name of each parameter of the models that have run, by its `id`."""
    found: dict[int, str] = {}
    sized = sorted(models.values(), key=lambda model: -sum(1 for _ in model.parameters()))
    for model in sized:
        prefix = f"{type(model).__name__}." if found else ""
        for name, parameter in model.named_parameters():
            plain = name.replace("_orig_mod.", "").removeprefix("module.")
            found.setdefault(id(parameter), prefix + plain)
    return found


def named(parameters: Iterable[Any]) -> list[str]:
    known = names()
    return [known.get(id(p)) or f"a parameter of shape {list(p.shape)}" for p in parameters]


def local(tensor: Any) -> Any:
    """The plain values that this process holds, or None if there are none to read."""
    torch = sys.modules["torch"]
    tensor = getattr(tensor, "_local_tensor", tensor)
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    tensor = tensor.detach()
    tensor = tensor._values() if tensor.layout == torch.sparse_coo else tensor
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if not is_plain or tensor.is_meta or tensor.is_quantized or not tensor.numel():
        return None
    if tensor.device.type == "xla" or not tensor.untyped_storage().size():  # FSDP has freed it
        return None
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def checksums(tensors: Iterable[Any]) -> list[int]:
    """The wrapping sum of each one's bits, which any change is all but sure to alter."""
    torch = sys.modules["torch"]
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    sums = []
    for values in map(local, tensors):
        kind = None if values is None else integers[values.element_size()]
        sums.append(None if values is None else values.view(kind).sum(dtype=kind))
    return [0 if total is None else int(total) for total in sums]


def extremes(tensors: Iterable[Any]) -> list[float]:
    """The largest magnitude in each; NaN if it holds one, and 0 if there is nothing to read."""
    pairs = [
        values.aminmax() if values is not None and _is_wide_float(values) else (0.0, 0.0)
        for values in map(local, tensors)
    ]
    return [max(abs(float(high)), abs(float(low))) for low, high in pairs]


def _is_wide_float(values: Any) -> bool:
    return bool(values.is_floating_point() and values.element_size() > 1)


def has_gradient(parameters: Iterable[Any]) -> bool:
    """Whether one of them has a gradient other than 0."""
    return any(extremes([p.grad])[0] != 0 for p in parameters if p.is_leaf and p.grad is not None)


def tensors_in(value: Any, depth: int = 5) -> Iterator[Any]:
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from value.parameters()
    elif depth and isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value[:10_000]:
            yield from tensors_in(part, depth - 1)


def graph_of(loss: Any) -> list[Any]:
    """The nodes of a loss's graph, the nearest first."""
    waiting = deque(tensor.grad_fn for tensor in tensors_in(loss) if tensor.grad_fn is not None)
    nodes = dict.fromkeys(waiting)
    while waiting and len(nodes) < MAX_NODES:
        for node, _ in waiting.popleft().next_functions:
            if node is not None and node not in nodes:
                nodes[node] = None
                waiting.append(node)
    return list(nodes)


def operation(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def source_of(node: Any) -> Any:
    """The node that made this one's first input, looking through mere changes of shape."""
    node = node.next_functions[0][0] if getattr(node, "next_functions", ()) else None
    return source_of(node) if operation(node) in _RESHAPES else node


def shape_of(node: Any) -> list[int]:
    """Of the tensor that this node made."""
    metadata = getattr(node, "_input_metadata", None)
    return list(metadata[0].shape) if metadata else []


def variables_of(frame: FrameType) -> dict[str, Any]:
    own = frame.f_locals
    found = {**frame.f_globals, **own}
    if type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        own.clear()  # before Python 3.13 the frame keeps this copy, with what the job deletes later
    return found


def variables(frame: FrameType | None) -> Iterator[tuple[str, Any]]:
    """Those of the user's running functions, from this one outward, and of their modules."""
    while frame is not None:
        for name, value in variables_of(frame).items():
            yield name, value
            if type(value).__name__ == "TensorDataset":
                yield from ((f"{name}.tensors[{n}]", t) for n, t in enumerate(value.tensors))
        frame = innermost_user_frame(frame.f_back)
