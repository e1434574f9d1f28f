"""Continuous batching on one replica."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from dotsjax.audio.waveform import Waveform
from dotsjax.codec.decoder import PendingAudioChunk
from dotsjax.engine import encoder_cache
from dotsjax.engine.config import EngineConfig
from dotsjax.engine.model_runner import ModelRunner, ModelRunnerOutput
from dotsjax.engine.replica import Replica
from dotsjax.engine.request import EngineRequest
from dotsjax.engine.scheduler import Schedule, Scheduler
from dotsjax.errors import DotsError, GenerationError, InputError
from dotsjax.runtime.compilation import compile_functions

NON_FINITE_MESSAGE = "the model produced non-finite values (NaN or infinity)"
type StopReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class EngineOutput:
    """A request's last output, and no other, has a `stop_reason`. With "length" it may also have an `error`."""

    request_id: str
    chunks: Sequence[PendingAudioChunk] = ()
    stop_reason: StopReason | None = None
    error: DotsError | None = None

    @functools.cached_property
    def audio(self) -> Waveform:
        """The samples since the previous output. It waits for the VAE decoder, which `step` does not."""
        return np.concatenate([np.zeros(0, np.float32), *(chunk.to_numpy() for chunk in self.chunks)])


class EngineStats(NamedTuple):
    waiting_count: int = 0
    running_count: int = 0
    used_page_count: int = 0
    pool_page_count: int = 0
    # Rows that decode steps computed: those of a request, and all including padding.
    active_slot_steps: int = 0
    total_slot_steps: int = 0


class Engine:
    """Not thread-safe, and does no file I/O. If `step` raises, the engine is unusable and its replica is not."""

    def __init__(self, replica: Replica, config: EngineConfig) -> None:
        self.replica, self.config = replica, config
        self._scheduler, self._runner = Scheduler(config, replica.profile), ModelRunner(replica, config)
        self._aborted_ids: list[str] = []
        self._active_slot_steps = self._total_slot_steps = 0

    def warm_up(self) -> None:
        """Allocate the largest pool, and compile all that `step` can run with it."""
        compile_functions(self.replica.list_functions(self.config, self.config.max_page_count))
        self._runner.reserve_pages(self.config.max_page_count)

    def add_request(self, request_id: str, request: EngineRequest) -> None:
        """Never blocks. Raises `InputError` if `request_id` is in use, or the request does not fit the config."""
        if request_id in self._aborted_ids:
            raise InputError(f"request_id={request_id!r} is in use until `step` has reported its abort")
        self._scheduler.add_request(request_id, request)

    def abort_request(self, request_id: str) -> None:
        """Frees its slot and pages at once; the next `step` reports it. A finished or unknown id is ignored."""
        if self._remove_request(request_id):
            self._aborted_ids.append(request_id)

    def has_unfinished_requests(self) -> bool:
        return bool(self._scheduler.waiting or self._scheduler.running or self._aborted_ids)

    def step(self) -> list[EngineOutput]:
        """Admit and prefill requests, generate patches for those that are running, and dispatch the VAE decoder."""
        outputs = [EngineOutput(request_id, stop_reason="abort") for request_id in self._aborted_ids]
        self._aborted_ids.clear()
        schedule = self._scheduler.schedule_step()
        if not self._scheduler.running:
            self.replica.encoder_cache.cancel_prefetches()
            return outputs
        self._prepare_step(schedule)
        self._runner.prefill(schedule.prefill_chunks)
        if schedule.decode_sequences:
            runner_outputs = self._runner.generate_patches(schedule)
            self._active_slot_steps += (step_count := len(runner_outputs[0].patches)) * len(runner_outputs)
            self._total_slot_steps += step_count * schedule.batch_size
            outputs += (
                output for output in map(self._process_output, runner_outputs) if output.chunks or output.stop_reason
            )
        return outputs

    def update_weights(self, weights: Mapping[str, Any]) -> None:
        """Replace weights, given by their checkpoint names and with stacked layers. No function is recompiled."""
        self._check_idle("update_weights")
        self.replica.update_weights(weights)

    def release_cache(self) -> None:
        """Free the KV pool. The next request allocates it again."""
        self._check_idle("release_cache")
        self._runner.release_cache()

    def get_stats(self) -> EngineStats:
        scheduler = self._scheduler
        return EngineStats(
            waiting_count=len(scheduler.waiting),
            running_count=len(scheduler.running),
            used_page_count=scheduler.used_page_count,
            pool_page_count=self._runner.page_count,
            active_slot_steps=self._active_slot_steps,
            total_slot_steps=self._total_slot_steps,
        )

    def _check_idle(self, method_name: str) -> None:
        if running_count := len(self._scheduler.running):
            raise DotsError(f"{method_name} needs an idle engine, and {running_count} requests are running")

    def _prepare_step(self, schedule: Schedule) -> None:
        """Compile what is missing, grow the pool, and start encoding the prompts that are prefilled next."""
        running = self._scheduler.running.values()
        if schedule.prefill_chunks:
            page_count = max(schedule.pool_page_count, self._runner.page_count)
            compile_functions(self.replica.list_functions(self.config, page_count, [s.request for s in running]))
        self._runner.reserve_pages(schedule.pool_page_count)
        starting = (chunk.sequence.request for chunk in schedule.prefill_chunks if chunk.start == 0)
        admitted = (sequence.request for sequence in running if sequence.prefilled_token_count == 0)
        waiting = itertools.islice(self._scheduler.waiting.values(), self.config.slot_count)
        for request in itertools.islice(itertools.chain(starting, admitted, waiting), encoder_cache.CAPACITY // 2):
            self.replica.encoder_cache.prefetch_encoding(request)

    def _process_output(self, output: ModelRunnerOutput) -> EngineOutput:
        sequence = output.sequence
        self._scheduler.record_patches(sequence, len(output.patches))
        stop_reason: StopReason | None = None
        error_message = None
        if not np.isfinite(output.patches).all():
            stop_reason, error_message = "error", NON_FINITE_MESSAGE
        elif output.has_stopped:
            stop_reason = "stop"
        elif sequence.remaining_patch_count == 0:
            stop_reason, error_message = "length", sequence.request.length_error_message
        chunks = [] if error_message else self._runner.decode_audio(output, is_last=stop_reason is not None)
        if stop_reason:
            self._remove_request(sequence.request_id)
        error = GenerationError(error_message) if error_message else None
        return EngineOutput(sequence.request_id, chunks, stop_reason, error)

    def _remove_request(self, request_id: str) -> bool:
        if sequence := self._scheduler.running.get(request_id):
            self._runner.remove_sequence(sequence)
        return self._scheduler.remove_request(request_id)
