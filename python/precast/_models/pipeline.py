"""Passes items through stages that each have a thread, and gives them back in their order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")


def pipelined(
    items: Iterator[_Item], stages: Sequence[Callable[[_Item], None]]
) -> Generator[_Item, None, None]:
    """It takes items in the caller's thread, and holds at most one more than there are stages.

    An error, of a stage or of `items`, is raised in its item's place. The threads end with the
    generator, however that ends.
    """
    workers = [ThreadPoolExecutor(1, f"precast-stage-{number}") for number in range(len(stages))]
    waiting: deque[tuple[_Item, Future[None]]] = deque()
    failure = None
    try:
        while True:
            try:
                item = next(items)
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            done = workers[0].submit(stages[0], item)
            for worker, stage in zip(workers[1:], stages[1:], strict=True):
                done = worker.submit(_after, done, stage, item)
            waiting.append((item, done))
            if len(waiting) > len(stages):
                yield _oldest(waiting)
        while waiting:
            yield _oldest(waiting)
        if failure:
            raise failure
    finally:
        for worker in workers:
            worker.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.shutdown()


def _after(earlier: Future[None], stage: Callable[[_Item], None], item: _Item) -> None:
    earlier.result()
    stage(item)


def _oldest(waiting: deque[tuple[_Item, Future[None]]]) -> _Item:
    item, done = waiting.popleft()
    done.result()
    return item
