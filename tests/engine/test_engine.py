import collections
import dataclasses
import random

import jax.numpy as jnp
import numpy as np
import pytest

from dotsjax import DotsError, Edit, InputError, Speak
from dotsjax.checkpoint.random_weights import write_random_checkpoint
from dotsjax.checkpoint.restore import restore, unstack_on_device
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.diagnostics.inference import compute_relative_error
from dotsjax.engine.config import EngineConfig
from dotsjax.engine.engine import Engine
from dotsjax.engine.replica import Replica
from dotsjax.engine.sampler import Sampler
from dotsjax.model.network import Network, flatten_weights
from dotsjax.runtime.compilation import TimingStats
from tests import cases
from tests.support import make_recording, record_compilations

OPTIONS = {"num_steps": 1, "guidance_scale": 0}
# So few pages that sequences wait for them, in a pool that grows once.
CONFIG = EngineConfig(Sampler("euler", 1, is_guided=False), (1, 4), 2, 6, 6, 1, 8)
PROMPT = {"prompt_audio": make_recording(3.0, 1), "prompt_text": "Hello."}
REQUESTS = [
    *(Speak(text="word " * n, seed=n, max_generate_length=n, **OPTIONS) for n in (1, 2, 3, 4, 5, 7, 18)),
    Speak(text="Hi.", max_generate_length=35, **OPTIONS),  # three times its expected pages
    Speak(text="你好", seed=3, max_generate_length=22, **PROMPT, **OPTIONS),
    Edit(source_audio=make_recording(1.0), instruction="a <del>b</del> c", max_generate_length=14, **OPTIONS),
]


@pytest.fixture(scope="module")
def segments(model):
    return [model.input_processor.process_request(request).segments[0] for request in REQUESTS]


def run_alone(engine, segment):
    engine.add_request("alone", segment)
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return np.concatenate([output.audio for output in outputs])


@pytest.fixture(scope="module")
def solo_audio(model, segments):
    engine = Engine(model.get_replica(), CONFIG)
    engine.warm_up()
    return [run_alone(engine, segment) for segment in segments]


def test_under_2000_adds_and_aborts_every_request_ends_once_and_survivors_are_unchanged(model, segments, solo_audio):
    engine, rng = Engine(model.get_replica(), CONFIG), random.Random(0)
    engine.warm_up()
    segment_indices, unfinished_ids, aborted_ids = {}, [], set()
    outputs_by_id, abort_states = collections.defaultdict(list), collections.Counter()

    def run_step():
        for output in engine.step():
            outputs_by_id[output.request_id].append(output)
            if output.stop_reason and output.request_id not in aborted_ids:
                unfinished_ids.remove(output.request_id)

    with record_compilations() as compilations:
        for index in range(2000):
            if rng.random() < len(unfinished_ids) / 12:
                aborted_ids.add(request_id := unfinished_ids.pop(rng.randrange(len(unfinished_ids))))
                running_count = engine.get_stats().running_count
                engine.abort_request(request_id)
                abort_states["running" if engine.get_stats().running_count < running_count else "waiting"] += 1
            else:
                unfinished_ids.append(request_id := str(index))
                segment_indices[request_id] = rng.randrange(len(segments))
                segment = segments[segment_indices[request_id]]
                engine.add_request(request_id, dataclasses.replace(segment, is_streaming=rng.random() < 0.1))
            if rng.random() < 0.25:
                run_step()
        while engine.has_unfinished_requests():
            run_step()

    assert outputs_by_id.keys() == segment_indices.keys()
    assert engine.get_stats()[:3] == (0, 0, 0)
    assert min(abort_states["running"], abort_states["waiting"]) > 100
    assert {segment_indices[key] for key in segment_indices.keys() - aborted_ids} == set(range(len(segments)))
    assert compilations == []
    for request_id, (*earlier, last) in outputs_by_id.items():
        assert [output.stop_reason for output in earlier] == [None] * len(earlier)
        assert (last.stop_reason, last.error) == ("abort" if request_id in aborted_ids else "length", None)
        if request_id not in aborted_ids:
            audio = np.concatenate([output.audio for output in (*earlier, last)])
            assert compute_relative_error(audio, solo_audio[segment_indices[request_id]]) < 2e-5


