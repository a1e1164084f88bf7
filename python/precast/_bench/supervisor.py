"""Runs kernels in a worker process, so that a crash or a hang loses only what was running.

A worker announces each piece of work before the GPU starts on it, so the blame is known.
"""

from __future__ import annotations

import multiprocessing
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from precast._spec.errors import DriverError, InputError, PrecastError
from precast._spec.processes import ending_with_this_process, module_command

SETUP_SECONDS = 300  # for anything that was not announced, such as making a large weight

Work = dict[str, Any]


class SetupError(InputError):
    """A mistake for which no kernel is to blame. It ends the command, with just its message."""


class Channel:
    """The worker's end of the pipe to its supervisor."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor, readable=False)

    def announce(self, work: Work | None) -> None:
        """Names the work that is to blame if the worker stops now. None stands for setting up."""
        self._connection.send(("running", work))

    def report(self, work: Work, fault: str | None = None) -> None:
        """Hands in finished work, with what was wrong with it under "error"."""
        self._connection.send(("result", work if fault is None else work | {"error": fault}))

    def give_up(self, cause: str) -> None:
        self._connection.send(("failed", cause))

    def refuse(self, error: SetupError) -> None:
        self._connection.send(("refused", str(error)))


def serve(main: Callable[..., None]) -> None:
    """Runs a worker's `main` with its channel, and the arguments that `supervise` was given."""
    descriptor, *arguments = sys.argv[1:]
    channel = Channel(int(descriptor))
    try:
        main(channel, *arguments)
    except SetupError as error:
        channel.refuse(error)
        sys.exit(1)
    except PrecastError as error:
        channel.give_up(str(error))
        sys.exit(1)


def supervise(
    module: str, arguments: list[str], timeout: float, record: Callable[[Work], None]
) -> bool:
    """Whether the worker got through. If not, the work that stopped it is recorded with "error"."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with sender:  # The pipe ends only when the worker's is the last copy of this end.
        worker = subprocess.Popen(
            [*module_command(module), str(sender.fileno()), *arguments],
            pass_fds=[sender.fileno()],
            preexec_fn=ending_with_this_process(),
        )
    with receiver, worker:
        try:
            running, cause = _follow(receiver, timeout, record)
            if cause is None:
                cause = _cause_of_end(worker)
        finally:
            worker.kill()  # One that holds torch and a broken GPU is slow to end by itself.
    if cause is None:
        return True
    if running is None:
        raise DriverError(
            f"the worker stopped outside any kernel ({cause}): fix that, and run again to resume"
        )
    record(running | {"error": cause})
    return False


def _follow(
    receiver: Connection, timeout: float, record: Callable[[Work], None]
) -> tuple[Work | None, str | None]:
    """Records results until no more come. Gives the unfinished work, and any known cause."""
    running = None
    while receiver.poll(timeout if running else SETUP_SECONDS):
        try:
            event, value = receiver.recv()
        except EOFError:
            return running, None
        if event == "refused":
            raise SetupError(value)
        if event == "failed":
            return running, value
        if event == "running":
            running = value
        else:
            running = None
            record(value)
    return running, "it hung"


def _cause_of_end(worker: subprocess.Popen[bytes]) -> str | None:
    """What was wrong with a worker that has closed its pipe, or None if it ended well."""
    try:
        status = worker.wait(SETUP_SECONDS)
    except subprocess.TimeoutExpired:
        return "it hung"
    return f"it crashed with status {status}" if status else None
