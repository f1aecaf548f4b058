"""Dropout that stays on in eval mode, as `F.dropout(x, p)` does without `training=`.

The functions are wrapped for one call of the model only: TorchScript cannot compile a wrapper.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from linecache import getline
from typing import Any

from .. import channel, hooks, torch_hooks
from ..frames import user_line
from ..hooks import Signal
from ..progress import progress
from .events import DropoutInEval

# The position, name and default of each function's rate.
_FUNCTIONS = {
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d"), (1, "p", 0.5)),
    "scaled_dot_product_attention": (4, "dropout_p", 0.0),
}

_dropping: Signal[[str]] = Signal()
_originals: dict[str, Any] = {}


def install() -> None:
    torch_hooks.forward_started.connect(_wrap)
    torch_hooks.forward_ended.connect(_unwrap)
    _dropping.connect(_report)


def _wrap(model: Any, arguments: Any, keywords: Any) -> None:
    if model.training or progress.activity != "evaluate" or not progress.steps:
        return
    torch_hooks.forward_started.disconnect(_wrap)
    layers = list(model.modules())
    is_compiled = any("_orig_mod" in m._modules or m._compiled_call_impl for m in layers)
    # A layer that is left in train mode is meant to be, as in Monte Carlo dropout.
    if not is_compiled and not any(layer.training for layer in layers):
        functional = sys.modules["torch.nn.functional"]
        for name in _FUNCTIONS:
            _originals[name] = getattr(functional, name)
            hooks.wrap(functional, name, _watching(name))


def _unwrap(*_: object) -> None:
    if _originals:
        vars(sys.modules["torch.nn.functional"]).update(_originals)
        _originals.clear()


def _watching(name: str) -> Callable[..., Any]:
    position, keyword, default = _FUNCTIONS[name]

    def call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        given = dict(enumerate(arguments)) | keywords
        is_on = keyword != "p" or given.get(2, given.get("training", True))
        if is_on and given.get(position, given.get(keyword, default)):
            _dropping.send(name)
        return function(*arguments, **keywords)

    return call


def _report(name: str) -> None:
    line = user_line()
    if not (line and re.search(r"training *= *True", getline(line.file, line.line))):
        _dropping.disconnect(_report)
        channel.emit(DropoutInEval(function=name, line=line))
