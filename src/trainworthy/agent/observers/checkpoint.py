"""What the job saves: whether it loads again, and holds what was trained."""

from __future__ import annotations

import inspect
import os
import sys
import warnings
import weakref
import zipfile
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from .. import channel, hooks, torch_hooks
from ..events import Frame
from ..frames import user_line
from ..progress import progress
from ..rehearse import optimizers
from ..rehearse.options import Options
from . import tensors
from .events import CheckpointSeen

_ADAPTER_FILE = "adapter_model."

_first: dict[int, int] = {}  # each trained parameter's checksum before its first update
_drawn: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # not in the files
_used: set[int] = set()  # the parameters of layers that ran
_seen: set[tuple[Frame | None, str]] = set()


def install(options: Options) -> None:
    tensors.install()
    torch_hooks.update_started.connect(_note_first_weights)
    torch_hooks.layer_started.connect(_note_layer)
    torch_hooks.saved.connect(_examine)
    hooks.when_imported("transformers.modeling_utils", _patch_transformers)


def _note_first_weights(optimizer: Any) -> None:
    if progress.steps < 2:
        new = [p for p in optimizers.parameters_of(optimizer) if id(p) not in _first]
        _first.update(zip(map(id, new), tensors.checksums(new), strict=True))


def _note_layer(layer: Any, arguments: Any) -> None:
    if progress.steps:
        torch_hooks.layer_started.disconnect(_note_layer)
    elif _drawn:
        _used.update(map(id, layer.parameters(recurse=False)))


def _patch_transformers(module: ModuleType) -> None:
    holder = ModuleType("holder")
    vars(holder)["load"] = module.PreTrainedModel.from_pretrained.__func__
    hooks.wrap(holder, "load", _from_pretrained)
    module.PreTrainedModel.from_pretrained = classmethod(holder.load)


def _from_pretrained(load: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Learn which weights the files lacked. Only an adapter leaves those out of what it saves."""
    if "peft" not in sys.modules or keywords.get("output_loading_info"):
        return load(*arguments, **keywords)
    loaded = load(*arguments, **{**keywords, "output_loading_info": True})
    if not isinstance(loaded, tuple):
        return loaded
    model, info = loaded
    missing = set((info or {}).get("missing_keys", ()))
    _drawn.update({id(p): p for name, p in model.named_parameters() if name in missing})
    return model


def _examine(saved: Any, where: Any) -> None:
    if not progress.steps or not isinstance(where, str | os.PathLike):
        return
    path, line = os.path.abspath(where), user_line()
    name = os.path.basename(path)
    key = line, name if not any(map(str.isdigit, name)) else ""
    if key in _seen:
        return
    _seen.add(key)
    values = list(tensors.tensors_in(saved))
    contents = set(zip((t.numel() for t in values), tensors.checksums(values), strict=True))
    held = [p for key, p in optimizers.held_parameters().items() if key in _first]
    moved = [
        (p, total)
        for p, total in zip(held, tensors.checksums(held), strict=True)
        if total != _first[id(p)]
    ]
    absent = [p for p, total in moved if (p.numel(), total) not in contents]
    # Zeros, as of a bias, say nothing; and beside the trained weights, the first may be a teacher.
    stale = [p for p in absent if _first[id(p)] and (p.numel(), _first[id(p)]) in contents]
    is_stale = len(absent) == len(moved) and 2 * len(stale) >= len(moved)
    is_adapter = name.startswith(_ADAPTER_FILE)
    parts = saved.values() if isinstance(saved, Mapping) else [saved]
    channel.emit(
        CheckpointSeen(
            path=path,
            line=line,
            **_load_again(path),
            has_method=any(inspect.ismethod(p) and p.__name__ == "state_dict" for p in parts),
            untrained=tensors.named(stale) if is_stale else [],
            left_out=tensors.named(absent) if is_adapter and len(absent) < len(moved) else [],
            random=_random_and_frozen() if is_adapter else [],
        )
    )


def _random_and_frozen() -> list[str]:
    frozen = [p for key, p in _drawn.items() if key in _used and not p.requires_grad]
    # A head that PEFT copies to train keeps its original, which no longer runs.
    names = [name for name in tensors.named(frozen) if "original_module" not in name]
    return [name.removeprefix("base_model.model.").replace(".base_layer", "") for name in names]


def _load_again(path: str) -> dict[str, Any]:
    """Memory-mapped, so that no tensor is read."""
    torch = sys.modules["torch"]
    if not zipfile.is_zipfile(path):
        return {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.load(path, map_location="cpu", mmap=True, weights_only=False)
    except Exception as error:
        return {"load_error": f"{type(error).__name__}: {error}"}
    find = getattr(torch.serialization, "get_unsafe_globals_in_checkpoint", None)
    try:
        return {"unsafe_globals": sorted(find(path)) if find else []}
    except Exception:  # a protocol that the safe loader does not read
        return {}
