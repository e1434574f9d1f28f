import dataclasses
import itertools
import threading

import numpy as np
import pytest

import dotsjax
from dotsjax import Edit, GenerationError, InputError, Speak
from dotsjax.codec.encoder import AudioEncoder
from dotsjax.diagnostics.inference import compute_relative_error
from dotsjax.engine import replica
from dotsjax.engine.config import ACCELERATOR_PROFILE
from dotsjax.engine.engine import Engine
from dotsjax.inference.config_selector import ConfigSelector
from tests.support import make_recording, record_compilations, wait_until

INSTRUCTION = 'Hello <sub targ="small">brave</sub> world.'
SENTENCES = "This sentence is one of very many. 这句话也是其中之一。"


MIXED = [
    Edit(source_audio=make_recording(1.0), instruction=INSTRUCTION, seed=1, max_generate_length=14),
    Speak(text="Good morning.", seed=2, max_generate_length=37, guidance_scale=2.0),
    Speak(text="你好", prompt_audio=make_recording(3.0, 1), prompt_text="Hello.", seed=3, max_generate_length=25),
    Edit(
        source_audio=make_recording(6.0, 2), instruction=INSTRUCTION, seed=4, max_generate_length=60, use_xvector=False
    ),
    Speak(text="Hi.", prompt_audio=make_recording(1.0), seed=5, max_generate_length=1),
    Speak(text="Hi.", prompt_audio=make_recording(0.1), prompt_text="A", seed=6, max_generate_length=9),
    Speak(text="Another sampler.", seed=7, max_generate_length=5, guidance_scale=0, num_steps=2),
]


@pytest.fixture(scope="module")
def solo_audio(model):
    return [model.run(request).audio for request in MIXED]


def assert_same(results, expected):
    results = list(results)
    assert [result.error for result in results] == [None] * len(expected)
    assert (
        max(compute_relative_error(result.audio, audio) for result, audio in zip(results, expected, strict=True)) < 2e-5
    )


def test_an_item_is_the_same_alone_and_in_any_batch_or_order(model, solo_audio):
    assert_same(model.generate(MIXED[:-1], slots=4), solo_audio[:-1])
    assert_same(model.generate(MIXED[-2::-1] * 2, slots=4), solo_audio[-2::-1] * 2)
    assert_same(
        sorted(model.generate(iter(MIXED), ordered=False, slots=1), key=lambda result: result.index), solo_audio
    )


def test_the_seed_matters(model, solo_audio):
    assert compute_relative_error(model.run(MIXED[0].model_copy(update={"seed": 9})).audio, solo_audio[0]) > 0.1


def test_bfloat16_is_identical_whatever_the_slot_or_the_neighbours(models):
    model = models("flow", precision="bfloat16")
    item, *others = (Speak(text="word " * n, seed=n, max_generate_length=n) for n in (20, 40, 33, 5, 27, 9))
    (solo_result,) = model.generate([item], slots=4)
    for requests in ([*others[:3], item], [*others, item], [*others[2:], item]):
        assert np.array_equal(list(model.generate(requests, slots=4))[-1].audio, solo_result.audio)


def test_streamed_chunks_join_to_the_same_audio(model, solo_audio):
    for request, audio in zip(MIXED[1:3], solo_audio[1:3], strict=True):
        chunks = list(model.stream(request))
        assert len(chunks) > 2
        assert np.array_equal(np.concatenate(chunks), audio)


def test_closing_a_stream_or_a_generator_aborts_its_requests_and_stops_the_threads(model):
    request = Speak(text="a", max_generate_length=400)
    for iterator in (model.stream(request), model.generate([MIXED[4], request], ordered=False, slots=4)):
        step_count = model.get_stats().active_slot_steps
        next(iterator)
        iterator.close()
        wait_until(lambda: not {"dotsjax-engine", "dotsjax-output"} & {thread.name for thread in threading.enumerate()})
        assert model.get_stats()[:3] == (0, 0, 0)
        assert model.get_stats().active_slot_steps - step_count < 200