def test_sequences_keep_their_caches_when_the_pool_grows_and_when_they_wait_for_pages(model, segments, solo_audio):
    engine, chunks = Engine(model.get_replica(), CONFIG), collections.defaultdict(list)
    indices, pool_sizes, skipped_step_count = {"0": 6, "1": 7, "2": 7, "3": 7}, set(), 0
    engine.add_request("0", segments[6])
    for step_index in range(1000):
        for request_id in ("1", "2", "3") if step_index == 2 else ():
            engine.add_request(request_id, segments[7])
        for output in (outputs := engine.step()):
            chunks[output.request_id].append(output.audio)
        pool_sizes.add(engine.get_stats().pool_page_count)
        skipped_step_count += engine.get_stats().running_count > len(outputs)
        if not engine.has_unfinished_requests():
            break
    assert (pool_sizes, skipped_step_count > 0) == ({2, 6}, True)
    for request_id, index in indices.items():
        assert compute_relative_error(np.concatenate(chunks[request_id]), solo_audio[index]) < 2e-5


def test_a_prompt_that_is_prefilled_over_several_steps_gives_the_same_audio(model, segments, solo_audio):
    engine = Engine(model.get_replica(), CONFIG)
    engine.warm_up()
    request = Edit(source_audio=make_recording(9.0), instruction="a b " * 12, max_generate_length=62, **OPTIONS)
    (segment,) = model.input_processor.process_request(request).segments
    expected = run_alone(engine, segment)
    engine.add_request("stream", dataclasses.replace(segments[6], is_streaming=True))
    engine.step()
    engine.add_request("long", segment)
    steps = [[output.audio for output in engine.step() if output.request_id == "long"] for _ in range(20)]
    assert len(segment.tokens) > 128
    assert not any(steps[:2])
    assert compute_relative_error(np.concatenate([chunk for step in steps for chunk in step]), expected) < 2e-5


def test_updated_weights_give_the_audio_of_a_freshly_loaded_model_without_compiling(
    model, segments, solo_audio, tmp_path
):
    other = open_checkpoint(
        write_random_checkpoint(tmp_path / "other", cases.SIZES["flow"], seed=99, words=cases.WORDS)
    )
    mesh, names = model.get_replica().mesh, list(flatten_weights(Network(model.config)))
    fresh = Replica(restore(other, mesh, "float32", unrolled=True), other.config, mesh, TimingStats())
    expected = run_alone(Engine(fresh, CONFIG), segments[-1])
    engine = Engine(model.get_replica(), CONFIG)
    run_alone(engine, segments[-1])  # its recording is now in the encoder cache
    weights = {
        name: jnp.asarray(other.read(name)) if index % 2 else other.read(name) for index, name in enumerate(names)
    }
    try:
        with record_compilations() as compilations:
            engine.update_weights(weights)
            actual = run_alone(engine, segments[-1])
    finally:
        engine.update_weights({name: model.checkpoint.read(name) for name in names})
    assert compilations == []
    np.testing.assert_array_equal(actual, expected)
    assert compute_relative_error(actual, solo_audio[-1]) > 0.1


def test_unstacking_on_a_device_casts_and_survives_the_donation_of_its_input():
    stacked = jnp.arange(6.0).reshape(3, 2)
    layers, (whole,) = unstack_on_device(stacked, jnp.bfloat16, True), unstack_on_device(stacked, stacked.dtype, False)
    stacked.delete()
    assert {layer.dtype for layer in layers} == {np.dtype(jnp.bfloat16)}
    np.testing.assert_array_equal([np.stack(layers), whole], [np.arange(6).reshape(3, 2)] * 2)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"core.dit.outptu.bias": np.zeros(8)}, "did you mean 'core.dit.output.bias'"),
        (
            {"core.dit.output.bias": np.zeros(8), "core.dit.transformer.layers.up.bias": np.zeros(1)},
            r"shape \(1,\); expected \(2, ",
        ),
    ],
)
def test_invalid_weights_are_refused_and_change_nothing(model, weights, message):
    network = model.get_replica().network
    with pytest.raises(InputError, match=message):
        Engine(model.get_replica(), CONFIG).update_weights(weights)
    assert model.get_replica().network is network


def test_a_busy_engine_refuses_new_weights_and_an_idle_one_releases_its_pool(model, segments, solo_audio):
    engine = Engine(model.get_replica(), CONFIG)
    engine.add_request("a", segments[6])
    engine.step()
    for method in (lambda: engine.update_weights({}), engine.release_cache):
        with pytest.raises(DotsError, match="needs an idle engine"):
            method()
    for request_id in ("a", "a", "unknown"):
        engine.abort_request(request_id)
    assert [(output.request_id, output.stop_reason) for output in engine.step()] == [("a", "abort")]
    engine.release_cache()
    assert engine.get_stats().pool_page_count == 0
    assert compute_relative_error(run_alone(engine, segments[2]), solo_audio[2]) < 2e-5
