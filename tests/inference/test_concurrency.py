"""Calls that overlap: threads, futures, live iterators and asyncio."""

import asyncio
import concurrent.futures
import queue
import subprocess
import sys
import threading

import numpy as np
import pytest

import dotsjax
from dotsjax import Edit, InputError, Speak
from dotsjax.diagnostics.inference import compute_relative_error
from dotsjax.engine.engine import Engine
from dotsjax.inference import config_selector
from tests.support import make_recording, record_compilations, wait_until

TIMEOUT_SECONDS = 120
EDITS = [
    Edit(source_audio=make_recording(0.5, seed), instruction="a <del>b</del>", seed=seed, max_generate_length=12 + seed)
    for seed in range(8)
]
LONG_REQUEST = Speak(text="a", max_generate_length=250)


@pytest.fixture(scope="module")
def model(checkpoints):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(config_selector, "_MAX_WARM_REQUEST_PAGES", 32)  # the pool that other tests compile for
        monkeypatch.setattr(config_selector, "_MIN_PAGES_PER_SLOT", 4)
        (model := dotsjax.load(checkpoints("flow"))).warm_up()
        yield model


@pytest.fixture(autouse=True)
def check_that_nothing_compiles_or_leaks(model):
    with record_compilations() as compilations:
        yield
    wait_until(lambda: model.get_stats()[:3] == (0, 0, 0))
    assert compilations == []


@pytest.fixture(scope="module")
def solo_audio(model):
    return [model.run(request).audio for request in EDITS]


@pytest.fixture
def step_gate(monkeypatch):
    """Engines do not step until this event is set."""
    event, step = threading.Event(), Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: event.wait(TIMEOUT_SECONDS) and step(engine))
    yield event
    event.set()


def assert_equal_audio(results, expected):
    assert max(compute_relative_error(r.audio, audio) for r, audio in zip(results, expected, strict=True)) < 2e-5


def test_after_warm_up_no_kind_or_length_of_request_compiles(model):
    prompt = {"prompt_audio": make_recording(3), "prompt_text": "Hello."}
    requests = [
        Speak(text="Hi.", max_generate_length=30, **prompt),
        Speak(text="Hi.", prompt_audio=make_recording(1), max_generate_length=2),
        Speak(text="word " * 1500, max_generate_length=2),
        Edit(source_audio=make_recording(60), instruction="a b", max_generate_length=385),
    ]
    assert [result.status for result in model.generate(requests + EDITS)] == ["ok"] * 12
    assert model.get_stats().pool_page_count > 0  # it outlives the call


def test_a_result_arrives_while_the_iterator_is_still_open(model, solo_audio):
    requests = queue.SimpleQueue()
    results = model.generate(iter(requests.get, None))
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        try:
            for request, expected in zip(EDITS[:3], solo_audio, strict=False):
                requests.put(request)
                assert_equal_audio([executor.submit(next, results).result(TIMEOUT_SECONDS)], [expected])
        finally:
            requests.put(None)
    assert list(results) == []


def test_eight_threads_share_one_batch(model, solo_audio, step_gate, monkeypatch):
    running_counts, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda e: running_counts.append(e.get_stats().running_count) or step(e))
    with concurrent.futures.ThreadPoolExecutor(8) as executor:
        futures = [executor.submit(model.run, EDITS[-1])]
        wait_until(lambda: running_counts)
        futures += (executor.submit(model.run, request) for request in EDITS[-2::-1])
        wait_until(lambda: model.get_stats().waiting_count == 7)
        step_gate.set()
    assert_equal_audio([future.result() for future in futures], solo_audio[::-1])
    assert max(running_counts) >= 6


def test_futures_give_results_and_errors_and_their_callbacks_may_call_the_model(model, solo_audio):
    futures = [model.submit(request) for request in EDITS * 10]  # more than are read at a time
    failing, nested = model.submit(Edit(source_audio="absent.wav", instruction="a")), queue.SimpleQueue()
    futures[-1].add_done_callback(lambda _: nested.put(model.run(EDITS[0])))
    assert_equal_audio([future.result(TIMEOUT_SECONDS) for future in futures], solo_audio * 10)
    assert_equal_audio([nested.get(timeout=TIMEOUT_SECONDS)], solo_audio[:1])
    assert isinstance(failing.exception(TIMEOUT_SECONDS), InputError)
    with pytest.raises(InputError, match="request is a str"):
        model.submit("Hello")


def test_cancelling_a_future_aborts_it_whether_running_queued_or_unread(model, solo_audio):
    futures = [model.submit(LONG_REQUEST) for _ in range(100)]
    wait_until(lambda: model.get_stats().running_count == 8)
    survivor = model.submit(EDITS[0])
    assert all(future.cancel() for future in futures)
    assert not concurrent.futures.wait(futures, TIMEOUT_SECONDS).not_done
    assert_equal_audio([survivor.result(TIMEOUT_SECONDS)], solo_audio[:1])


def test_async_streams_run_together_and_a_cancelled_one_is_aborted(model, solo_audio):
    async def collect_audio(request):
        return np.concatenate([chunk async for chunk in model.stream_async(request)])

    async def run_streams():
        cancelled = asyncio.create_task(collect_audio(LONG_REQUEST))
        outputs = await asyncio.gather(*map(collect_audio, EDITS[:3]))
        assert cancelled.cancel()
        with pytest.raises(InputError, match=r"absent\.wav"):
            await collect_audio(Edit(source_audio="absent.wav", instruction="a"))
        return outputs

    step_count = model.get_stats().active_slot_steps
    assert max(map(compute_relative_error, asyncio.run(run_streams()), solo_audio)) < 2e-5
    wait_until(lambda: not model.get_stats().running_count)
    assert model.get_stats().active_slot_steps - step_count < 250


def test_the_model_can_be_called_while_a_generator_and_a_stream_are_suspended(model, solo_audio):
    chunks = model.stream(EDITS[7])
    first_chunk = next(chunks)
    results = [(result, model.run(result.request)) for result in model.generate(EDITS[:3])]
    for column in zip(*results, strict=True):
        assert_equal_audio(column, solo_audio[:3])
    assert compute_relative_error(np.concatenate([first_chunk, *chunks]), solo_audio[7]) < 2e-5


def test_updating_weights_waits_for_running_requests_and_applies_to_later_ones(model, solo_audio, step_gate):
    name = "core.dit.output.bias"
    original, earlier = model.checkpoint.read(name), model.submit(EDITS[0])
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        update = executor.submit(model.update_weights, {name: original + 1})
        assert concurrent.futures.wait([update], 0.2).not_done
        later = model.submit(EDITS[0])
        step_gate.set()
    assert_equal_audio([earlier.result(TIMEOUT_SECONDS)], solo_audio[:1])
    assert compute_relative_error(later.result(TIMEOUT_SECONDS).audio, solo_audio[0]) > 0.01
    model.update_weights({name: original})
    assert_equal_audio([model.run(EDITS[0])], solo_audio[:1])
    model.release_cache()
    assert model.get_stats().pool_page_count == 0


@pytest.mark.slow
def test_a_program_exits_cleanly_with_requests_in_progress():
    script = """if True:
        import queue, dotsjax
        model, request = dotsjax.load("nano"), dotsjax.Speak(text="seven music")
        futures, requests = [model.submit(request) for _ in range(500)], queue.SimpleQueue()
        requests.put(request)
        results, chunks = model.generate(iter(requests.get, None)), model.stream(request)
        futures[0].exception()"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300, check=False)
    assert (process.returncode, process.stderr) == (0, "")