def test_an_accelerators_sizes_and_plain_attention_give_the_same_audio(checkpoints, solo_audio, monkeypatch):
    monkeypatch.setattr(replica, "CPU_PROFILE", dataclasses.replace(ACCELERATOR_PROFILE, batch_chunk_frames=8))
    model = dotsjax.load(checkpoints("flow"))
    assert_same(model.generate(MIXED[1:4], slots=2), solo_audio[1:4])
    assert_same(model.generate(MIXED[1:2], slots=1), solo_audio[1:2])  # one slot reads its caches in one piece


def test_200_mixed_lengths_compile_nothing_after_warm_up_and_keep_the_slots_busy(model):
    lengths = np.random.default_rng(0).integers(3, 30, 200).tolist()
    requests = [
        Speak(text="word " * n, max_generate_length=n)
        if i % 4
        else Edit(
            source_audio=make_recording(n / 20, i), instruction="a " * n, max_generate_length=13 + n, use_xvector="off"
        )
        for i, n in enumerate(lengths)
    ]
    initial_stats, results = model.get_stats(), model.generate(requests, ordered=False)
    next(results)
    with record_compilations() as compilations:
        assert [result.status for result in results] == ["ok"] * 199
    active_steps, total_steps = np.subtract(model.get_stats(), initial_stats)[-2:]
    assert compilations == []
    assert total_steps > sum(lengths)
    assert active_steps / total_steps >= 0.9


def test_twenty_lengths_one_at_a_time_share_their_programs(model, solo_audio):
    before = model.timing_stats.compilation_count
    for patches in range(20):
        model.edit(
            make_recording(0.5 + patches / 4), INSTRUCTION, max_generate_length=10 + 2 * patches, use_xvector="off"
        )
    assert model.timing_stats.compilation_count == before


@pytest.mark.parametrize("read_ahead", [False, True])
def test_an_endless_iterator_is_read_only_a_little_ahead(model, read_ahead):
    counter = itertools.count()
    requests = (Speak(text="a", seed=next(counter), max_generate_length=1) for _ in itertools.count())
    next(results := model.generate(requests, slots=4, read_ahead=read_ahead))
    results.close()
    assert next(counter) <= 1024


def test_a_recording_is_encoded_once_for_all_requests_and_calls(model, monkeypatch):
    calls, encode = [], AudioEncoder.encode_prompt
    monkeypatch.setattr(
        AudioEncoder, "encode_prompt", lambda *arguments, **keywords: calls.append(1) or encode(*arguments, **keywords)
    )
    requests = [
        Speak(text="a", prompt_audio=make_recording(0.5, 100 + i % 2), prompt_text="b", seed=i, max_generate_length=6)
        for i in range(8)
    ]
    results = list(model.generate(requests, slots=4))
    model.run(requests[0])
    assert len(calls) == 2
    assert compute_relative_error(results[0].audio, results[2].audio) > 0.1


def test_a_nan_fails_its_item_alone_and_does_not_persist_in_the_caches(model, solo_audio):
    noise = {"posterior": np.zeros((1, 8)), "flow": np.ones((40, 4, 8))}
    noise["flow"][20] = 3e38
    overflowing = Speak(text="word " * 40, noise=noise, max_generate_length=40)
    results = list(model.generate([overflowing] * 4 + MIXED[:-1], slots=4))
    assert all("non-finite" in str(result.error) and not result.duration for result in results[:4])
    assert_same(results[4:], solo_audio[:-1])


def test_an_item_too_large_for_memory_fails_alone(model, solo_audio, monkeypatch):
    monkeypatch.setattr(ConfigSelector, "get_max_page_count", lambda *_: 32)
    results = list(model.generate([Speak(text="word " * 300, max_generate_length=4000), *MIXED[:-1] * 2], slots=4))
    assert "out of memory" in str(results[0].error)
    assert_same(results[1:], solo_audio[:-1] * 2)


