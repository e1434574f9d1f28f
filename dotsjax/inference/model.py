"""The loaded model that users call."""

import asyncio
import contextlib
import functools
import numbers
import queue
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence, Sized
from concurrent.futures import Future
from typing import Any

import jax

from dotsjax.audio.sources import AudioSource
from dotsjax.audio.waveform import Waveform
from dotsjax.checkpoint.base import Checkpoint
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.constants import ATTENTIONS, DEFAULT_MODEL, PRECISIONS, Precision
from dotsjax.engine.engine import EngineStats
from dotsjax.engine.memory import estimate_cache_bytes
from dotsjax.engine.replica import Replica
from dotsjax.engine.state import get_page_bytes
from dotsjax.errors import DeviceError, InputError
from dotsjax.inference.bulk import Event, run_in_windows, run_on_arrival
from dotsjax.inference.config_selector import ConfigSelector
from dotsjax.inference.dispatcher import Dispatcher
from dotsjax.inference.input_processor import InputProcessor
from dotsjax.inference.pipeline import RequestPipeline
from dotsjax.inference.replica_set import ReplicaSet
from dotsjax.inference.request_state import Listener, RequestContext, RequestState
from dotsjax.inference.requests import Edit, GenerationOptions, Request, Speak, check_request_type
from dotsjax.inference.result import Result
from dotsjax.inference.sampler_options import choose_sampler
from dotsjax.runtime.compilation import TimingStats, compile_functions, use_compilation_cache
from dotsjax.runtime.sharding import make_mesh
from dotsjax.storage.paths import PathLike
from dotsjax.text.instruction import Instruction

MAX_SLOT_COUNT = 1024


def load(
    model_name_or_path: PathLike = DEFAULT_MODEL,
    *,
    revision: str | None = None,
    precision: str | None = None,
    mesh: str | None = None,
    attention: str = "paged",
    slots: int | None = None,
) -> "Model":
    """Load a Hub id, a PyTorch checkpoint or a dotsjax checkpoint.

    `precision` is "float32" (the default on a CPU) or "bfloat16" (the default elsewhere).
    `mesh`, such as "tensor=2", shards each replica of the weights; by default every local device holds a whole one.
    `attention` is "paged", which reads only the filled pages of a cache, or "plain", which reads it in one piece.
    `slots` fixes the batch size of each replica for every call.
    """
    checkpoint = open_checkpoint(model_name_or_path, revision)
    model = Model(checkpoint, precision=precision, mesh=mesh, attention=attention, slots=slots)
    model.get_replica()
    return model


def choose_precision(precision: str | None) -> Precision:
    if precision is None:
        return "float32" if jax.default_backend() == "cpu" else "bfloat16"
    if (name := str(precision).lower()) not in PRECISIONS:
        raise InputError(f"precision must be float32 or bfloat16, not {precision!r}")
    return PRECISIONS[name]


