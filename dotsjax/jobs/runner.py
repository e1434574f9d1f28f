"""The control flow of every resumable job: locking, host partitioning, resuming, writing and merging."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, Protocol

from etils import epath

from dotsjax.storage import lock
from dotsjax.threads import map_ahead

type Partition = Literal["strided", "contiguous"]


@dataclass
class JobStats:
    """The counts are this host's manifest rows."""

    row_count: int = 0
    reused_count: int = 0
    generated_count: int = 0
    failed_count: int = 0
    audio_seconds: float = 0.0  # processed in this run
    is_merged: bool = False  # every host has finished, and the combined output is written

    @property
    def done_count(self) -> int:
        return self.reused_count + self.generated_count + self.failed_count


type ProgressCallback = Callable[[JobStats], None]


class ProgressTracker:
    """Thread-safe."""

    def __init__(self, stats: JobStats, on_progress: ProgressCallback | None) -> None:
        self._stats, self._on_progress, self._lock = stats, on_progress, threading.Lock()

    def add(self, *, reused: int = 0, generated: int = 0, failed: int = 0, audio_seconds: float = 0.0) -> None:
        with self._lock:
            self._stats.reused_count += reused
            self._stats.generated_count += generated
            self._stats.failed_count += failed
            self._stats.audio_seconds += audio_seconds
            if self._on_progress:
                self._on_progress(self._stats)


class Job[Item, Output](Protocol):
    """An item is the unit of resuming. `is_complete` and `write_output` are called from several threads."""

    output_directory: epath.Path
    lock_name: str  # hosts with the same name may share the directory
    item_count: int
    partition: Partition
    io_thread_count: int

    def count_rows(self, indices: range) -> int:
        """The manifest rows in these items."""
        return len(indices)

    def check_ownership(self) -> None:
        """Raises `InputError` if the job would overwrite a file that it did not create. It writes nothing."""

    def initialize_output(self) -> None:
        """Writes or checks the directory's metadata."""

    def iterate_items(self, indices: range) -> Iterable[Item]: ...

    def is_complete(self, item: Item) -> bool: ...

    def process_items(
        self, items: Iterator[Item], progress: ProgressTracker
    ) -> Generator[tuple[Item, Output], None, None]:
        """Called only if there is an item. It may batch and reorder them."""

    def write_output(self, item: Item, output: Output) -> None:
        """If it is interrupted, the item must not count as complete."""

    def merge_outputs(self, executor: Executor) -> bool:
        """False until every host has finished."""


def get_host_indices(item_count: int, partition: Partition, host_index: int, host_count: int) -> range:
    if partition == "strided":
        return range(host_index, item_count, host_count)
    return range(host_index * item_count // host_count, (host_index + 1) * item_count // host_count)


def run_job[Item, Output](
    job: Job[Item, Output], *, host_index: int = 0, host_count: int = 1, on_progress: ProgressCallback | None = None
) -> JobStats:
    indices = get_host_indices(job.item_count, job.partition, host_index, host_count)
    stats = JobStats(job.count_rows(indices))
    progress = ProgressTracker(stats, on_progress)
    job.check_ownership()
    with (
        lock.acquire_lock(job.output_directory, job.lock_name, host_index),
        ThreadPoolExecutor(job.io_thread_count, "dotsjax-io") as executor,
    ):
        job.initialize_output()
        with contextlib.closing(_iterate_pending_items(job, indices, executor, progress)) as items:
            if first_items := list(itertools.islice(items, 1)):
                with contextlib.closing(job.process_items(itertools.chain(first_items, items), progress)) as outputs:
                    _write_outputs(job, outputs, executor)
        stats.is_merged = job.merge_outputs(executor)
    return stats


def _iterate_pending_items[Item, Output](
    job: Job[Item, Output], indices: range, executor: Executor, progress: ProgressTracker
) -> Generator[Item, None, None]:
    checked_items = map_ahead(executor, lambda item: (item, job.is_complete(item)), job.iterate_items(indices))
    for index, (item, is_complete) in zip(indices, checked_items, strict=True):
        if is_complete:
            progress.add(reused=job.count_rows(range(index, index + 1)))
        else:
            yield item


def _write_outputs[Item, Output](
    job: Job[Item, Output], outputs: Iterable[tuple[Item, Output]], executor: Executor
) -> None:
    """No write is cancelled, so an output that was computed before an error or Ctrl-C is kept."""
    writes: collections.deque[Future[None]] = collections.deque()
    for item, output in outputs:
        writes.append(executor.submit(job.write_output, item, output))
        while writes and (writes[0].done() or len(writes) > 2 * job.io_thread_count):
            writes.popleft().result()
    for write in writes:
        write.result()