def test_a_bad_request_fails_alone(model, solo_audio):
    bad = Edit(source_audio="absent.wav", instruction="a"), MIXED[0].model_copy(update={"max_generate_length": 3})
    results = list(model.generate([bad[0], MIXED[0], bad[1]]))
    assert [type(result.error) for result in results] == [InputError, type(None), InputError]
    assert "max_generate_length=3 must exceed" in str(results[2].error)
    assert_same(results[1:2], solo_audio[:1])
    with pytest.raises(InputError, match=r"absent\.wav"):
        results[0].save("never.wav")


def test_a_device_failure_is_an_error_and_the_next_call_works(model, solo_audio, monkeypatch):
    def fail(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(Engine, "step", fail)
    with pytest.raises(GenerationError, match="RESOURCE_EXHAUSTED"):
        list(model.generate(MIXED[:2], slots=4))
    monkeypatch.undo()
    assert_same(model.generate(MIXED[:2], slots=4), solo_audio[:2])


def test_a_model_that_never_stops_fails_at_a_cap_that_follows_the_input(model):
    with pytest.raises(GenerationError, match=r"did not stop within 4\.8 s"):
        model.speak("Good morning.")
    with pytest.raises(GenerationError, match="did not stop"):
        list(model.stream(MIXED[0].model_copy(update={"max_generate_length": None})))


def test_a_45_second_source_has_a_limit_above_its_whole_target(model):
    (segment,) = model.input_processor.process_request(
        Edit(source_audio=make_recording(45), instruction=INSTRUCTION)
    ).segments
    assert segment.prompt_patch_count > 45 / 0.16
    assert segment.max_new_patch_count > 2 * segment.prompt_patch_count
    result = model.edit(
        make_recording(45),
        INSTRUCTION,
        max_generate_length=2 * segment.prompt_patch_count,
        use_xvector="off",
        num_steps=2,
        guidance_scale=0,
    )
    assert result.duration > 45


@pytest.mark.parametrize("prompt", [{}, {"prompt_audio": make_recording(1.0), "prompt_text": "Hello."}])
def test_long_text_is_spoken_in_segments_in_one_voice(models, monkeypatch, prompt):
    model, admitted, admit = models("stops"), [], Engine.add_request
    monkeypatch.setattr(Engine, "add_request", lambda *arguments: admitted.append(arguments[2]) or admit(*arguments))
    monkeypatch.setattr(ConfigSelector, "get_max_page_count", lambda *_: 32)  # the pool that other tests compile for
    request = Speak(text=SENTENCES * 25, **prompt)
    (result,) = model.generate([request], slots=4)
    assert result.stop_reason == "stop"
    assert len(admitted) >= 6
    assert len({segment.prompt_audio.digest for segment in admitted[1:]}) == 1
    assert all(segment.is_continuation and segment.expected_patch_count <= 127 for segment in admitted[1:])
    assert compute_relative_error(np.concatenate(list(model.stream(request))), result.audio) < 2e-5


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_step": 4}, "no option 'num_step'; did you mean 'num_steps'"),
        ({"num_steps": 0}, "num_steps"),
        ({"guidance_scale": float("nan")}, "guidance_scale"),
        ({"ode_method": "dopri5"}, "'euler', 'midpoint' or 'rk4'"),
        ({"prompt_text": "a"}, "prompt_text needs prompt_audio"),
        ({"prompt_audio": np.ones(9)}, r"\(samples, sample_rate\)"),
        ({"text": " "}, "text is empty"),
        ({"text": "a" * 50_001}, "at most 50000"),
    ],
)
def test_a_bad_option_is_refused_when_the_request_is_made(fields, message):
    with pytest.raises(InputError, match=message):
        Speak(**{"text": "hello"} | fields)
