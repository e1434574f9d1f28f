"""Trains the VAE between its filterbank and its oscillators, to give the pitch and the amplitude of each partial."""

import functools
import math
import pickle
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from dotsjax.audio.io import read_audio
from dotsjax.audio.prepare import pad_to_multiple
from dotsjax.checkpoint.base import DerivedCheckpoint, write_config
from dotsjax.checkpoint.orbax_checkpoint import write_trees
from dotsjax.checkpoint.toy_tokenizer import write_toy_tokenizer
from dotsjax.model.causal import StreamingState
from dotsjax.model.network import Network, flatten_weights, map_weights
from dotsjax.storage.atomic import create_directory_atomically, write_atomically
from dotsjax.training.optimizer import Axes, muon
from nano import wiring
from nano.partials import BAND_EDGES, CENTRE_HZ, FULL_SCALE, HARMONICS, HOP, UNIT_HZ, Analysis, analyse
from nano.wiring import LATENTS, PITCH_LATENTS, Weights

_BATCH, _FRAMES = 12, 40
_RATE, _WARM_UP, _SAVE_EVERY = 2.5e-3, 100, 500
_WEIGHTS, _UNVOICED_WEIGHT = {"amplitudes": 1, "spectrum": 0.2, "pitch": 0.15, "prior": 1e-3}, 0.05
_MEL_BANDS, _QUIETEST = 40, 5e-4
_PITCH_DEVIATION = 3.0  # once normalised, against 1 for the others: the editor then attends to the pitch


def read_frames(paths: Sequence[Path]) -> tuple[np.ndarray, Analysis]:
    """All the recordings end to end, frame by frame."""

    def read(path: Path) -> tuple[np.ndarray, ...]:
        samples = pad_to_multiple(read_audio(path).samples, HOP)
        return samples.reshape(-1, HOP), *analyse(samples)

    with ThreadPoolExecutor(2) as threads:
        samples, *analysis = map(np.concatenate, zip(*threads.map(read, paths), strict=True))
    return samples, Analysis(*analysis)


def _filled(fixed: Weights, learned: Weights) -> Weights:
    return fixed | {name: jnp.asarray(fixed[name]).at[part].set(learned[name]) for name, part in _parts().items()}


_parts = functools.cache(wiring.learned_parts)


def _network(weights: Weights) -> Network:
    """Without the channels and the residuals that stay zero."""
    used = {name: weights[name][..., :2] for name in ("encoder.input.weight", "encoder.input.bias")}
    used["encoder.stages.0.downsample.weight"] = weights["encoder.stages.0.downsample.weight"][:, :2]
    network = map_weights((weights | used).get, Network(wiring.CONFIG))
    for stage, count in zip(network.encoder.stages, wiring.RESIDUALS_IN_USE, strict=True):
        stage.residuals = nnx.List(list(stage.residuals)[:count])
    return network


def _initial(fixed: Weights) -> Weights:
    rng, learned = np.random.default_rng(0), {}
    for name, part in _parts().items():
        shape = fixed[name][part].shape
        gain = (
            0 if len(shape) == 1 else 0.3 if name.endswith(("plain.weight", "convs.1.weight", "convs.3.weight")) else 1
        )
        inputs = shape[-1] if len(shape) < 3 else shape[0] * shape[1]
        learned[name] = rng.standard_normal(shape, np.float32) * np.float32(gain / math.sqrt(inputs))
    return learned


def _posterior(network: Network, samples: jax.Array) -> list[jax.Array]:
    frames = jnp.full(len(samples), samples.shape[1])
    return jnp.split(network.encoder(samples.reshape(len(samples), -1), frames), 2, axis=-1)


def _log_mel(roots: jax.Array, pitch: jax.Array) -> jax.Array:
    """Harmonics and noise together, so that a weak sound keeps its level even where its voicing is in doubt."""

    def bands(hertz: Any) -> jax.Array:
        places = _MEL_BANDS * jnp.log1p(hertz / 700) / math.log1p(BAND_EDGES[-1] / 700)
        return jnp.maximum(0, 1 - jnp.abs(places[..., None] - jnp.arange(1, _MEL_BANDS + 1)))

    harmonics = bands((CENTRE_HZ + UNIT_HZ * pitch[..., None]) * HARMONICS)
    noises = bands(np.linspace(BAND_EDGES[:-1], BAND_EDGES[1:], 16)).mean(axis=0)
    harmonic, noise = jnp.split(jnp.square(jnp.square(roots) * FULL_SCALE), [len(HARMONICS)], axis=-1)
    return jnp.log(harmonic @ harmonics + noise @ noises + _QUIETEST**2)


