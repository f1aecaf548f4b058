"""Getting into the job's libraries, in a way that can neither crash them nor upset a compiler."""

from __future__ import annotations

import sys
import time
from _thread import get_ident
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any, Generic, ParamSpec, TypeVar

from . import channel
from .events import AgentFault
from .frames import traceback_frames

P = ParamSpec("P")
Function = TypeVar("Function", bound=Callable[..., Any])

_MAIN_THREAD = get_ident()

seconds_spent = 0.0  # in listeners, which a step's time must not include
_listening_since: float | None = None
_paused_threads: set[int] = set()
_entry_points: set[CodeType] = set()


def job_seconds() -> float:
    """A clock that stands still while our listeners run."""
    return (_listening_since or time.perf_counter()) - seconds_spent


@contextmanager
def on_the_jobs_clock() -> Iterator[None]:
    """In a listener: time that counts as the job's, such as the wait for its device."""
    global seconds_spent
    started = time.perf_counter()
    yield
    if get_ident() == _MAIN_THREAD:
        seconds_spent -= time.perf_counter() - started


def is_compiling() -> bool:
    """Whether torch.compile is tracing the caller. It becomes torch's own function."""
    return False


def _set_eval_frame(callback: object) -> object:
    """Switch torch.compile's frame evaluation, and return what it was. It becomes torch's own."""
    return None


def entry_point(function: Function) -> Function:
    """Mark a function that the job calls, so that torch.compile does not take it for a model.

    Called from compiled code it is still traced, so it must test `is_compiling()` first.
    """
    _entry_points.add(function.__code__)
    if skip := getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None):
        skip(function.__code__)
    return function


def is_entry(code: CodeType) -> bool:
    return code in _entry_points


@entry_point
def is_paused() -> bool:
    return get_ident() in _paused_threads


@contextmanager
def paused() -> Iterator[None]:
    """No signal is sent from this thread, so our own use of the job's model goes unseen."""
    thread, was_paused = get_ident(), is_paused()
    _paused_threads.add(thread)
    try:
        yield
    finally:
        if not was_paused:
            _paused_threads.discard(thread)


@entry_point
def uncompiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of ours from a place where torch.compile may be compiling each new frame."""
    before = _set_eval_frame(None)
    try:
        return function(*arguments)
    finally:
        _set_eval_frame(before)


@contextmanager
def reporting_faults(part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        report_fault(part, error)


def report_fault(part: str, error: BaseException) -> None:
    frames = traceback_frames(error.__traceback__, with_ours=True)
    channel.emit(AgentFault(part=part, error=f"{type(error).__name__}: {error}", frames=frames))


class Signal(Generic[P]):
    """Something that the job did. A listener that raises is reported, and never called again."""

    def __init__(self) -> None:
        self.listeners: list[Callable[P, object]] = []

    def connect(self, listener: Callable[P, object]) -> None:
        self.listeners = [*self.listeners, listener]  # a new list, as one may be relaying

    def disconnect(self, listener: Callable[P, object]) -> None:
        """It may be gone already, as when a listener disconnects itself and then raises."""
        self.listeners = [other for other in self.listeners if other != listener]

    @entry_point
    def send(self, *arguments: P.args, **keywords: P.kwargs) -> None:
        # One frame for all of this, since a watched step sends many, each with cold caches.
        global seconds_spent, _listening_since
        if is_compiling() or not self.listeners or (thread := get_ident()) in _paused_threads:
            return
        eval_frame, started = _set_eval_frame(None), time.perf_counter()
        is_timed = thread == _MAIN_THREAD  # another thread's listeners do not hold the job up
        if is_timed:
            _listening_since = started
        _paused_threads.add(thread)
        try:
            self.relay(*arguments, **keywords)
        finally:
            _paused_threads.discard(thread)
            if is_timed:
                seconds_spent += time.perf_counter() - started
                _listening_since = None
            _set_eval_frame(eval_frame)

    def relay(self, *arguments: P.args, **keywords: P.kwargs) -> None:
        """Send it from a listener of another signal, in which `send` does nothing."""
        for listener in self.listeners:
            try:
                listener(*arguments, **keywords)
            except Exception as error:
                self.disconnect(listener)
                report_fault(listener.__module__.partition(".")[2], error)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replace a function or method by `around(original, *arguments, **keywords)`.

    Compiled code and paused threads get the original. A name that this version of the library
    lacks is passed over.
    """
    original = getattr(owner, name, None)
    if original is None:
        return
    entry_point(around)

    @entry_point
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if is_compiling() or get_ident() in _paused_threads:
            return original(*arguments, **keywords)
        return around(original, *arguments, **keywords)

    setattr(owner, name, wraps(original)(wrapper))


def when_imported(name: str, patch: Callable[[ModuleType], object]) -> None:
    """Call `patch` right after the job imports this module, so the order of imports is its own."""
    if name in sys.modules:
        _apply(patch, sys.modules[name])
        return
    _finder.patches.setdefault(name, []).append(patch)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def _apply(patch: Callable[[ModuleType], object], module: ModuleType) -> None:
    with reporting_faults(getattr(patch, "func", patch).__module__.partition(".")[2]):
        patch(module)


class _Finder:
    def __init__(self) -> None:
        self.patches: dict[str, list[Callable[[ModuleType], object]]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.patches:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        loader: Any = spec and spec.loader
        if loader is None or isinstance(loader, type):  # a class loads many modules
            return spec
        execute = loader.exec_module

        @entry_point
        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            for patch in self.patches.pop(module.__name__, ()):
                _apply(patch, module)

        loader.exec_module = exec_module
        return spec


def _meet_dynamo(eval_frame: ModuleType) -> None:
    global is_compiling, _set_eval_frame
    torch = sys.modules["torch"]
    # Dynamo knows this function, and takes it as true while it traces.
    is_compiling = getattr(torch.compiler, "is_dynamo_compiling", is_compiling)
    _set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
    for code in (*_entry_points, is_compiling.__code__):
        eval_frame.skip_code(code)


def respect_torch_compile() -> None:
    when_imported("torch._dynamo.eval_frame", _meet_dynamo)


_finder = _Finder()