class Model:
    """Every method is thread-safe. Concurrent calls share a batch; in bfloat16, blocking ones only after `warm_up`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        precision: str | None = None,
        mesh: str | None = None,
        attention: str = "paged",
        slots: int | None = None,
        devices: Sequence[Any] | None = None,
    ) -> None:
        """Weights are read when they are first needed; `load` reads them at once."""
        if attention not in ATTENTIONS:
            raise InputError(f"attention must be {' or '.join(ATTENTIONS)}, not {attention!r}")
        _check_slot_count(slots)
        use_compilation_cache()
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self.sample_rate, self.precision = self.config.vae.sample_rate, choose_precision(precision)
        self.timing_stats, self.input_processor = TimingStats(), InputProcessor(self.config, checkpoint.tokenizer)
        device_mesh = make_mesh(devices or jax.local_devices(), mesh)
        self._replicas = ReplicaSet(checkpoint, device_mesh, self.precision, self.timing_stats)
        self._dispatcher, self.replica_count = Dispatcher(self._replicas), len(self._replicas)
        self._attention, self._slot_count, self._lock = attention, slots, threading.Lock()
        self._pipeline: RequestPipeline | None = None

    def edit(self, source_audio: AudioSource, instruction: str | Instruction, **options: Any) -> Result:
        """Edit a recording, given in any form of `AudioSource`. See `Edit` for the options."""
        return self.run(Edit(source_audio=source_audio, instruction=instruction, **options))  # type: ignore[arg-type]

    def speak(self, text: str, **options: Any) -> Result:
        """Speak a text. See `Speak` for the options."""
        return self.run(Speak(text=text, **options))

    def run(self, request: Request, progress: Callable[[float], None] | None = None) -> Result:
        """Wait for one request. A failure raises its error."""
        with contextlib.closing(self._iterate_events(request, is_streaming=False)) as events:
            (result,) = self._iterate_results(events, progress)
        if result.error:
            raise result.error
        return result

    def submit(self, request: Request) -> Future[Result]:
        """Start a request without blocking. A failure is the future's exception, and `cancel` aborts the request."""
        future: Future[Result] = Future()

        def resolve_future(result: Result) -> None:
            if not future.set_running_or_notify_cancel():
                return
            if result.error:
                future.set_exception(result.error)
            else:
                future.set_result(result)

        def handle_event(event: Event) -> None:
            if isinstance(event, Result):  # on a new thread, since the future's callbacks may block or call the model
                threading.Thread(target=resolve_future, args=(event,), name="dotsjax-future", daemon=True).start()

        def abort_request(_: Future[Result]) -> None:
            if state := get_state():
                state.abort()

        # A weak reference, so that a finished future does not keep the request's recording.
        get_state = weakref.ref(self._start_request(request, handle_event, is_streaming=False, is_blocking=False))
        future.add_done_callback(abort_request)
        return future

    def generate(
        self,
        requests: Iterable[Request],
        *,
        ordered: bool = True,
        slots: int | None = None,
        progress: Callable[[float], None] | None = None,
        read_ahead: bool | None = None,
    ) -> Generator[Result, None, None]:
        """A result for each request, in their order or, if not `ordered`, as they finish.

        A request that fails gives a result with an `error` and does not affect the others.
        If `requests` raises, the requests before that point finish first.
        `slots` is the batch size of each replica, by default chosen from its memory and the requests.
        `progress` is called with the seconds of each new chunk of audio.
        With `read_ahead`, the default for a collection, `requests` is read ahead on this thread and the batch is sized
        for it. Without, the default for an iterator, another thread reads it and starts each request as it arrives.
        """
        _check_slot_count(slots)
        run = run_in_windows if (isinstance(requests, Sized) if read_ahead is None else read_ahead) else run_on_arrival
        buffered: dict[int, Result] = {}
        next_index = 0
        with contextlib.closing(run(self._get_pipeline(), requests, slots)) as events:
            for result in self._iterate_results(events, progress):
                if isinstance(result.error, DeviceError):
                    raise result.error
                buffered[result.index if ordered else next_index] = result
                while next_index in buffered:
                    yield buffered.pop(next_index)
                    next_index += 1

    def stream(self, request: Request) -> Generator[Waveform, None, None]:
        """The request's audio in chunks, as soon as each is ready. A failure raises after the chunks before it."""
        with contextlib.closing(self._iterate_events(request, is_streaming=True)) as events:
            for event in events:
                if not isinstance(event, Result):
                    yield event
                elif event.error:
                    raise event.error

    async def stream_async(self, request: Request) -> AsyncGenerator[Waveform, None]:
        """`stream` for asyncio. Closing it, or cancelling the task that awaits it, aborts the request."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def forward_event(event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        state = self._start_request(request, forward_event, is_streaming=True, is_blocking=False)
        try:
            while not isinstance(event := await events.get(), Result):
                yield event
        finally:
            state.abort()
        if event.error:
            raise event.error

    def warm_up(
        self, *, num_steps: int | None = None, ode_method: str | None = None, guidance_scale: float | None = None
    ) -> None:
        """Compile all that requests with the sampler of these options can run, and allocate the KV pool."""
        options: dict[str, Any] = {"num_steps": num_steps, "ode_method": ode_method, "guidance_scale": guidance_scale}
        sampler, _ = choose_sampler(self.config, GenerationOptions(**options))
        pipeline = self._get_pipeline()
        with pipeline.pause():
            configs = pipeline.context.selector.mark_warm(sampler)
            replicas = map(self.get_replica, range(self.replica_count))
            compile_functions(f for r in replicas for c in configs for f in r.list_functions(c, c.max_page_count))
            self._dispatcher.warm_up(configs[-1])

    def update_weights(self, weights: Mapping[str, Any]) -> None:
        """Replace weights, named and shaped as in a checkpoint, once the requests in progress have finished."""
        with self._get_pipeline().pause():
            for replica in self._replicas.loaded.values():
                replica.update_weights(weights)

    def release_cache(self) -> None:
        """Free the KV pools once the requests in progress have finished. The next request allocates them again."""
        with self._get_pipeline().pause():
            self._dispatcher.release_idle_caches()

    def get_stats(self) -> EngineStats:
        """Summed over the replicas."""
        return self._dispatcher.get_stats()

    def get_replica(self, index: int = 0) -> Replica:
        return self._replicas.get_replica(index)

    def _get_pipeline(self) -> RequestPipeline:
        with self._lock:
            if self._pipeline is None:
                replica = self.get_replica()
                selector = ConfigSelector(
                    functools.cache(lambda sampler: get_page_bytes(replica.network.core, sampler)),
                    replica.profile,
                    estimate_cache_bytes(
                        replica.network, replica.mesh, self.replica_count, replica.mesh.devices.flat[0]
                    ),
                    self.replica_count,
                    is_float32=self.precision == "float32",
                    use_plain_attention=self._attention == "plain",
                    slot_count=self._slot_count,
                )
                context = RequestContext(self.input_processor, selector, self._dispatcher, self.sample_rate)
                self._pipeline = RequestPipeline(context, self._replicas)
            return self._pipeline

    def _start_request(
        self, request: Request, listener: Listener, *, is_streaming: bool, is_blocking: bool
    ) -> RequestState:
        check_request_type(request)
        pipeline = self._get_pipeline()
        state = RequestState(pipeline.context, request, listener, is_streaming=is_streaming)
        choose_config = functools.partial(
            pipeline.context.selector.choose_for_call, is_streaming=is_streaming, is_blocking=is_blocking
        )
        pipeline.submit_request(state, choose_config)
        return state

    def _iterate_events(self, request: Request, *, is_streaming: bool) -> Generator[Event, None, None]:
        events = queue.SimpleQueue[Event]()
        state = self._start_request(request, events.put, is_streaming=is_streaming, is_blocking=True)
        try:
            while not isinstance(event := events.get(), Result):
                yield event
        finally:
            state.abort()
        yield event

    def _iterate_results(self, events: Iterable[Event], progress: Callable[[float], None] | None) -> Iterable[Result]:
        for event in events:
            if isinstance(event, Result):
                yield event
            elif progress:
                progress(len(event) / self.sample_rate)


def _check_slot_count(slots: int | None) -> None:
    if slots is not None and not (isinstance(slots, numbers.Integral) and 1 <= slots <= MAX_SLOT_COUNT):
        raise InputError(f"slots must be from 1 to {MAX_SLOT_COUNT}, not {slots!r}")
