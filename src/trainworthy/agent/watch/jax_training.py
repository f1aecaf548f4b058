"""Seeing a JAX job's steps: the calls of a function that takes gradients or is fed its results."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial, wraps
from types import CodeType, ModuleType
from typing import Any
from weakref import ref

from .. import hooks
from ..frames import is_user_file
from ..hooks import Signal
from ..progress import progress
from .recorder import Recorder

_COMPILING = ("jit", "pmap")
_ATTRIBUTES = ("lower", "trace", "eval_shape", "clear_cache", "_cache_size")
# Equinox's transforms give pytrees, which must stay so: their classes are wrapped instead.
_EQUINOX = (
    ("_jit", "_JitWrapper", "jit"),
    ("_vmap_pmap", "_PmapWrapper", "pmap"),
    ("_ad", "_ValueAndGradWrapper", "value_and_grad"),
)
_MAX_TRIES = 8  # calls that were no step, after which a function is not looked at


class JaxTraining:
    def __init__(self, jax: ModuleType, recorder: Recorder) -> None:
        self._jax, self._recorder = jax, recorder
        self._called: Signal[[_Function, Any, Any]] = Signal()
        self._functions: dict[tuple[str, CodeType], _Function] = {}
        self._step_function: _Function | None = None
        self._loss_index: int | None = None  # among the scalars that it returns
        self._gradients_taken = 0

    def connect(self) -> None:
        self._called.connect(self._see_call)
        for name in ("jit", "pmap", "grad", "value_and_grad"):
            hooks.wrap(self._jax, name, self._transform(name))

    def connect_equinox(self, equinox: ModuleType) -> None:
        for module, kind, transform in _EQUINOX:
            owner = getattr(getattr(equinox, module, None), kind, None)
            if owner is not None:
                hooks.wrap(owner, "__call__", self._filtered(transform))

    def _filtered(self, transform: str) -> Callable[..., Any]:
        def call(run: Callable[..., Any], made: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if (code := _users_code(made)) is None:
                return run(made, *arguments, **keywords)
            function = self._state_of(transform, code)
            return self._call(function, partial(run, made), arguments, keywords)

        return call

    def _transform(self, name: str) -> Callable[..., Any]:
        def transform(make: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            made = make(*arguments, **keywords)
            if arguments or "fun" in keywords:
                return self._watched(name, arguments[0] if arguments else keywords["fun"], made)
            return lambda function: self._watched(name, function, made(function))  # @jax.jit(...)

        return transform

    def _watched(self, transform: str, function: Any, made: Any) -> Any:
        if (code := _users_code(function)) is None:
            return made
        state = _Function(transform) if transform in _COMPILING else self._state_of(transform, code)

        @hooks.entry_point
        def call(*arguments: Any, **keywords: Any) -> Any:
            return self._call(state, made, arguments, keywords)

        wraps(made)(call)
        vars(call).update(
            {name: getattr(made, name) for name in _ATTRIBUTES if hasattr(made, name)}
        )
        return call

    def _state_of(self, transform: str, code: CodeType) -> _Function:
        """By its code, since `jax.grad(f)(x)` makes a new function in every step."""
        if (transform, code) not in self._functions:
            self._functions[transform, code] = _Function(transform)
        return self._functions[transform, code]

    @hooks.entry_point
    def _call(self, function: _Function, made: Any, arguments: Any, keywords: Any) -> Any:
        before = self._gradients_taken
        self._gradients_taken += function.transform not in _COMPILING
        result = made(*arguments, **keywords)
        function.takes_gradients |= self._gradients_taken > before  # a jit shows it when traced
        self._called.send(function, (arguments, keywords), result)
        return result

    def _see_call(self, function: _Function, inputs: Any, result: Any) -> None:
        progress.forwards += 1
        is_step = function is self._step_function
        is_ruled_out = self._step_function or function.tries >= _MAX_TRIES
        if is_ruled_out and not (is_step or function.takes_gradients):
            return
        leaves = self._jax.tree_util.tree_leaves(result)
        outputs = [leaf for leaf in leaves if isinstance(leaf, self._jax.Array)]
        if not outputs or isinstance(outputs[0], self._jax.core.Tracer):
            return
        scalars = [] if function.transform == "grad" else self._scalars_in(result, function)
        if is_step:
            self._end_step(scalars)
        elif scalars or function.takes_gradients:
            self._try_as_step(function, inputs, outputs, scalars)
        else:
            function.tries += 1

    def _try_as_step(
        self, function: _Function, inputs: Any, outputs: list[Any], scalars: list[Any]
    ) -> None:
        """Decide at two calls with no step between them, and count both. A later stage may win."""
        given = set(map(id, self._jax.tree_util.tree_leaves(inputs)))
        earlier = function.largest_result and function.largest_result()
        is_fed_back = earlier is not None and id(earlier) in given
        if function.called_at_step == progress.steps and (is_fed_back or function.takes_gradients):
            self._step_function = function
            # A scalar that is fed back is a weight, such as a bias.
            own = (at for at, scalar in enumerate(function.scalars) if id(scalar) not in given)
            self._loss_index = next(own, None)
            self._end_step(function.scalars)
            self._end_step(scalars)
            return
        if not function.tries:  # it has just been compiled
            self._recorder.meter.leave_out_time_since_last_step()
        function.tries += 1
        function.called_at_step, function.scalars = progress.steps, scalars
        with suppress(TypeError):
            function.largest_result = ref(max(outputs, key=lambda array: array.size))

    def _end_step(self, scalars: list[Any]) -> None:
        if self._loss_index is not None and self._loss_index < len(scalars):
            self._recorder.meter.loss.add(scalars[self._loss_index])
        progress.steps, progress.step = progress.steps + 1, progress.step + 1
        progress.activity = "train"
        self._recorder.end_step()

    def _scalars_in(self, result: Any, function: _Function) -> list[Any]:
        """Return the scalar floats that may be the loss, with one of that name first."""
        ndim = int(function.transform == "pmap")  # one for each device
        items = list(result) if isinstance(result, tuple | list) else [result]
        named = [item["loss"] for item in items if isinstance(item, Mapping) and "loss" in item]
        with_aux = items[0][:1] if isinstance(items[0], tuple) else ()  # ((loss, aux), gradients)
        return [
            item
            for item in (*named, *items, *with_aux)
            if isinstance(item, self._jax.Array) and item.ndim == ndim
            if "float" in item.dtype.name and item.is_fully_addressable
        ]


class _Function:
    """What is known of one of the user's functions, under one transform."""

    def __init__(self, transform: str) -> None:
        self.transform, self.tries, self.takes_gradients = transform, 0, False
        self.called_at_step: int | None = None  # these three are of its last call
        self.largest_result: ref[Any] | None = None
        self.scalars: list[Any] = []


def _users_code(function: Any) -> CodeType | None:
    function = function.func if isinstance(function, partial) else function
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code if code and is_user_file(code.co_filename) else None
