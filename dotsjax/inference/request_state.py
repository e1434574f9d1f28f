"""One request's life cycle: read, dispatched segment by segment, and finished exactly once."""

import dataclasses
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dotsjax.audio.waveform import Waveform
from dotsjax.engine.config import EngineConfig
from dotsjax.engine.engine import EngineOutput
from dotsjax.engine.request import EngineRequest
from dotsjax.errors import DotsError, GenerationError, InputError, format_error
from dotsjax.inference.config_selector import ConfigSelector
from dotsjax.inference.dispatcher import Dispatcher
from dotsjax.inference.engine_worker import QueuedRequest, make_device_error
from dotsjax.inference.input_processor import InputProcessor, ProcessedRequest
from dotsjax.inference.output_processor import OutputProcessor
from dotsjax.inference.requests import Request
from dotsjax.inference.result import Result

# Chunks of audio, then the result. It is called from other threads, and must neither block nor raise.
type Listener = Callable[[Waveform | Result], None]
_REQUEST_IDS = map(str, itertools.count())


class RequestContext(NamedTuple):
    input_processor: InputProcessor
    selector: ConfigSelector
    dispatcher: Dispatcher
    sample_rate: int


class RequestState:
    """Thread-safe."""

    def __init__(
        self,
        context: RequestContext,
        request: Request,
        listener: Listener,
        index: int = 0,
        *,
        is_streaming: bool = False,
    ) -> None:
        self._context, self._request, self._listener, self.index = context, request, listener, index
        self.is_streaming = is_streaming
        self.estimated_segments: list[EngineRequest] = []  # empty if reading failed
        self._processed, self._output_processor = ProcessedRequest([]), OutputProcessor()
        self._undispatched_segments: list[EngineRequest] = []
        self._lock, self._is_finished = threading.Lock(), False
        self._config: EngineConfig | None = None
        self._on_finish: Callable[[], None] = lambda: None

    @property
    def priority(self) -> tuple[bool, bool, int]:
        """Failures are reported first. Then come requests with dependent segments, and then the longest."""
        patch_count = sum(segment.expected_patch_count for segment in self.estimated_segments)
        return not self.estimated_segments, bool(self._processed.pending_texts), patch_count

    def read_input(self) -> None:
        """An error becomes the result when the request is dispatched."""
        if self._is_finished:
            return
        processor, selector = self._context.input_processor, self._context.selector
        try:
            self._processed = processor.process_request(self._request)
            segments = processor.estimate_segments(self._request, self._processed)
            self.estimated_segments = list(map(selector.limit_to_cache_capacity, segments))
        except DotsError as error:
            self._output_processor.set_error(error)
        except Exception as error:  # a bucket's client has its own error types, and they concern only this request
            self._output_processor.set_error(InputError(format_error(error)))

    def dispatch(self, config: EngineConfig | None, on_finish: Callable[[], None]) -> None:
        """`config` is None only if there are no `estimated_segments`. `on_finish` is called exactly once."""
        with self._lock:
            if self._is_finished:
                on_finish()
            self._config, self._on_finish = config, on_finish
            self._undispatched_segments = self.estimated_segments[: len(self._processed.segments)]
            self._advance()

    def abort(self, error: DotsError | None = None) -> None:
        with self._lock:
            self._output_processor.set_error(error or GenerationError("the request was aborted"))
            self._advance()

    def _handle_output(self, output: EngineOutput) -> None:
        try:
            _ = output.audio  # waits for the device, so not under the lock
        except Exception as cause:
            output = EngineOutput(output.request_id, stop_reason="error", error=make_device_error(cause))
        with self._lock:
            if self._is_finished:
                return
            for chunk in self._output_processor.process_output(output):
                self._listener(chunk)
            if output.stop_reason and self._processed.pending_texts and not self._output_processor.error:
                self._add_dependent_segments()
            self._advance()

    def _add_dependent_segments(self) -> None:
        processed, self._processed = self._processed, ProcessedRequest([])
        try:
            first_audio = self._output_processor.concatenate_audio()
            segments = self._context.input_processor.build_dependent_segments(self._request, processed, first_audio)
            self._undispatched_segments = list(map(self._context.selector.limit_to_cache_capacity, segments))
        except Exception as error:
            message = f"the first sentence cannot set the voice for the rest: {format_error(error)}"
            self._output_processor.set_error(GenerationError(message))

    def _advance(self) -> None:
        """Dispatch the next segments, or finish. A stream runs one segment at a time, for the lowest latency."""
        outputs = self._output_processor
        if self._is_finished or (outputs.unfinished_ids and not outputs.error):
            return
        if self._undispatched_segments and not outputs.error:
            count = 1 if self.is_streaming else len(self._undispatched_segments)
            segments, self._undispatched_segments = (
                self._undispatched_segments[:count],
                self._undispatched_segments[count:],
            )
            self._dispatch_segments(segments)
            return
        self._is_finished = True
        self._context.dispatcher.abort_requests(outputs.unfinished_ids)
        audio, sample_rate = outputs.concatenate_audio(), self._context.sample_rate
        self._on_finish()
        self._listener(Result(audio, sample_rate, outputs.stop_reason, self._request, self.index, outputs.error))

    def _dispatch_segments(self, segments: Sequence[EngineRequest]) -> None:
        assert self._config is not None
        queued_requests = []
        for segment in segments:
            self._output_processor.add_segment(request_id := next(_REQUEST_IDS))
            segment = dataclasses.replace(segment, is_streaming=self.is_streaming)
            queued_requests.append(QueuedRequest(request_id, segment, self._config, self._handle_output))
        self._context.dispatcher.add_requests(queued_requests)
