"""The parts of the recipe's VAE that are set by hand."""

import jax
import numpy as np
import pytest

from dotsjax.analysis.pitch import track_pitch
from dotsjax.audio.waveform import Recording
from dotsjax.model.network import Network, map_weights
from nano import partials, wiring


def test_the_decoder_plays_what_the_analysis_finds():
    rng, frames, hertz = np.random.default_rng(0), 24, 211
    roots = np.where(np.arange(partials.PARTIALS) < 10, rng.uniform(0.3, 0.7, partials.PARTIALS), 0)
    weights = wiring.fixed_weights(squared=True)
    weights["decoder.stages.0.branches.0.convs.4.bias"][wiring.ROOTS] = roots
    latents = np.zeros((1, frames, wiring.LATENTS), np.float32)
    latents[..., : wiring.PITCH_LATENTS] = (hertz - partials.CENTRE_HZ) / partials.UNIT_HZ
    decoder = map_weights(weights.get, Network(wiring.CONFIG)).decoder
    (samples,) = np.asarray(jax.jit(lambda own: own(latents, np.array([frames])))(decoder))

    assert np.median(track_pitch(Recording(samples, 16_000)).hertz) == pytest.approx(hertz, abs=0.2)
    found = partials.analyse(samples)
    assert np.abs(found.roots[4:-4] - roots)[..., :10].max() < 0.01
    assert found.roots[4:-4, :, 10:].max() < 0.1
    assert np.abs(found.pitch[4:-4] - latents[0, 0, 0]).max() < 0.01


def test_no_weight_is_both_learned_and_wired():
    weights = wiring.fixed_weights(squared=True)
    assert not [name for name, part in wiring.learned_parts().items() if weights[name][part].any()]