def _loss(learned: Weights, fixed: Weights, samples: jax.Array, expected: Analysis, noise: jax.Array) -> Any:
    network = _network(_filled(fixed, learned))
    mean, log_deviation = _posterior(network, samples)
    # No learned weight of the decoder reads the phase, so its LSTM can be passed by.
    decoder, latents = network.decoder, mean + noise * jnp.exp(log_deviation)
    x = decoder.input.unpadded(jnp.pad(latents, ((0, 0), (decoder.lookahead,) * 2, (0, 0))))
    (branch,) = decoder.stages[0].branches  # and its Snakes' filters change nothing, at a third of the step's time
    branch.snakes = nnx.List([lambda x, _, snake=snake: snake.unfiltered(x) for snake in branch.snakes])
    roots = decoder.stages[0](x, StreamingState())[..., wiring.ROOTS].reshape(expected.roots.shape)
    pitch_errors = jnp.abs(mean[..., :PITCH_LATENTS] - expected.pitch[..., None]).mean(axis=-1)
    found, heard = (_log_mel(own, expected.pitch) for own in (roots, expected.roots))
    terms = {
        "amplitudes": (jnp.abs(roots - expected.roots) / (expected.roots + 0.5)).mean(),
        "spectrum": optax.huber_loss(found, heard, delta=0.5).mean(),
        "pitch": (pitch_errors * expected.voiced.clip(_UNVOICED_WEIGHT)).mean(),
        "prior": jnp.square(mean[..., PITCH_LATENTS:]).mean(),  # all that is left of the KL at a fixed deviation
    }
    return sum(_WEIGHTS[name] * term for name, term in terms.items()), terms


def _crops(samples: np.ndarray, analysis: Analysis, step: int) -> tuple[np.ndarray, Analysis, np.ndarray]:
    rng = np.random.default_rng(step)
    frames = rng.integers(len(samples) - _FRAMES, size=(_BATCH, 1)) + np.arange(_FRAMES)
    gains = np.exp(rng.uniform(-0.3, 0.3, (_BATCH, 1, 1))).astype(np.float32)
    expected = Analysis(
        analysis.roots[frames] * np.sqrt(gains)[..., None], analysis.pitch[frames], analysis.voiced[frames]
    )
    return samples[frames] * gains, expected, rng.standard_normal((_BATCH, _FRAMES, LATENTS), np.float32)


def train(recordings: Sequence[Path], steps: int, saved: Path, destination: Path) -> None:
    """Resumes from `saved`, and writes a checkpoint whose core is only a placeholder."""
    (samples, analysis), fixed = read_frames(recordings), wiring.fixed_weights(squared=False)
    learned = _initial(fixed)
    # A kernel's taps count among its inputs.
    kernels = {name: Axes((0, 1), range(2, w.ndim)) for name, w in learned.items() if w.ndim > 2}
    optimizer = optax.chain(optax.clip_by_global_norm(1), muon(kernels, optax.scale_by_adam(0.9, 0.99)))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(learned: Weights, moments: Any, rate: float, *batch: Any) -> Any:
        gradients, terms = jax.grad(_loss, has_aux=True)(learned, fixed, *batch)
        changes, moments = optimizer.update(gradients, moments, learned)
        return jax.tree.map(lambda weight, change: weight - rate * change, learned, changes), moments, terms

    done, learned, moments = (
        pickle.loads(saved.read_bytes()) if saved.exists() else (0, learned, optimizer.init(learned))
    )
    history, started = [], time.perf_counter()
    for step in range(done + 1, steps + 1):
        rate = _RATE * min(step / _WARM_UP, 1, 1.5 * (1 - step / steps) + 0.01)
        learned, moments, terms = update(learned, moments, rate, *_crops(samples, analysis, step))
        history.append(jax.device_get(terms))
        if step % _SAVE_EVERY == 0 or step == steps:
            write_atomically(saved, pickle.dumps(jax.device_get((step, learned, moments))))
            means = ", ".join(f"{name} {np.mean([own[name] for own in history[-100:]]):.4f}" for name in terms)
            print(f"VAE step {step}/{steps} after {time.perf_counter() - started:.0f} s: {means}", flush=True)
    _write(_filled(wiring.fixed_weights(squared=True), learned), samples, destination)


def _write(weights: Weights, samples: np.ndarray, destination: Path) -> None:
    some = samples[: len(samples) // 100 * 100].reshape(-1, 100, HOP)[:200]
    means = np.asarray(jax.jit(_posterior)(_network(weights), some)[0]).reshape(-1, LATENTS)
    variances = means.var(axis=0)
    # One scale for the latents of the spectrum, so that those which say little also weigh little.
    variances[PITCH_LATENTS:] = variances[PITCH_LATENTS:].mean()
    variances[:PITCH_LATENTS] /= _PITCH_DEVIATION**2
    weights = weights | {"core.latent_mean": means.mean(axis=0), "core.latent_var": variances}
    with create_directory_atomically(destination, replace=["**/*"]) as directory:
        write_toy_tokenizer(directory, "", 0)
        write_config(directory, wiring.SIZE)
        # The checkpoint's own config sizes the core, so the placeholder's zeros are added once it is open.
        checkpoint = DerivedCheckpoint(directory, lambda name: np.asarray(weights[name]), "nano's VAE")
        for name, shape in flatten_weights(Network(checkpoint.config)).items():
            weights.setdefault(name, np.zeros(shape.shape, np.float32))
        write_trees(checkpoint, directory)
