"""The training call, against the reference and against generation."""

import functools

import jax
import numpy as np
import pytest

from convert.reference import write_noise
from dotsjax.audio.synthetic import synthesize_test_audio
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.checkpoint.table import conversion_table
from dotsjax.codec.decoder import StreamingDecoder
from dotsjax.codec.encoder import sample_latents
from dotsjax.data.dataset import FamilyDataset, PreparedDataset
from dotsjax.data.features import make_features
from dotsjax.data.mixture import PackedLengths
from dotsjax.data.records import ExampleTexts
from dotsjax.data.rows import pack_row
from dotsjax.diagnostics.inference import compute_relative_error
from dotsjax.inference.requests import Edit
from dotsjax.prepare.config import PrepareConfig
from dotsjax.prepare.job import PrepareJob
from dotsjax.runtime.sharding import make_mesh
from dotsjax.text.instruction import Instruction
from dotsjax.training.config import TrainConfig
from dotsjax.training.train_step import TrainStep
from tests import cases
from tests.support import golden, write_manifest

ROW = PackedLengths(tokens=200, input_patch_count=48, target_patch_count=40, labels=160, examples=4)
EMPTY_MICROBATCH = [[], [], []]  # all batches have one shape, and so one executable


def stack_batch(config, parts):
    """From a list of parts, each a list of rows, each a list of samples."""
    rows = [jax.tree.map(lambda *x: np.stack(x), *[pack_row(row, ROW, config) for row in part]) for part in parts]
    return jax.tree.map(lambda *x: np.stack(x), *rows)


def make_step(checkpoint, **settings):
    step = TrainStep(checkpoint.config, TrainConfig(**settings), make_mesh(jax.devices()[:1]), ROW, max_patch_count=24)
    return step, step.load_trained_weights(checkpoint), step.load_frozen_weights(checkpoint)


@pytest.fixture(scope="module")
def checkpoint(checkpoints):
    return open_checkpoint(checkpoints("training"))


@pytest.fixture(scope="module")
def encoded(checkpoint, recordings, tmp_path_factory):
    """The reference's utterances, through `prepare`."""
    manifest, directory = (
        write_manifest(recordings / "training.jsonl", cases.TRAINING_ROWS),
        tmp_path_factory.mktemp("p"),
    )
    PrepareJob([manifest], directory, PrepareConfig(held_out=0)).run(checkpoint)
    stream = FamilyDataset(dataset := PreparedDataset([directory]), "training", "tts", checkpoint.tokenizer, 0)
    actual = {stream[i].get_field("id"): dataset.read_recording(stream[i], "target", 0) for i in range(3)}
    return [actual[row["fid"]] for row in cases.TRAINING_ROWS]


