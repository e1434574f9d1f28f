"""The sizes that an engine is compiled for, and the arithmetic of cache pages."""

from dataclasses import dataclass

from dotsjax.engine.request import EngineRequest
from dotsjax.engine.sampler import Sampler

# One page index addresses all three caches, and holds this much in each.
PAGE_DIT_PATCHES, PAGE_SEMANTIC_PATCHES, PAGE_LM_TOKENS = 16, 32, 128
TYPICAL_REQUEST_PAGES = 4  # 10 s


@dataclass(frozen=True)
class DeviceProfile:
    """Sizes that suit a kind of device. None of them changes a result by more than rounding."""

    max_slot_count: int
    step_overhead_slots: float  # the cost of reading the weights in a step, in units of one slot's cost
    patches_per_dispatch: int
    prefill_chunk_tokens: int
    prefill_chunk_patches: int
    history_chunk_patches: int
    encoder_chunk_frames: int
    stream_chunk_frames: int
    batch_chunk_frames: int
    pages_per_read: int
    use_page_loop: bool  # for a single slot; a batch always loops
    transposed_keys: bool


CPU_PROFILE = DeviceProfile(
    max_slot_count=8,
    step_overhead_slots=0.7,
    patches_per_dispatch=4,
    prefill_chunk_tokens=32,
    prefill_chunk_patches=16,
    history_chunk_patches=8,
    encoder_chunk_frames=16,
    stream_chunk_frames=8,
    batch_chunk_frames=8,
    pages_per_read=1,
    use_page_loop=True,
    transposed_keys=True,
)
ACCELERATOR_PROFILE = DeviceProfile(
    max_slot_count=128,
    step_overhead_slots=16,
    patches_per_dispatch=8,
    prefill_chunk_tokens=256,
    prefill_chunk_patches=64,
    history_chunk_patches=32,
    encoder_chunk_frames=128,
    stream_chunk_frames=8,
    batch_chunk_frames=64,
    pages_per_read=2,
    use_page_loop=False,
    transposed_keys=False,
)


@dataclass(frozen=True)
class EngineConfig:
    """With the device's profile, it determines every compiled shape."""

    sampler: Sampler
    # A step runs the smallest that holds its sequences. With more than one, rounding depends on arrival times.
    batch_sizes: tuple[int, ...]
    # The KV pool starts at the first, and doubles on demand up to the second.
    min_page_count: int
    max_page_count: int
    max_pages_per_slot: int
    pages_per_read: int
    decoder_chunk_frames: int

    @property
    def slot_count(self) -> int:
        return self.batch_sizes[-1]

    def choose_pool_size(self, required_page_count: int) -> int:
        return min(self.max_page_count, max(self.min_page_count, round_up_to_power_of_two(required_page_count)))


def round_up_to_power_of_two(count: int) -> int:
    return 1 << max(0, count - 1).bit_length()


def count_required_pages(request: EngineRequest, new_patch_count: int | None = None) -> int:
    """The pages for the prompt and `new_patch_count` more patches; by default, for the request's maximum."""
    if new_patch_count is None:
        new_patch_count = request.max_new_patch_count
    return max(-(-(length + new_patch_count) // page_size) for length, page_size in _list_prompt_lengths(request))


def count_fitting_patches(request: EngineRequest, page_count: int) -> int:
    """The new patches that `page_count` pages hold after the prompt. Negative if the prompt does not fit."""
    return min(page_count * page_size - length for length, page_size in _list_prompt_lengths(request))


def _list_prompt_lengths(request: EngineRequest) -> list[tuple[int, int]]:
    """For each cache, the prompt's length and the page size."""
    return [
        (request.history_patch_count, PAGE_DIT_PATCHES),
        (request.prompt_patch_count, PAGE_SEMANTIC_PATCHES),
        (len(request.tokens), PAGE_LM_TOKENS),
    ]
