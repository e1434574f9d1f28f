"""Decides what each engine step computes: admission, slots, pages and the prefill budget. It uses no JAX."""

import collections
import heapq
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from dotsjax.engine.config import TYPICAL_REQUEST_PAGES, DeviceProfile, EngineConfig, count_required_pages
from dotsjax.engine.page_allocator import PageAllocation, PageAllocator
from dotsjax.engine.request import EngineRequest
from dotsjax.errors import InputError

# While a stream is decoding, a step prefills at most this many of the profile's chunks.
_PREFILL_CHUNKS_BESIDE_STREAM = 2


@dataclass(eq=False)
class RunningSequence:
    request_id: str
    request: EngineRequest
    slot: int
    allocation: PageAllocation
    expected_page_count: int
    prefilled_token_count: int = 0
    generated_patch_count: int = 0

    @property
    def is_prefilled(self) -> bool:
        return self.prefilled_token_count == len(self.request.tokens)

    @property
    def remaining_patch_count(self) -> int:
        return self.request.max_new_patch_count - self.generated_patch_count


class PrefillChunk(NamedTuple):
    """The prompt's tokens from `start` to `end`. `start` is a multiple of the profile's chunk size."""

    sequence: RunningSequence
    start: int
    end: int


class Schedule(NamedTuple):
    """One step: the prefill chunks, then up to `max_step_count` patches for each of `decode_sequences`."""

    prefill_chunks: list[PrefillChunk]
    decode_sequences: list[RunningSequence]
    max_step_count: int
    batch_size: int
    pool_page_count: int  # every page in use has a lower index


class Scheduler:
    """First come, first served. A sequence whose next page is not available skips steps until it is."""

    def __init__(self, config: EngineConfig, profile: DeviceProfile) -> None:
        self._config, self._profile = config, profile
        self.waiting: collections.OrderedDict[str, EngineRequest] = collections.OrderedDict()
        self.running: dict[str, RunningSequence] = {}  # oldest first
        self._allocator, self._free_slots = PageAllocator(config.max_page_count), list(range(config.slot_count))
        self._pool_page_count = 0

    @property
    def used_page_count(self) -> int:
        return self._config.max_page_count - self._allocator.free_page_count

    def add_request(self, request_id: str, request: EngineRequest) -> None:
        """Raises `InputError` if the request can never run."""
        if request_id in self.waiting or request_id in self.running:
            raise InputError(f"request_id={request_id!r} is already in use")
        if request.sampler != self._config.sampler:
            raise InputError(f"the engine is compiled for {self._config.sampler}, not for {request.sampler}")
        max_page_count = min(self._config.max_pages_per_slot, self._config.max_page_count)
        if (page_count := count_required_pages(request)) > max_page_count:
            raise InputError(f"request {request_id!r} needs {page_count} cache pages; a slot holds {max_page_count}")
        self.waiting[request_id] = request

    def remove_request(self, request_id: str) -> bool:
        """Frees its slot and pages. False if there is no such request."""
        if sequence := self.running.pop(request_id, None):
            self._allocator.free_allocation(sequence.allocation)
            heapq.heappush(self._free_slots, sequence.slot)
            return True
        return self.waiting.pop(request_id, None) is not None

    def schedule_step(self) -> Schedule:
        """The prefill chunks count as done. The caller reports generated patches with `record_patches`."""
        if not self.running:
            self._pool_page_count = 0
        self.admit_requests()
        prefill_chunks = self._schedule_prefill()
        prefilled = [sequence for sequence in self.running.values() if sequence.is_prefilled]
        max_step_count = 1 if self._has_decoding_stream() else self._profile.patches_per_dispatch
        decode_sequences = [sequence for sequence in prefilled if self._allocate_step_pages(sequence, max_step_count)]
        batch_size = next(size for size in self._config.batch_sizes if size >= len(decode_sequences))
        self._pool_page_count = max(self._pool_page_count, self._config.choose_pool_size(self._estimate_page_demand()))
        return Schedule(prefill_chunks, decode_sequences, max_step_count, batch_size, self._pool_page_count)

    def record_patches(self, sequence: RunningSequence, patch_count: int) -> None:
        sequence.generated_patch_count += patch_count

    def admit_requests(self) -> None:
        """Admit while the pool holds every sequence's expected length, so that waiting for a page is rare."""
        if not (self.waiting and self._free_slots):
            return
        committed_count = self._count_committed_pages()
        for request_id, request in list(itertools.islice(self.waiting.items(), len(self._free_slots))):
            expected_count = count_required_pages(
                request, min(request.expected_patch_count, request.max_new_patch_count)
            )
            if (committed_count := committed_count + expected_count) > self._config.max_page_count:
                return
            page_counts = count_required_pages(request, 0), count_required_pages(request)
            if (allocation := self._allocator.create_allocation(*page_counts)) is None:
                return
            del self.waiting[request_id]
            slot = heapq.heappop(self._free_slots)
            self.running[request_id] = RunningSequence(request_id, request, slot, allocation, expected_count)

    def _count_committed_pages(self) -> int:
        return sum(max(s.expected_page_count, len(s.allocation.pages)) for s in self.running.values())

    def _estimate_page_demand(self) -> int:
        """Each pool size is compiled, so the estimate is generous enough that the pool rarely grows twice."""
        batch_demand = TYPICAL_REQUEST_PAGES * self._config.slot_count if len(self.running) > 1 else 0
        max_page_counts = (sequence.allocation.max_page_count for sequence in self.running.values())
        return max(self._count_committed_pages(), batch_demand, *max_page_counts)

    def _has_decoding_stream(self) -> bool:
        return any(sequence.request.is_streaming and sequence.is_prefilled for sequence in self.running.values())

    def _schedule_prefill(self) -> list[PrefillChunk]:
        chunk_size, chunks = self._profile.prefill_chunk_tokens, []
        # With no stream to stall, it is faster to fill every slot before the next decode step.
        chunk_budget = _PREFILL_CHUNKS_BESIDE_STREAM if self._has_decoding_stream() else math.inf
        for sequence in self.running.values():
            start, token_count = sequence.prefilled_token_count, len(sequence.request.tokens)
            if chunk_count := int(min(chunk_budget, math.ceil((token_count - start) / chunk_size))):
                sequence.prefilled_token_count = min(token_count, start + chunk_count * chunk_size)
                chunks.append(PrefillChunk(sequence, start, sequence.prefilled_token_count))
                chunk_budget -= chunk_count
        return chunks

    def _allocate_step_pages(self, sequence: RunningSequence, step_count: int) -> bool:
        patch_count = sequence.generated_patch_count + min(step_count, sequence.remaining_patch_count)
        return self._allocator.grow_allocation(sequence.allocation, count_required_pages(sequence.request, patch_count))
