"""Chooses the engine config for a call. The choice depends on the requests and the device, never on timing."""

import heapq
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from dotsjax.engine.config import (
    TYPICAL_REQUEST_PAGES,
    DeviceProfile,
    EngineConfig,
    count_fitting_patches,
    count_required_pages,
    round_up_to_power_of_two,
)
from dotsjax.engine.request import EngineRequest
from dotsjax.engine.sampler import Sampler
from dotsjax.errors import GenerationError

_SLOT_COUNTS = 1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128
_MAX_SHARED_SLOT_COUNT = 8  # for single calls
# Small jobs share one pool size, and so their executables, as long as that wastes little memory.
_MIN_POOL_PAGES, _MIN_PAGES_PER_SLOT, _MIN_POOL_BYTES = 32, 8, 1 << 30
_MAX_WARM_REQUEST_PAGES = 512  # 8,192 patches and 65,536 tokens in one segment
# A slot also holds its modulations and a step's new keys and values, about a tenth of its pages.
_SLOT_OVERHEAD_FACTOR = 1.1


@dataclass
class ConfigSelector:
    get_page_bytes: Callable[[Sampler], int]
    profile: DeviceProfile
    cache_bytes: int  # on one replica
    replica_count: int = 1
    is_float32: bool = False
    use_plain_attention: bool = False
    slot_count: int | None = None  # the user's choice for every call
    warm_samplers: set[Sampler] = field(default_factory=set)

    def get_max_page_count(self, sampler: Sampler) -> int:
        return int(self.cache_bytes / (_SLOT_OVERHEAD_FACTOR * self.get_page_bytes(sampler)))

    def limit_to_cache_capacity(self, segment: EngineRequest) -> EngineRequest:
        """Raises `GenerationError` if not even the segment's expected length fits in memory."""
        patch_count = count_fitting_patches(segment, self.get_max_page_count(segment.sampler))
        message = (
            f"out of memory: at {segment.sampler.evaluation_count} evaluations a patch, the "
            f"{self.cache_bytes / 2**30:.1f} GiB free for caches hold {max(patch_count, 0)} patches; "
            "use fewer steps, shorter audio or a mesh with tensor=2"
        )
        if patch_count < max(1, segment.expected_patch_count):
            raise GenerationError(message)
        return segment.limit_length(patch_count, message)

    def choose_for_call(
        self, segments: Sequence[EngineRequest], *, is_streaming: bool = False, is_blocking: bool = True
    ) -> EngineConfig:
        """For one request. Calls with one sampler get one config, so concurrent calls share an engine."""
        batch_sizes = self._get_shared_batch_sizes(sampler := segments[0].sampler, is_blocking=is_blocking)
        if is_streaming or self.slot_count or len(segments) <= batch_sizes[-1]:
            return self._make_shared_config(sampler, _count_max_pages(segments), is_blocking=is_blocking)
        return self.choose_for_collection(segments)

    def choose_for_iterator(self, segments: Sequence[EngineRequest], slot_count: int | None = None) -> EngineConfig:
        """For one of an unknown number of requests."""
        return self._make_bulk_config(segments[0].sampler, _count_max_pages(segments), slot_count)

    def choose_for_collection(
        self,
        segments: Sequence[EngineRequest],
        slot_count: int | None = None,
        *,
        has_more_requests: bool = False,
        previous: EngineConfig | None = None,
    ) -> EngineConfig:
        """For segments with one sampler. The `previous` window's config is kept as long as each segment fits it."""
        sampler, slot_count = segments[0].sampler, slot_count or self.slot_count
        is_last, is_warm = not has_more_requests and previous is None, sampler in self.warm_samplers
        shared_count = self._get_shared_batch_sizes(sampler)[-1]
        if is_last and slot_count == self.slot_count and len(segments) <= (shared_count if is_warm else 1):
            return self.choose_for_call(segments)
        if is_warm:
            return self.choose_for_iterator(segments, slot_count)
        capacity = self.get_max_page_count(sampler)
        page_counts = sorted((min(count_required_pages(segment), capacity) for segment in segments), reverse=True)
        candidates = self._list_slot_counts(sampler, statistics.fmean(page_counts))
        if previous and has_more_requests and not slot_count and 2 * previous.slot_count <= candidates[-1]:
            previous = None  # it was chosen for a few requests, and now there are many
        if previous and previous.max_pages_per_slot >= page_counts[0]:
            return previous
        if not slot_count and (previous or has_more_requests):
            slot_count = previous.slot_count if previous else candidates[-1]
        slot_count = slot_count or min(candidates, key=lambda count: self._estimate_cost(segments, count))
        page_count = self._round_page_count(sampler, sum(page_counts[:slot_count]), _MIN_POOL_PAGES)
        chunk_frames = self.profile.batch_chunk_frames if slot_count > 1 else self.profile.stream_chunk_frames
        return self._make_config(sampler, (slot_count,), page_count, page_count, page_counts[0], chunk_frames)

    def mark_warm(self, sampler: Sampler) -> list[EngineConfig]:
        """Restrict later choices for `sampler` to the returned configs. The last is that of single calls."""
        if not self.get_max_page_count(sampler):
            raise GenerationError(f"out of memory: {self.cache_bytes / 2**30:.1f} GiB hold no cache page for {sampler}")
        self.warm_samplers.add(sampler)
        return list(dict.fromkeys([self._make_bulk_config(sampler, 1, None), self._make_shared_config(sampler, 1)]))

    def _get_shared_batch_sizes(self, sampler: Sampler, *, is_blocking: bool = False) -> tuple[int, ...]:
        if self.slot_count:
            return (self.slot_count,)
        max_count = min(_MAX_SHARED_SLOT_COUNT, self._get_default_slot_count(sampler))
        sizes = tuple(count for count in _SLOT_COUNTS if count <= max_count)
        if self.is_float32:  # a change of batch size moves the result by rounding only
            return sizes
        # In bfloat16 it gives different audio, so the size is fixed, and a call that is alone pays for every slot.
        return sizes[:1] if is_blocking and sampler not in self.warm_samplers else sizes[-1:]

    def _make_shared_config(
        self, sampler: Sampler, request_page_count: int, *, is_blocking: bool = False
    ) -> EngineConfig:
        batch_sizes = self._get_shared_batch_sizes(sampler, is_blocking=is_blocking)
        return self._make_growing_config(sampler, batch_sizes, request_page_count, self.profile.stream_chunk_frames)

    def _make_bulk_config(self, sampler: Sampler, request_page_count: int, slot_count: int | None) -> EngineConfig:
        default_count = self.slot_count or self._get_default_slot_count(sampler)
        if slot_count in (None, self.slot_count) and default_count <= self._get_shared_batch_sizes(sampler)[-1]:
            return self._make_shared_config(sampler, request_page_count)
        batch_sizes = (slot_count or default_count,)
        return self._make_growing_config(sampler, batch_sizes, request_page_count, self.profile.batch_chunk_frames)

    def _make_growing_config(
        self, sampler: Sampler, batch_sizes: tuple[int, ...], request_page_count: int, chunk_frames: int
    ) -> EngineConfig:
        required_count = max(_MAX_WARM_REQUEST_PAGES, _MIN_PAGES_PER_SLOT * batch_sizes[-1], request_page_count)
        max_page_count = self._round_page_count(sampler, required_count, 1)
        if sampler in self.warm_samplers:
            return self._make_config(sampler, batch_sizes, max_page_count, max_page_count, None, chunk_frames)
        # A batch that cannot shrink is only worth its cost when it is full.
        initial_count = TYPICAL_REQUEST_PAGES * batch_sizes[0] if batch_sizes[0] > 1 else 1
        min_page_count = self._round_page_count(sampler, initial_count, _MIN_POOL_PAGES)
        return self._make_config(sampler, batch_sizes, min_page_count, max_page_count, request_page_count, chunk_frames)

    def _make_config(
        self,
        sampler: Sampler,
        batch_sizes: tuple[int, ...],
        min_page_count: int,
        max_page_count: int,
        request_page_count: int | None,
        chunk_frames: int,
    ) -> EngineConfig:
        """`request_page_count` is the most that one request needs, or None for any request."""
        pages_per_slot, pages_per_read = max_page_count, self.profile.pages_per_read
        # On an accelerator each iteration of the page loop waits for the host, which one slot cannot hide.
        avoids_loop = batch_sizes == (1,) and request_page_count and not self.profile.use_page_loop
        if self.use_plain_attention or avoids_loop:
            page_count = self._round_page_count(sampler, request_page_count or max_page_count, _MIN_PAGES_PER_SLOT)
            pages_per_slot = pages_per_read = min(page_count, max_page_count)
            min_page_count = max(min_page_count, pages_per_slot)
        return EngineConfig(
            sampler, batch_sizes, min_page_count, max_page_count, pages_per_slot, pages_per_read, chunk_frames
        )

    def _round_page_count(self, sampler: Sampler, page_count: int, preferred_minimum: int) -> int:
        minimum = min(preferred_minimum, _MIN_POOL_BYTES // self.get_page_bytes(sampler))
        return min(self.get_max_page_count(sampler), max(minimum, round_up_to_power_of_two(page_count)))

    def _get_default_slot_count(self, sampler: Sampler) -> int:
        return self._list_slot_counts(sampler, TYPICAL_REQUEST_PAGES)[-1]

    def _list_slot_counts(self, sampler: Sampler, pages_per_request: float) -> list[int]:
        max_count = max(1, min(self.profile.max_slot_count, self.get_max_page_count(sampler) / pages_per_request))
        return [count for count in _SLOT_COUNTS if count <= max_count]

    def _estimate_cost(self, segments: Sequence[EngineRequest], slot_count: int) -> float:
        """The time to run `segments`, longest first, in units of one slot's step."""
        finish_steps = [0] * (slot_count * self.replica_count)
        for patch_count in sorted((segment.expected_patch_count for segment in segments), reverse=True):
            heapq.heapreplace(finish_steps, finish_steps[0] + patch_count)
        return max(finish_steps) * (self.profile.step_overhead_slots + slot_count)


def _count_max_pages(segments: Sequence[EngineRequest]) -> int:
    return max(map(count_required_pages, segments))
