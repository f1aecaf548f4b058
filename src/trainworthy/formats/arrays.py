"""The few operations that NumPy, torch and JAX spell differently. None is imported unless used."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

Array = Any


def is_torch(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_jax(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("jax"), "Array", ()))


def library_of(x: object) -> Any:
    return import_module("torch" if is_torch(x) else "jax.numpy" if is_jax(x) else "numpy")


def torch_or_numpy(x: object) -> Array:
    """A tensor without its graph; anything else as a NumPy array."""
    array: Array = x
    return array.detach() if is_torch(x) else import_module("numpy").asarray(x)


def dtype_name(x: Array) -> str:
    return str(x.dtype).removeprefix("torch.") if is_torch(x) else str(x.dtype.name)


def cast(x: Array, dtype: str) -> Array:
    """`x` itself, if it has that type already."""
    if is_torch(x):
        return x.to(getattr(library_of(x), dtype))
    return x.astype(dtype, copy=False)


def constant(values: Sequence[float], like: Array, dtype: str = "float32") -> Array:
    """On the device of `like`."""
    library = library_of(like)
    if is_torch(like):
        return library.tensor(values, dtype=getattr(library, dtype), device=like.device)
    return library.asarray(values, dtype=dtype)


def without_gradient(x: Array) -> Array:
    if is_jax(x):
        return sys.modules["jax"].lax.stop_gradient(x)
    return x.detach() if is_torch(x) else x
