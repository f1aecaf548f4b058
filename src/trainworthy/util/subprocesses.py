"""A child process that is given requests and answers in lines, and that may crash or hang."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from trainworthy.util import pipes
from trainworthy.util.units import KIB

START_SECONDS = 10  # for an interpreter to start, on top of a time limit that may be tiny
_OUTPUT_BYTES, _TRACE_BYTES = 8 * KIB, 256 * KIB

Message = TypeVar("Message")


def dumped_frames(dump: str) -> list[tuple[str, int, str]]:
    """Read `faulthandler`'s stack of the thread that crashed, or else of the main one.

    Each frame is a file, a line and a function. The innermost is first.
    """
    threads = re.split(r"(?=(?:Current thread|Thread) 0x)", dump)  # the main one comes last
    stack = next((thread for thread in threads if thread.startswith("Current")), threads[-1])
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', stack)
    return [(file, int(line), function) for file, line, function in found]


class Child(Generic[Message]):
    """Nothing here blocks.

    `decode` makes a message of a line of its standard output. Other lines there are taken for
    `faulthandler`'s stacks. Of its standard error, only the end is kept.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        variables: Mapping[str, str],
        decode: Callable[[bytes], Message | None],
        *,
        new_session: bool = False,
    ) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            bufsize=0,
            env=variables,
            start_new_session=new_session,
        )
        streams = (self.process.stdin, self.process.stdout, self.process.stderr)
        self._streams = [stream for stream in streams if stream]
        self._stdin, stdout, self._stderr = (stream.fileno() for stream in self._streams)
        pipes.unblock(self._stdin)
        self.readers = {stdout, self._stderr}
        self._decode = decode
        self._unsent = self._unread = self._trace = self._output = b""

    @property
    def writers(self) -> set[int]:
        return {self._stdin} if self._unsent else set()

    @property
    def output(self) -> str:
        """The end of its standard error, in whole lines: half of a secret would not be masked."""
        is_cut = len(self._output) == _OUTPUT_BYTES
        output = self._output.partition(b"\n")[2] if is_cut else self._output
        return output.decode(errors="replace").strip()

    @property
    def has_timed_out(self) -> bool:
        """Whether `faulthandler`'s watchdog ended it."""
        return bool(re.search(rb"(?m)^Timeout \(", self._trace))

    @property
    def frames(self) -> list[tuple[str, int, str]]:
        return dumped_frames(self._trace.decode(errors="replace"))

    def clear_output(self) -> None:
        self._trace = self._output = b""

    def send(self, request: bytes) -> None:
        self._unsent += request
        try:
            self._unsent = self._unsent[os.write(self._stdin, self._unsent) :]
        except BlockingIOError:
            pass
        except OSError:  # it is dead, which its exit code will show
            self._unsent = b""

    def receive(self, ready: set[int]) -> list[Message]:
        """Serve those of its pipes that `pipes.wait` found ready."""
        if ready & self.writers:
            self.send(b"")
        return [message for pipe in ready & self.readers for message in self._read(pipe)]

    def drain(self) -> list[Message]:
        """Read what a dead process left. Bounded, since a grandchild may write forever."""
        rounds = (self.receive(pipes.wait(self.readers, (), 0)) for _ in range(64))
        return [message for messages in rounds for message in messages]

    def close(self) -> None:
        self._unsent, self.readers = b"", set()
        for stream in self._streams:
            stream.close()

    def _read(self, pipe: int) -> list[Message]:
        chunk, messages = os.read(pipe, 256 * KIB), []
        if not chunk:
            self.readers.discard(pipe)
        elif pipe == self._stderr:
            self._output = (self._output + chunk)[-_OUTPUT_BYTES:]
        else:
            *lines, rest = (self._unread + chunk).split(b"\n")
            self._unread = rest[: pipes.MAX_LINE_BYTES]
            for line in filter(None, lines):
                if message := self._decode(line):
                    messages.append(message)
                else:
                    self._trace = (self._trace + line + b"\n")[-_TRACE_BYTES:]
        return messages
