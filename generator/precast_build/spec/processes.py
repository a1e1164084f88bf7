"""Starts child processes, which end with their parent even when that is killed."""

import ctypes
import functools
import os
import signal
import sys
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1  # from linux/prctl.h
# `python -m` puts its working folder first on `sys.path`, and `-P` is only in Python 3.11.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def module_command(module: str) -> list[str]:
    """Like `python -m`, but a `numpy.py` in the working folder cannot take the place of NumPy."""
    return [sys.executable, "-c", _RUN_MODULE, module]


def ending_with_this_process() -> Callable[[], None]:
    """A function for a child to call first, as its `preexec_fn` or a pool's `initializer`.

    Linux then kills the child when the thread that started it ends.
    """
    _prctl()  # A forked child must not be the one that looks the symbol up.
    return functools.partial(_end_with, os.getpid())


def _end_with(parent: int) -> None:
    _prctl()(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # It ended before the request was made.
        os._exit(1)


@functools.cache
def _prctl() -> Callable[..., int]:
    return ctypes.CDLL(None).prctl
