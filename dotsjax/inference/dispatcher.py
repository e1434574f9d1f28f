"""Feeds one thread-safe queue to the replicas' engines."""

import atexit
import functools
import queue
import threading
import weakref
from collections.abc import Iterable, Sequence

from dotsjax.engine.config import EngineConfig
from dotsjax.engine.engine import EngineOutput, EngineStats
from dotsjax.inference.engine_worker import EngineWorker, QueuedRequest
from dotsjax.inference.replica_set import ReplicaSet

# A request that needs another config is overtaken by at most this many batches.
_MAX_OVERTAKING_BATCHES = 8

type _OutputQueue = queue.SimpleQueue[tuple[QueuedRequest, EngineOutput] | None]


class Dispatcher:
    """A replica has threads only while it has requests: one steps its engine, and one delivers the outputs.

    Replicas take requests from the shared queue when they have free slots, so the least loaded one gets the next.
    """

    def __init__(self, replicas: ReplicaSet) -> None:
        self._workers = [EngineWorker(functools.partial(replicas.get_replica, i)) for i in range(len(replicas))]
        self._queue: dict[str, QueuedRequest] = {}  # oldest first
        self._condition = threading.Condition()
        self._threads: set[threading.Thread] = set()
        self._is_closed = False
        with _REGISTRY_LOCK:
            _DISPATCHERS.add(self)

    def add_requests(self, requests: Iterable[QueuedRequest]) -> None:
        """Never blocks. The requests become visible to the workers together."""
        with self._condition:
            self._queue.update((queued.request_id, queued) for queued in requests)
            self._start_workers()

    def abort_requests(self, request_ids: Iterable[str]) -> None:
        """Their `on_output` may still be called, and need not get a last output."""
        with self._condition:
            for request_id in request_ids:
                self._queue.pop(request_id, None)
                for worker in self._workers:
                    if request_id in worker.requests:
                        worker.aborted_ids.append(request_id)

    def get_stats(self) -> EngineStats:
        with self._condition:
            all_stats = [EngineStats(waiting_count=len(self._queue)), *(worker.stats for worker in self._workers)]
        return EngineStats(*map(sum, zip(*all_stats, strict=True)))

    def wait_until_idle(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: not self._threads)

    def warm_up(self, config: EngineConfig) -> None:
        """The dispatcher must be idle."""
        self._release_other_caches()
        with self._condition:
            for worker in self._workers:
                worker.warm_up(config)

    def release_idle_caches(self) -> None:
        with self._condition:
            for worker in self._workers:
                if not worker.is_running:
                    worker.release_cache()

    def close(self) -> None:
        """Drop all requests without a last output, and wait for the threads."""
        with self._condition:
            self._is_closed = True
        self.wait_until_idle()

    def _release_other_caches(self) -> None:
        """An engine sizes its pool as if its model were the only one in the process."""
        for dispatcher in _list_dispatchers():
            if dispatcher is not self:
                dispatcher.release_idle_caches()

    def _start_workers(self) -> None:
        """A further replica starts only for requests that the running ones have no slot for."""
        running = [worker for worker in self._workers if worker.is_running and worker.config]
        excess_count = len(self._queue) - sum(
            max(0, w.config.slot_count - len(w.requests)) for w in running if w.config
        )
        for worker in self._workers:
            if self._queue and not (worker.is_running or self._is_closed) and (excess_count > 0 or not running):
                worker.config = next(iter(self._queue.values())).config
                thread = threading.Thread(target=self._run_worker, args=(worker,), name="dotsjax-engine", daemon=True)
                thread.start()
                self._threads.add(thread)
                running.append(worker)
                worker.is_running, excess_count = True, excess_count - worker.config.slot_count

    def _run_worker(self, worker: EngineWorker) -> None:
        outputs: _OutputQueue = queue.SimpleQueue()
        delivery_thread = threading.Thread(
            target=self._deliver_outputs, args=(outputs,), name="dotsjax-output", daemon=True
        )
        delivery_thread.start()
        self._release_other_caches()
        while work := self._take_work(worker):
            step_outputs = worker.run_step(*work)
            with self._condition:
                for output in step_outputs:
                    queued = worker.requests[output.request_id]
                    if output.stop_reason:
                        del worker.requests[output.request_id]
                    outputs.put((queued, output))
        outputs.put(None)
        delivery_thread.join()
        with self._condition:
            self._threads.remove(threading.current_thread())
            self._condition.notify_all()

    def _deliver_outputs(self, outputs: _OutputQueue) -> None:
        """On its own thread, since reading an output's audio waits for the device."""
        for queued, output in iter(outputs.get, None):
            if not self._is_closed:
                queued.on_output(output)

    def _take_work(self, worker: EngineWorker) -> tuple[Sequence[QueuedRequest], Sequence[str]] | None:
        """The requests to add and the ids to abort before the next step. None stops the worker."""
        with self._condition:
            if self._is_closed or not (worker.requests or self._queue):
                worker.is_running = False
                return None
            if not worker.requests:
                worker.config, worker.overtake_count = next(iter(self._queue.values())).config, 0
            new_requests = self._select_requests(worker)
            for queued in new_requests:
                worker.requests[queued.request_id] = self._queue.pop(queued.request_id)
            aborted_ids, worker.aborted_ids = worker.aborted_ids, []
            self._start_workers()
            return new_requests, aborted_ids

    def _select_requests(self, worker: EngineWorker) -> list[QueuedRequest]:
        assert worker.config is not None
        slot_count = worker.config.slot_count
        free_count = max(0, slot_count - len(worker.requests))
        # A second batch waits in the engine, which encodes its prompts, unless other replicas could run it now.
        surplus_count = len(self._queue) - (len(self._workers) - 1) * slot_count
        max_count = max(free_count, min(surplus_count, 2 * slot_count - len(worker.requests)))
        selected, is_overtaking = list[QueuedRequest](), False
        for queued in self._queue.values():
            if len(selected) >= max_count or worker.overtake_count >= _MAX_OVERTAKING_BATCHES * slot_count:
                break
            if queued.config == worker.config:
                selected.append(queued)
                worker.overtake_count += is_overtaking
            else:
                is_overtaking = True
        return selected


_DISPATCHERS: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
_REGISTRY_LOCK = threading.Lock()


def _list_dispatchers() -> list[Dispatcher]:
    with _REGISTRY_LOCK:
        return list(_DISPATCHERS)


@atexit.register
def _close_dispatchers() -> None:
    """The interpreter crashes if it finalizes while a daemon thread is inside XLA."""
    for dispatcher in _list_dispatchers():
        dispatcher.close()
