"""Runs many requests in bounded memory, and yields their audio chunks and results as they are ready."""

import contextvars
import functools
import itertools
import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Self

from dotsjax.audio.waveform import Waveform
from dotsjax.engine.config import EngineConfig
from dotsjax.engine.sampler import Sampler
from dotsjax.errors import InputError
from dotsjax.inference.pipeline import MAX_LOOKAHEAD_REQUEST_COUNT, RequestPipeline
from dotsjax.inference.request_state import RequestState
from dotsjax.inference.requests import Request, check_request_type
from dotsjax.inference.result import Result
from dotsjax.inference.sampler_options import choose_sampler
from dotsjax.runtime.compilation import compile_functions

type Event = Waveform | Result
_MAX_WINDOW_SIZE = 256
_INVALID_SAMPLER = Sampler("", 0, is_guided=False)


class _RequestGroup:
    """The requests of one call. Leaving its context aborts those whose results were not consumed."""

    def __init__(self, pipeline: RequestPipeline) -> None:
        self._context, self._lock = pipeline.context, threading.Lock()
        self._states: dict[int, RequestState] = {}
        self.events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self.is_closed = False
        self.iterator_error: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self.is_closed = True
        for state in self._states.values():
            state.abort()

    def __len__(self) -> int:
        return len(self._states)

    def read_requests(self, requests: Iterable[Request]) -> Iterator[tuple[int, Request]]:
        """An error is kept in `iterator_error`, so that the earlier requests get their results first."""
        try:
            for index, request in enumerate(requests):
                check_request_type(request, f"request {index}")
                yield index, request
        except Exception as error:
            self.iterator_error = error

    def create_state(self, index: int, request: Request) -> RequestState:
        state = RequestState(self._context, request, self.events.put, index)
        with self._lock:
            if self.is_closed:
                state.abort()
            else:
                self._states[index] = state
        return state

    def get_event(self) -> Event | None:
        if isinstance(event := self.events.get(), Result):
            with self._lock:
                del self._states[event.index]
        return event


def run_on_arrival(
    pipeline: RequestPipeline, requests: Iterable[Request], slot_count: int | None
) -> Generator[Event, None, None]:
    """Start each request as it arrives. Another thread reads `requests`, which may block."""
    lookahead_count = pipeline.get_lookahead_count(slot_count)
    permits = threading.Semaphore(lookahead_count - 1)
    choose_config = functools.partial(pipeline.context.selector.choose_for_iterator, slot_count=slot_count)

    def submit_requests() -> None:
        try:
            for index, request in group.read_requests(requests):
                pipeline.submit_request(group.create_state(index, request), choose_config, slot_count)
                permits.acquire()
                if group.is_closed:
                    return
        except BaseException as error:  # such as SystemExit, which belongs to the caller's thread
            group.iterator_error = error
        finally:
            group.events.put(None)

    try:
        with _RequestGroup(pipeline) as group:
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=(submit_requests,), name="dotsjax-iterator", daemon=True).start()
            is_exhausted, result_count, refill_count = False, 0, lookahead_count // 4
            while group or not is_exhausted:
                if (event := group.get_event()) is None:
                    is_exhausted = True
                    continue
                if isinstance(event, Result) and (result_count := result_count + 1) % refill_count == 0:
                    permits.release(refill_count)
                yield event
    finally:
        permits.release()
    if group.iterator_error:
        group.iterator_error.add_note(
            "`generate` read `requests` on another thread; `read_ahead=True` uses the caller's"
        )
        raise group.iterator_error


def run_in_windows(
    pipeline: RequestPipeline, requests: Iterable[Request], slot_count: int | None
) -> Generator[Event, None, None]:
    """Read ahead on the caller's thread, to group requests by sampler, size the engine and run the longest first."""
    with _RequestGroup(pipeline) as group:
        dispatched_count = 0

        def drain_events(max_dispatched_count: int) -> Iterator[Event]:
            nonlocal dispatched_count
            while dispatched_count > max_dispatched_count:
                event = group.get_event()
                assert event is not None
                dispatched_count -= isinstance(event, Result)
                yield event

        for state, config in _plan_windows(pipeline, group, requests, slot_count):
            pipeline.dispatch_request(state, config)
            dispatched_count += 1
            # Refilled a batch at a time, so that a caller who runs other requests between results still gets batches.
            total_slot_count = (config.slot_count if config else 1) * len(pipeline.replicas)
            if dispatched_count > 3 * total_slot_count:
                yield from drain_events(2 * total_slot_count)
        yield from drain_events(0)
    if group.iterator_error:
        raise group.iterator_error


def _plan_windows(
    pipeline: RequestPipeline, group: _RequestGroup, requests: Iterable[Request], slot_count: int | None
) -> Iterator[tuple[RequestState, EngineConfig | None]]:
    """Requests with their config, for which the functions are compiled. The next window is read meanwhile."""
    configs: dict[Sampler, EngineConfig] = {}
    windows = _read_windows(pipeline, group, requests, slot_count)
    for window, next_window in itertools.pairwise(itertools.chain(windows, [None])):
        assert window is not None
        sampler, futures = window
        states = [future.result() for future in futures]
        futures.clear()  # or they would keep the audio of every finished request
        if segments := [segment for state in states for segment in state.estimated_segments]:
            has_more_requests = next_window is not None and next_window[0] == sampler
            configs[sampler] = config = pipeline.context.selector.choose_for_collection(
                segments, slot_count, has_more_requests=has_more_requests, previous=configs.get(sampler)
            )
            replica_count = len(pipeline.replicas) if has_more_requests else -(-len(segments) // config.slot_count)
            replicas = map(pipeline.replicas.get_replica, range(min(replica_count, len(pipeline.replicas))))
            if config.min_page_count == config.max_page_count:
                compile_functions(
                    f for r in replicas for f in r.list_functions(config, config.max_page_count, segments)
                )
        states.sort(key=lambda state: state.priority)
        while states:
            yield states.pop(), configs.get(sampler)


def _read_windows(
    pipeline: RequestPipeline, group: _RequestGroup, requests: Iterable[Request], slot_count: int | None
) -> Iterator[tuple[Sampler, list[Future[RequestState]]]]:
    model_config = pipeline.replicas.get_replica().config

    def get_sampler(item: tuple[int, Request]) -> Sampler:
        try:
            return choose_sampler(model_config, item[1])[0]
        except InputError:  # reported when the request is read
            return _INVALID_SAMPLER

    def read_input(state: RequestState) -> RequestState:
        state.read_input()
        return state

    window_size = min(pipeline.get_lookahead_count(slot_count), _MAX_WINDOW_SIZE)
    for lookahead in itertools.batched(group.read_requests(requests), MAX_LOOKAHEAD_REQUEST_COUNT):
        for sampler, items in itertools.groupby(sorted(lookahead, key=get_sampler), key=get_sampler):
            for window in itertools.batched(items, window_size):
                states = itertools.starmap(group.create_state, window)
                yield sampler, [pipeline.input_executor.submit(read_input, state) for state in states]
