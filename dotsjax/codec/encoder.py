"""Runs the VAE encoder and the speaker encoder on batches of recordings."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Float32, Int

from dotsjax.audio import filterbank
from dotsjax.audio.resample import resample_with
from dotsjax.audio.waveform import Waveform
from dotsjax.codec.streaming import StreamingFunction
from dotsjax.model.causal import StreamingState
from dotsjax.model.config import ModelConfig
from dotsjax.model.network import Network
from dotsjax.model.speaker import FRAME_MULTIPLE, SpeakerEncoder
from dotsjax.model.vae_encoder import VaeEncoder
from dotsjax.runtime.compilation import CompiledFunction, FlatModule, TimingStats

Posterior = Float32[np.ndarray, "frames 2*latent"]
Features = Float32[np.ndarray, "frames mel"]
SpeakerVector = Float32[np.ndarray, "speaker"]


class EncodedAudio(NamedTuple):
    """It holds the posterior and not a sample of it, so requests with different seeds can share it."""

    posterior: Posterior | None = None
    speaker: SpeakerVector | None = None


def sample_latents(
    posterior: Posterior, noise: Float32[np.ndarray, "frames latent"]
) -> Float32[np.ndarray, "frames latent"]:
    mean, log_deviation = np.split(posterior, 2, axis=-1)
    return mean + noise * np.exp(log_deviation)


def run_vae_encoder(
    encoder: VaeEncoder,
    previous_state: list[Array] | None,
    samples: Float[Array, "batch samples"],
    first_frame: Int[Array, ""],
    frame_counts: Int[Array, "batch"],
) -> tuple[list[Array], Float[Array, "batch frames 2*latent"]]:
    state = StreamingState(previous_state)
    return state.next_state, encoder.chunk(samples, state, first_frame, frame_counts)


def run_speaker_encoder(
    encoder: SpeakerEncoder, features: Float[Array, "batch frames mel"], frame_counts: Int[Array, "batch"]
) -> Float[Array, "batch speaker"]:
    return encoder(features, frame_counts)


class AudioEncoder:
    """Encodes `batch_size` recordings at a time, in chunks of `chunk_frame_count`. Neither changes a result."""

    def __init__(
        self,
        network: Network,
        config: ModelConfig,
        mesh: Mesh,
        timing_stats: TimingStats,
        chunk_frame_count: int,
        batch_size: int = 1,
    ) -> None:
        self._config, self._mesh, self._timing_stats = config, mesh, timing_stats
        self._vae, self._speaker = FlatModule(network.encoder), FlatModule(network.speaker)
        self._chunk_frame_count, self._zero_lengths = chunk_frame_count, np.zeros(batch_size, np.int32)
        self._speaker_functions: dict[int, CompiledFunction] = {}
        # Features are padded to a multiple of this, which covers the longest crop.
        crop_seconds = config.xvec_max_audio_seconds if config.xvec_max_audio_seconds > 0 else 10
        crop_frame_count = crop_seconds * filterbank.SAMPLE_RATE / filterbank.HOP
        self._speaker_frame_multiple = math.ceil(crop_frame_count / FRAME_MULTIPLE) * FRAME_MULTIPLE

    def set_network(self, network: Network) -> None:
        self._vae.set_module(network.encoder)
        self._speaker.set_module(network.speaker)

    @functools.cached_property
    def vae_function(self) -> StreamingFunction:
        samples = np.zeros((len(self._zero_lengths), self._chunk_frame_count * self._config.vae.hop), np.float32)
        examples = samples, np.int32(0), self._zero_lengths
        return StreamingFunction(run_vae_encoder, self._vae, self._mesh, self._timing_stats, *examples)

    def list_speaker_functions(self, max_seconds: float = 0) -> list[CompiledFunction]:
        """Those for recordings of up to `max_seconds`: one, unless the config disables cropping."""
        if not self._config.speaker_encoder:
            return []
        is_cropped, multiple = self._config.xvec_max_audio_seconds > 0, self._speaker_frame_multiple
        max_frame_count = 0 if is_cropped else max_seconds * filterbank.SAMPLE_RATE / filterbank.HOP
        function_count = max(1, math.ceil(max_frame_count / multiple))
        return [self._get_speaker_function(multiple * (index + 1)) for index in range(function_count)]

    def _get_speaker_function(self, frame_count: int) -> CompiledFunction:
        if frame_count not in self._speaker_functions:
            features = np.zeros((len(self._zero_lengths), frame_count, filterbank.MEL_BINS), np.float32)
            function = CompiledFunction(
                run_speaker_encoder, self._speaker, self._mesh, self._timing_stats, features, self._zero_lengths
            )
            self._speaker_functions.setdefault(frame_count, function)
        return self._speaker_functions[frame_count]

    def encode_prompt(self, samples: Waveform, *, needs_posterior: bool, needs_speaker: bool) -> EncodedAudio:
        speaker = self.encode_speakers([self.compute_prompt_features(samples)])[0] if needs_speaker else None
        return EncodedAudio(self.encode_posteriors([samples])[0] if needs_posterior else None, speaker)

    def compute_prompt_features(self, samples: Waveform) -> Features:
        """Of the recording's start, where the reference would crop at random."""
        sample_rate, crop_seconds = self._config.vae.sample_rate, self._config.xvec_max_audio_seconds
        if crop_seconds > 0:
            samples = samples[: round(sample_rate * crop_seconds)]
        if (speaker := self._speaker.module) is not None and speaker.resampler is not None:
            decimation = sample_rate // math.gcd(sample_rate, filterbank.SAMPLE_RATE)
            samples = resample_with(samples, np.asarray(speaker.resampler.get_value())[:, 0], decimation)
        return filterbank.filterbank(samples)

    def encode_posteriors(self, recordings: Sequence[Waveform]) -> list[Posterior]:
        hop, delay, chunk_frame_count = self._config.vae.hop, self._vae.module.delay, self._chunk_frame_count

        def encode_batch(samples: np.ndarray, lengths: np.ndarray) -> list[Posterior]:
            state, outputs = self.vae_function.initial_state, []
            for index, chunk in enumerate(samples.reshape(len(samples), -1, chunk_frame_count * hop).swapaxes(0, 1)):
                state, output = self.vae_function(state, chunk, np.int32(index * chunk_frame_count), lengths // hop)
                outputs.append(output)
            rows = np.concatenate(jax.device_get(outputs), axis=1)
            return [row[delay : delay + length // hop] for row, length in zip(rows, lengths, strict=True)]

        return self._map_batches(encode_batch, recordings, chunk_frame_count * hop, margin=delay * hop)

    def encode_speakers(self, features: Sequence[Features]) -> list[SpeakerVector]:
        def encode_batch(padded: np.ndarray, frame_counts: np.ndarray) -> list[SpeakerVector]:
            return list(np.asarray(self._get_speaker_function(padded.shape[1])(padded, frame_counts)))

        return self._map_batches(encode_batch, features, self._speaker_frame_multiple)

    def _map_batches(
        self, encode: Callable[..., list[np.ndarray]], inputs: Sequence[np.ndarray], multiple: int, margin: int = 0
    ) -> list[np.ndarray]:
        """Inputs of similar length share a batch, zero-padded to a `multiple` that leaves at least `margin`."""
        batch_size, results = len(self._zero_lengths), dict[int, np.ndarray]()
        for indices in itertools.batched(sorted(range(len(inputs)), key=lambda i: -len(inputs[i])), batch_size):
            longest_input, lengths = inputs[indices[0]], self._zero_lengths.copy()
            padded_length = math.ceil((len(longest_input) + margin) / multiple) * multiple
            padded = np.zeros((batch_size, padded_length, *longest_input.shape[1:]), np.float32)
            for row, index in enumerate(indices):
                lengths[row] = len(inputs[index])
                padded[row, : lengths[row]] = inputs[index]
            results.update(zip(indices, encode(padded, lengths), strict=False))
        return [results[index] for index in range(len(inputs))]
