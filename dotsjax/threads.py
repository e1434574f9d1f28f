"""Parallel maps over a stream, in bounded memory."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait


def map_ahead[T, U](
    executor: Executor, function: Callable[[T], U], items: Iterable[T], buffer_size: int = 64
) -> Iterator[U]:
    """`executor.map(..., buffersize=buffer_size)`, which Python 3.12 lacks."""
    pending: collections.deque[Future[U]] = collections.deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > buffer_size:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def map_unordered[T, U](
    executor: Executor, function: Callable[[T], U], items: Iterable[T], max_pending_count: int
) -> Iterator[U]:
    """Results in the order of completion. An error is raised after the results that are ready."""
    pending: set[Future[U]] = set()

    def collect_results(remaining_count: int) -> Iterator[U]:
        while len(pending) > remaining_count:
            done, _ = wait(pending, return_when=FIRST_COMPLETED)
            pending.difference_update(done)
            yield from (future.result() for future in sorted(done, key=lambda f: f.exception() is not None))

    for item in items:
        pending.add(executor.submit(function, item))
        yield from collect_results(max_pending_count - 1)
    yield from collect_results(0)
