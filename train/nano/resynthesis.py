"""Recordings through the VAE and back."""

from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from dotsjax.audio.prepare import pad_to_multiple
from dotsjax.audio.waveform import Waveform
from dotsjax.checkpoint.restore import restore
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.codec.encoder import sample_latents
from dotsjax.runtime.sharding import make_mesh

_FRAMES = 25  # lengths are rounded up to this, so that few are compiled


def resynthesiser(directory: Path) -> Callable[[Waveform], Waveform]:
    checkpoint, rng = open_checkpoint(directory), np.random.default_rng(0)
    network, config = restore(checkpoint, make_mesh(jax.devices()[:1]), "float32", unrolled=False), checkpoint.config
    encode, decode = jax.jit(lambda own, *x: own.encoder(*x)), jax.jit(lambda own, *x: own.decoder(*x))

    def resynthesised(samples: Waveform) -> Waveform:
        frames, padded = np.array([len(samples) // config.vae.hop]), pad_to_multiple(samples, _FRAMES * config.vae.hop)
        (posterior,) = np.asarray(encode(network, padded[None], frames))
        latents = sample_latents(posterior, rng.standard_normal((len(posterior), config.latent_dim), np.float32))
        return np.asarray(decode(network, latents[None], frames))[0, : frames[0] * config.vae.hop]

    return resynthesised
