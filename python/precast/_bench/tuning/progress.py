"""A progress bar on a terminal, beneath the lines that are printed meanwhile."""

from __future__ import annotations

import shutil
import sys
import time

_WIDTH = 30
_ERASE_LINE = "\r\x1b[K"


class Progress:
    """In a pipe or a log only the lines appear, each with the count so far."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._start = total, 0, time.monotonic()
        self._has_bar = sys.stderr.isatty()
        self._draw()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def add_work(self, steps: int) -> None:
        self._total += steps

    def advance(self) -> None:
        self._done += 1
        self._draw()

    def say(self, line: str) -> None:
        self.erase()
        print(f"[{self._done}/{self._total}] {printable(line)}", flush=True)
        self._draw()

    def erase(self) -> None:
        if self._has_bar:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)

    def _draw(self) -> None:
        if not self._has_bar:
            return
        filled = "#" * (_WIDTH * self._done // self._total)
        bar = f"Tuning [{filled:<{_WIDTH}}] {self._done}/{self._total}, {self.seconds:.0f} s"
        columns = shutil.get_terminal_size().columns
        print(_ERASE_LINE + bar[: columns - 1], end="", file=sys.stderr, flush=True)


def printable(line: str) -> str:
    """A pack's text must not steer a terminal."""
    return "".join(filter(str.isprintable, line))
