"""Stacks, and which of their lines are the user's own."""

from __future__ import annotations

import os
import re
import sys
from functools import lru_cache
from types import FrameType, TracebackType

from .events import Frame

AGENT_FOLDER = os.path.dirname(os.path.abspath(__file__)) + os.sep
MAX_FRAMES = 80
_OUR_PACKAGE = os.path.dirname(AGENT_FOLDER.rstrip(os.sep)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_START_FOLDER = os.getcwd()
# These are libraries even where they are installed from a checkout.
_LIBRARIES = ("torch", "transformers", "accelerate", "lightning", "jax", "datasets")


@lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    """Whether this is the job's own code: no part of Python, an installed package or the agent."""
    parts = path.split(os.sep)
    homes = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    return not (
        path.startswith(("<", _STANDARD_LIBRARY, _OUR_PACKAGE))
        or "site-packages" in parts
        or "dist-packages" in parts
        or "torchinductor_" in path
        or any(home and path.startswith(os.path.dirname(home) + os.sep) for home in homes)
        or os.path.dirname(path) == os.path.dirname(sys.executable)  # a console script
    )


def installed_package(path: str) -> str | None:
    """The top-level package of a file in `site-packages`."""
    found = re.search(r".*/(?:site|dist)-packages/([^/]+)", path)
    return found[1] if found else None


def stack_of(frame: FrameType | None) -> list[Frame]:
    """The frames from the outermost down to this one, without the agent's."""
    frames = []
    while frame is not None:
        frames.append(_describe(frame, frame.f_lineno))
        frame = frame.f_back
    return _visible(frames[::-1])


def traceback_frames(traceback: TracebackType | None, with_ours: bool = False) -> list[Frame]:
    frames = []
    while traceback is not None:
        frames.append(_describe(traceback.tb_frame, traceback.tb_lineno))
        traceback = traceback.tb_next
    return frames[-MAX_FRAMES:] if with_ours else _visible(frames)


def innermost_user_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def user_line() -> Frame | None:
    """The line of the user's code that led to this call."""
    frame = innermost_user_frame(sys._getframe(1))
    return frame and _describe(frame, frame.f_lineno)


def _describe(frame: FrameType, line: int | None) -> Frame:
    file = frame.f_code.co_filename
    path = file if file.startswith("<") else os.path.normpath(os.path.join(_START_FOLDER, file))
    return Frame(path, line or 0, frame.f_code.co_name, is_user_file(file))


def _visible(frames: list[Frame]) -> list[Frame]:
    frames = [frame for frame in frames if not frame.file.startswith(AGENT_FOLDER)]
    outer, inner = frames[:-MAX_FRAMES], frames[-MAX_FRAMES:]
    return [*[frame for frame in outer if frame.is_users][-5:], *inner]
