"""Shows on the terminal how far a long verification has come."""

from __future__ import annotations

import sys
import time

_QUIET_SECONDS = 1
_SECONDS_PER_UPDATE = 0.25


class Progress:
    """Keeps one line on the terminal up to date, once a verification has taken a second."""

    def __init__(self) -> None:
        streams = (sys.stderr, sys.__stderr__)  # during a build, FINN sends the first to its log
        self._terminal = next((stream for stream in streams if getattr(stream, "isatty", bool)()), None)
        self._start = time.monotonic()
        self._next_update = self._start + _QUIET_SECONDS
        self.activity = "first samples"

    def update(self) -> None:
        if self._terminal is not None and (now := time.monotonic()) >= self._next_update:
            line = f"\rverifying: {self.activity} ({now - self._start:.0f} s)\x1b[K"
            print(line, end="", file=self._terminal, flush=True)
            self._next_update = now + _SECONDS_PER_UPDATE

    def close(self) -> None:
        """Erase the line, if it was shown."""
        if self._next_update > self._start + _QUIET_SECONDS:
            print("\r\x1b[K", end="", file=self._terminal, flush=True)