@pytest.fixture(scope="module")
def samples(checkpoint, encoded, tmp_path_factory):
    noise = np.load(write_noise(tmp_path_factory.mktemp("noise") / "noise.npz", checkpoint.config))
    return [
        make_features(
            checkpoint.tokenizer,
            ExampleTexts("", "", row["text"]),
            sample_latents(posterior, noise["posterior"][: len(posterior)]).reshape(-1, 4, 8),
            noise=noise["flow"][: len(posterior) // 4],
            time=row["time"],
            speaker=speaker if row["voiced"] else None,
            conditioned=row["conditioned"],
            cross_entropy="text",
        )
        for row, (posterior, speaker) in zip(cases.TRAINING_ROWS, encoded, strict=True)
    ]


@pytest.fixture(scope="module")
def gradients(checkpoint):
    step, weights, frozen = make_step(checkpoint)
    compiled = jax.jit(step.compute_gradients)
    return lambda parts: jax.device_get(compiled(weights, frozen, stack_batch(checkpoint.config, parts)))


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def check_against(reference, actual, terms, config):
    for term_name, reference_name in (("flow", "fm_loss"), ("stop", "eos_loss"), ("cross_entropy", "ce_loss")):
        assert reference[reference_name] > 0.1
        assert terms[term_name] == pytest.approx(reference[reference_name], rel=1e-5), term_name
    table, errors = conversion_table(config), {}
    for name, gradient in actual.items():
        entry = table[name]
        for layer, sources in zip(gradient if entry.stacked else [gradient], entry.sources, strict=True):
            for source, part in zip(sources, entry.layout.split(layer), strict=True):
                errors[source] = compute_relative_error(part, reference[f"gradient.{source}"])
    assert {f"gradient.{name}" for name in errors} == {name for name in reference if name.startswith("gradient.")}
    print("worst gradient:", max(errors.values()))
    assert not {name: error for name, error in errors.items() if not error < 1e-4}


def test_prepared_data_and_tokens_are_the_references(encoded, samples):
    reference = golden("training")
    for index, ((posterior, speaker), sample) in enumerate(zip(encoded, samples, strict=True)):
        assert len(posterior) == reference["latent_lengths"][index]
        assert sample.tokens.tolist() == reference["input_ids"][index, : len(sample.tokens)].tolist()
        assert compute_relative_error(posterior, reference["latents"][index].T[: len(posterior)]) < 1e-5
        assert compute_relative_error(speaker, reference["xvector"][index]) < 1e-5


def test_losses_and_gradients_equal_the_references(gradients, samples, checkpoint):
    check_against(golden("training"), *gradients([[samples, [], []], EMPTY_MICROBATCH]), checkpoint.config)


@pytest.mark.reference
def test_losses_and_gradients_equal_the_live_references(gradients, samples, checkpoint, tmp_path):
    from convert.make_golden import training_outputs
    from convert.reference import default_python

    check_against(
        training_outputs(default_python(), tmp_path),
        *gradients([[samples, [], []], EMPTY_MICROBATCH]),
        checkpoint.config,
    )


def test_packing_and_accumulation_change_nothing(gradients, samples):
    edit = samples[0]._replace(noise=samples[0].noise[:9])  # its first patches now stand as a source
    first, second, third = samples[1], edit, samples[2]
    packed = flatten_tree(gradients([[[first, second, third], [], []], EMPTY_MICROBATCH]))
    assert (
        compute_relative_error(flatten_tree(gradients([[[first], [second], [third]], EMPTY_MICROBATCH])), packed) < 1e-5
    )
    assert (
        compute_relative_error(flatten_tree(gradients([[[second], [], []], [[], [third, first], []]])), packed) < 1e-5
    )


def test_unrolled_layers_change_nothing(checkpoint, gradients, samples):
    step, weights, frozen = make_step(checkpoint, unroll=True, remat="none")
    actual = jax.jit(step.compute_gradients)(weights, frozen, stack_batch(checkpoint.config, [[samples]]))
    assert (
        compute_relative_error(flatten_tree(actual), flatten_tree(gradients([[samples, [], []], EMPTY_MICROBATCH])))
        < 1e-5
    )


def test_the_training_call_gives_the_velocities_of_cached_generation(model, monkeypatch):
    """One unguided Euler step from noise is that noise plus the velocity at time 0; the midpoint rule uses time 1/2."""
    generated_latents, decode = [], StreamingDecoder.decode_latents
    monkeypatch.setattr(
        StreamingDecoder, "decode_latents", lambda s, x, **k: generated_latents.append(x) or decode(s, x, **k)
    )
    rng, instruction = np.random.default_rng(0), 'Hello <sub targ="small">brave</sub> world.'
    noise = {"posterior": rng.standard_normal((99, 8), "f"), "flow": rng.standard_normal((7, 4, 8), "f")}
    options = {"noise": noise, "guidance_scale": 0, "speaker_scale": 1, "num_steps": 1, "ode_method": "midpoint"}
    request = Edit(source_audio=(synthesize_test_audio(1, 16_000), 16_000), instruction=instruction, **options)
    segment = model.input_processor.process_request(request).segments[0]
    model.run(request.model_copy(update={"max_generate_length": segment.prompt_patch_count + 7}))

    posterior, speaker = model.get_replica().encoder.encode_prompt(
        segment.prompt_audio.samples, needs_posterior=True, needs_speaker=True
    )
    patches = np.concatenate(
        [sample_latents(posterior, noise["posterior"][: len(posterior)]), *generated_latents]
    ).reshape(-1, 4, 8)
    step, weights, frozen = make_step(model.checkpoint)
    texts = ExampleTexts.of(Instruction.parse(instruction))

    @jax.jit
    def predict_velocities(weights, rows):
        core = step.build_core(weights)
        states = jax.vmap(lambda x, index: x[index])(
            step.objective.compute_hidden_states(core, rows), rows.target_tokens
        )
        return step.objective.compute_velocities(core, rows, states)[0][0, :7]

    def predict_at(time, noisy):
        start = (noisy - time * clean) / (1 - time)
        sample = make_features(model.checkpoint.tokenizer, texts, patches, noise=start, time=time, speaker=speaker)
        assert sample.tokens[:-7].tolist() == segment.tokens.tolist()
        return predict_velocities(
            weights | frozen.core, jax.tree.map(lambda x: x[0], stack_batch(model.config, [[[sample]]]))
        )

    clean = np.asarray(model.get_replica().network.core.normalize_latents(patches[-7:]))
    halfway = noise["flow"] + 0.5 * np.asarray(predict_at(0.0, noise["flow"]))
    for actual, cached in zip(np.asarray(predict_at(0.5, halfway)), clean - noise["flow"], strict=True):
        assert compute_relative_error(actual, cached) < 1e-5


@pytest.mark.slow
def test_bfloat16_gradients_follow_float32(checkpoint, gradients, samples):
    step, weights, frozen = make_step(checkpoint, precision="bfloat16", remat="products")
    actual, terms = jax.jit(step.compute_gradients)(weights, frozen, stack_batch(checkpoint.config, [[samples]]))
    expected, expected_terms = gradients([[samples, [], []], EMPTY_MICROBATCH])
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {np.dtype("float32")}
    assert 1e-4 < compute_relative_error(flatten_tree(actual), flatten_tree(expected)) < 0.05
    assert compute_relative_error(flatten_tree(terms), flatten_tree(expected_terms)) < 0.01


def test_no_logits_are_made_where_the_mask_is_zero(checkpoint):
    step, weights, frozen = make_step(checkpoint)
    for labels, expected in ((0, False), (8, True)):
        rows = jax.tree.map(lambda x: x[None], pack_row([], ROW._replace(labels=labels), checkpoint.config))
        text = str(
            jax.make_jaxpr(
                functools.partial(step.objective.compute_loss_sums, step.build_core(weights | frozen.core), {})
            )(rows)
        )
        assert (f",{checkpoint.tokenizer.size}]" in text) == expected
        assert f"{ROW.tokens},{checkpoint.tokenizer.size}]" not in text
