import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from convert.stages import compute_core_errors, compute_stage_errors
from dotsjax.audio.synthetic import synthesize_test_audio
from dotsjax.checkpoint.restore import restore
from dotsjax.checkpoint.sizes import RELEASED
from dotsjax.codec.decoder import StreamingDecoder
from dotsjax.diagnostics.inference import compute_relative_error
from dotsjax.model.attention import CausalMask, make_segment_attention
from dotsjax.model.config import ModelConfig
from dotsjax.model.network import Network, flatten_weights
from dotsjax.model.snake import sine_squared
from tests import cases
from tests.support import golden


@pytest.fixture(scope="module")
def stacked(model):
    return restore(model.checkpoint, model.get_replica().mesh, "float32", unrolled=False)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


@pytest.mark.parametrize("name", [name for name, case in cases.CASES.items() if case.trace])
def test_each_module_alone_equals_the_reference(prepared, name):
    model, request = prepared(name)
    errors = dict(
        compute_stage_errors(
            model.get_replica(), model.input_processor.process_request(request).segments[0], golden(name)
        )
    )
    assert len(errors) == 10
    # The reference takes logarithms of float32 spectra, whose quiet bins are mostly rounding.
    assert errors.pop("filterbank") < 1e-4
    assert max(errors.values()) < 1e-5, errors


def test_scanned_layers_equal_the_reference(stacked):
    assert max(error for _, error in compute_core_errors(stacked.core, golden("speak_after_a_prompt"))) < 1e-5


def test_the_released_size_has_the_published_parameter_counts():
    weights = flatten_weights(Network(ModelConfig.model_validate(RELEASED)))

    def count(prefix):
        return sum(math.prod(weight.shape) for name, weight in weights.items() if name.startswith(prefix))

    assert count("core.lm.") == 1_543_308_800
    assert count("core.semantic_encoder.") == 305_498_752
    assert count(("core.dit.", "core.stop_head.")) == 344_554_880 + 4_729_346


def test_packed_examples_do_not_see_each_other(stacked):
    @jax.jit
    def run(core, patches, noisy, times, segments, order):
        is_segment_start, rows = order == 0, jnp.repeat(segments, 2, axis=1)
        attend = make_segment_attention(CausalMask(), rows)
        heard, _ = core.semantic_encoder(patches, jnp.zeros_like(patches[:, 0, 0]), attend, is_segment_start)
        states, _ = core.lm(heard, make_segment_attention(CausalMask(), segments), order)
        modulations = core.dit.modulations(times, jnp.ones((1, 1, 512)), times > 0.5)
        return core.dit.predict_velocities(states, patches, noisy, modulations, segments, order)

    patches, noisy, times = normal(1, 6, 4, 8), normal(1, 6, 4, 8, seed=1), np.float32([[0.2, 0.7]])
    segments, order = np.array([[0, 0, 0, 1, 1, 1]]), np.array([[0, 1, 2, 0, 1, 2]])
    packed = run(stacked.core, patches, noisy, times, segments, order)
    apart = [x.reshape(2, -1, *x.shape[2:]) for x in (patches, noisy, times, 0 * segments, order)]
    assert compute_relative_error(np.reshape(packed, -1), np.reshape(run(stacked.core, *apart), -1)) < 1e-5


def test_the_vae_gives_the_same_in_chunks_as_whole_and_padded(model):
    replica, hop, frames = model.get_replica(), model.config.vae.hop, np.array([44])
    call = jax.jit(lambda module, *inputs: module(*inputs))
    samples = synthesize_test_audio(2, 16_000)
    whole = call(replica.network.encoder, samples[None], frames)[0, :44]
    assert compute_relative_error(replica.encoder.encode_posteriors([samples[: 44 * hop]])[0], np.asarray(whole)) < 1e-5

    latents = normal(50, 8)
    whole = np.asarray(call(replica.network.decoder, latents[None], frames))[0, : 44 * hop]
    for patches in (1, 3, 4):
        stream, size = StreamingDecoder(replica.decoder, 4 * patches), 4 * patches
        parts = [latents[:44][start : start + size] for start in range(0, 44, size)]
        chunks = [chunk for part in parts for chunk in stream.decode_latents(part, is_last=part is parts[-1])]
        assert compute_relative_error(np.concatenate([chunk.to_numpy() for chunk in chunks]), whole) < 1e-5


def test_a_speaker_vector_ignores_padding_and_neighbours(model):
    codec = model.get_replica().encoder
    short, long = (codec.compute_prompt_features(synthesize_test_audio(seconds, 16_000)) for seconds in (3, 9))
    batch = normal(2, 1000, 80)
    batch[0, : len(short)], batch[1, : len(long)] = short, long
    together = jax.jit(lambda encoder, *x: encoder(*x))(
        model.get_replica().network.speaker, batch, np.array([len(short), len(long)])
    )
    assert compute_relative_error(np.asarray(together), np.stack(codec.encode_speakers([short, long]))) < 1e-5


def test_the_fast_squared_sine_is_as_exact_as_its_argument():
    angles = np.linspace(-60, 60, 200_001, dtype=np.float32)
    error = np.abs(np.asarray(sine_squared(jnp.asarray(angles))) - np.sin(angles.astype(np.float64)) ** 2)
    assert (error < 4e-7 + 1.2e-7 * np.abs(angles)).all()
