"""The scheduler alone, against a simulated device."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dotsjax import InputError
from dotsjax.engine.config import CPU_PROFILE, EngineConfig, count_required_pages
from dotsjax.engine.page_allocator import PageAllocator
from dotsjax.engine.sampler import Sampler
from dotsjax.engine.scheduler import Scheduler
from tests.engine.support import SAMPLER, make_engine_request

REQUESTS = st.builds(
    make_engine_request,
    st.integers(2, 200),
    st.integers(1, 70),
    prompt_patch_count=st.integers(0, 40),
    expected_patch_count=st.integers(1, 30),
    is_continuation=st.booleans(),
    is_streaming=st.booleans(),
)
MAX_REQUEST_PAGES = 7  # of `REQUESTS`
# A request to add, the index of one to abort, or None for a step.
OPERATIONS = st.lists(st.one_of(REQUESTS, REQUESTS, st.integers(0, 30), st.none()), min_size=5, max_size=40)


def make_scheduler(batch_sizes=(1, 2, 4), page_count=64):
    return Scheduler(EngineConfig(SAMPLER, batch_sizes, 1, page_count, page_count, 1, 8), CPU_PROFILE)


def run_step(scheduler, batch_sizes):
    """Checks one schedule, executes it as the engine does, and returns the ids that finished."""
    prefilled_counts = {key: sequence.prefilled_token_count for key, sequence in scheduler.running.items()}
    schedule = scheduler.schedule_step()
    running, decoding = list(scheduler.running.values()), schedule.decode_sequences
    pages = [page for sequence in running for page in sequence.allocation.pages]
    assert len(pages) == len(set(pages)) == scheduler.used_page_count
    assert all(0 <= page < schedule.pool_page_count for page in pages)
    assert len({sequence.slot for sequence in running} & set(range(batch_sizes[-1]))) == len(running)
    assert schedule.batch_size == min(size for size in batch_sizes if size >= len(decoding))
    assert running or not scheduler.waiting
    assert not running or running[0] in [*decoding, *(chunk.sequence for chunk in schedule.prefill_chunks)]
    for sequence, start, end in schedule.prefill_chunks:
        assert start == prefilled_counts.get(sequence.request_id, 0) < end <= len(sequence.request.tokens)
        assert start % CPU_PROFILE.prefill_chunk_tokens == 0
        assert len(sequence.allocation.pages) >= count_required_pages(sequence.request, 0)
    step_count = min([schedule.max_step_count, *(sequence.remaining_patch_count for sequence in decoding)])
    for sequence in decoding:
        assert sequence.is_prefilled
        scheduler.record_patches(sequence, step_count)
        assert len(sequence.allocation.pages) >= count_required_pages(sequence.request, sequence.generated_patch_count)
    finished_ids = [sequence.request_id for sequence in decoding if not sequence.remaining_patch_count]
    assert all(map(scheduler.remove_request, finished_ids))
    return finished_ids


@given(OPERATIONS, st.sampled_from([(1,), (3,), (1, 2, 4, 8)]), st.integers(MAX_REQUEST_PAGES, 20))
def test_every_request_ends_once_and_no_page_is_shared_or_leaked(operations, batch_sizes, page_count):
    scheduler, added_ids, ended_ids = make_scheduler(batch_sizes, page_count), [], []
    for operation in operations:
        if operation is None:
            ended_ids += run_step(scheduler, batch_sizes)
        elif isinstance(operation, int):
            ended_ids += [str(operation)] if scheduler.remove_request(str(operation)) else []
        else:
            added_ids.append(str(len(added_ids)))
            scheduler.add_request(added_ids[-1], operation)
    while scheduler.running or scheduler.waiting:  # ends, because each step advances the oldest
        ended_ids += run_step(scheduler, batch_sizes)
    assert sorted(ended_ids) == sorted(added_ids)
    assert scheduler.used_page_count == 0


@given(st.lists(REQUESTS, min_size=2, max_size=12))
def test_requests_are_admitted_in_order_of_arrival(requests):
    scheduler, admitted_ids = make_scheduler((3,), MAX_REQUEST_PAGES), {}
    for index, request in enumerate(requests):
        scheduler.add_request(str(index), request)
    while scheduler.running or scheduler.waiting:
        scheduler.admit_requests()
        admitted_ids |= scheduler.running
        run_step(scheduler, (3,))
    assert list(admitted_ids) == list(map(str, range(len(requests))))


def test_a_younger_sequence_waits_for_pages_that_the_oldest_may_need():
    allocator = PageAllocator(6)
    oldest, younger = allocator.create_allocation(1, 4), allocator.create_allocation(1, 4)
    assert allocator.grow_allocation(younger, 2)
    assert not allocator.grow_allocation(younger, 3)
    assert allocator.create_allocation(1, 1) is None
    assert allocator.grow_allocation(oldest, 4)
    allocator.free_allocation(oldest)
    assert allocator.grow_allocation(younger, 4)


def test_more_sequences_run_than_their_maximum_lengths_would_allow():
    scheduler = make_scheduler((8,), page_count=12)
    for index in range(8):
        scheduler.add_request(str(index), make_engine_request(8, 64, expected_patch_count=16))
    assert len(scheduler.schedule_step().decode_sequences) == 8


@pytest.mark.parametrize(("is_streaming", "expected_token_count"), [(True, 64), (False, 1000)])
def test_a_long_prompt_does_not_stall_a_stream(is_streaming, expected_token_count):
    scheduler = make_scheduler()
    scheduler.add_request("first", make_engine_request(8, 50, is_streaming=is_streaming))
    scheduler.schedule_step()
    scheduler.add_request("long", make_engine_request(1000))
    schedule = scheduler.schedule_step()
    assert [chunk[1:] for chunk in schedule.prefill_chunks] == [(0, expected_token_count)]
    assert schedule.decode_sequences[0].request_id == "first"
    assert (schedule.max_step_count == 1) == is_streaming


@pytest.mark.parametrize(
    ("request_id", "fields", "message"),
    [
        ("a", {}, "already in use"),
        ("b", {"max_patch_count": 2000}, "needs 125 cache pages; a slot holds 64"),
        ("b", {"sampler": Sampler("rk4", 2, is_guided=False)}, "compiled for"),
    ],
)
def test_a_request_that_can_never_run_is_refused(request_id, fields, message):
    (scheduler := make_scheduler()).add_request("a", make_engine_request())
    with pytest.raises(InputError, match=message):
        scheduler.add_request(request_id, make_engine_request(**fields))
    assert list(scheduler.waiting) == ["a"]


def test_importing_the_scheduler_and_the_job_runner_does_not_import_jax():
    script = "import sys, dotsjax.engine.scheduler, dotsjax.jobs.runner; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
