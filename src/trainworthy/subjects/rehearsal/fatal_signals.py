"""What is left of a process that a signal ended: its launcher's words, and faulthandler's dump."""

from __future__ import annotations

import re
import signal

from trainworthy.agent.events import Frame
from trainworthy.agent.frames import AGENT_FOLDER, is_user_file
from trainworthy.util.subprocesses import dumped_frames

# As torchrun, multiprocessing and subprocess word it.
_SIGNAL = re.compile(r"exitcode *: -(\d+)|(?:with signal |Signals\.)(SIG\w+)")


def signals_in(text: str) -> list[int]:
    """Return the signals that a launcher says have ended its processes."""
    found = _SIGNAL.findall(text)
    return [int(number or getattr(signal, name, 0)) for number, name in found]


def dumped_stack(text: str) -> list[Frame]:
    """Return the frames of the thread that crashed, or else of the main one. Outermost first."""
    frames = [Frame(file, n, name, is_user_file(file)) for file, n, name in dumped_frames(text)]
    return [frame for frame in reversed(frames) if not frame.file.startswith(AGENT_FOLDER)]
