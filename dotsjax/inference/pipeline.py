"""Admission of requests from any thread: reads their inputs in a thread pool, and hands them to the dispatcher."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from dotsjax.engine.config import EngineConfig
from dotsjax.engine.request import EngineRequest
from dotsjax.errors import GenerationError, format_error
from dotsjax.inference.replica_set import ReplicaSet
from dotsjax.inference.request_state import RequestContext, RequestState

type ConfigChooser = Callable[[Sequence[EngineRequest]], EngineConfig]
# Requests beyond this many for each slot wait unread, so their recordings take no memory.
_ACTIVE_REQUESTS_PER_SLOT = 4
_MIN_ACTIVE_COUNT, MAX_LOOKAHEAD_REQUEST_COUNT = 64, 1024


class RequestPipeline:
    def __init__(self, context: RequestContext, replicas: ReplicaSet) -> None:
        self.context, self.replicas = context, replicas
        self.input_executor = ThreadPoolExecutor(min(16, os.cpu_count() or 1) + 1, "dotsjax-input")
        self._condition, self._pause_lock = threading.Condition(), threading.Lock()
        self._backlog: collections.deque[tuple[RequestState, ConfigChooser, int]] = collections.deque()
        self._active_count, self._is_paused = 0, False

    def get_lookahead_count(self, slot_count: int | None = None) -> int:
        """How many requests are read before they can run, to keep `slot_count` slots of every replica full."""
        selector = self.context.selector
        total_slot_count = (slot_count or selector.slot_count or selector.profile.max_slot_count) * len(self.replicas)
        return min(max(_ACTIVE_REQUESTS_PER_SLOT * total_slot_count, _MIN_ACTIVE_COUNT), MAX_LOOKAHEAD_REQUEST_COUNT)

    def submit_request(self, state: RequestState, choose_config: ConfigChooser, slot_count: int | None = None) -> None:
        """Read and dispatch a request in the background. Never blocks."""
        with self._condition:
            self._backlog.append((state, choose_config, self.get_lookahead_count(slot_count)))
        self._start_backlog()

    def dispatch_request(self, state: RequestState, config: EngineConfig | None) -> None:
        """Dispatch a request that the caller has read. It waits while the pipeline is paused."""
        with self._condition:
            self._condition.wait_for(lambda: not self._is_paused)
            self._active_count += 1
        state.dispatch(config, self._finish_request)

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Waits until no request is in progress, and holds back new ones."""
        with self._pause_lock:
            try:
                with self._condition:
                    self._is_paused = True
                    self._condition.wait_for(lambda: not self._active_count)
                self.context.dispatcher.wait_until_idle()
                yield
            finally:
                with self._condition:
                    self._is_paused = False
                    self._condition.notify_all()
                self._start_backlog()

    def _start_backlog(self) -> None:
        while True:
            with self._condition:
                if self._is_paused or not self._backlog or self._active_count >= self._backlog[0][2]:
                    return
                state, choose_config, _ = self._backlog.popleft()
                self._active_count += 1
            try:
                self.input_executor.submit(self._read_and_dispatch, state, choose_config)
            except RuntimeError as error:  # the interpreter is exiting
                state.abort(GenerationError(format_error(error)))
                self._release_request()

    def _read_and_dispatch(self, state: RequestState, choose_config: ConfigChooser) -> None:
        state.read_input()
        state.dispatch(
            choose_config(state.estimated_segments) if state.estimated_segments else None, self._finish_request
        )

    def _finish_request(self) -> None:
        self._release_request()
        self._start_backlog()

    def _release_request(self) -> None:
        with self._condition:
            self._active_count -= 1
            self._condition.notify_all()
