"""Runs the VAE decoder on latents as they are generated."""

from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Float32, Int

from dotsjax.audio.prepare import pad_to_multiple
from dotsjax.audio.waveform import Waveform
from dotsjax.codec.streaming import StreamingFunction
from dotsjax.model.causal import StreamingState
from dotsjax.model.config import ModelConfig
from dotsjax.model.network import Network
from dotsjax.model.vae_decoder import VaeDecoder
from dotsjax.runtime.compilation import FlatModule, TimingStats


def run_vae_decoder(
    decoder: VaeDecoder,
    previous_state: list[Array] | None,
    latents: Float[Array, "batch frames latent"],
    frame_counts: Int[Array, "batch"],
) -> tuple[list[Array], Float[Array, "batch samples"]]:
    state = StreamingState(previous_state)
    return state.next_state, decoder.chunk(latents, state, frame_counts)


class PendingAudioChunk(NamedTuple):
    """Samples that the device may still be computing. Those after `sample_count` are padding."""

    samples: Float[Array, "1 samples"]
    sample_count: int

    def to_numpy(self) -> Waveform:
        return np.asarray(self.samples)[0, : self.sample_count]


class AudioDecoder:
    """The decoder's weights, and its function for each chunk size."""

    def __init__(self, network: Network, config: ModelConfig, mesh: Mesh, timing_stats: TimingStats) -> None:
        self.config, self._mesh, self._timing_stats = config, mesh, timing_stats
        self._vae, self._functions = FlatModule(network.decoder), dict[int, StreamingFunction]()

    def set_network(self, network: Network) -> None:
        self._vae.set_module(network.decoder)

    def get_function(self, chunk_frame_count: int) -> StreamingFunction:
        if chunk_frame_count not in self._functions:
            latents = np.zeros((1, chunk_frame_count + self._vae.module.lookahead, self.config.latent_dim), np.float32)
            function = StreamingFunction(
                run_vae_decoder, self._vae, self._mesh, self._timing_stats, latents, np.zeros(1, np.int32)
            )
            self._functions.setdefault(chunk_frame_count, function)
        return self._functions[chunk_frame_count]


class StreamingDecoder:
    """Decodes one sequence. Its chunks do not depend on how the latents are divided among the calls."""

    def __init__(self, decoder: AudioDecoder, chunk_frame_count: int) -> None:
        self._function, self._chunk_frame_count = decoder.get_function(chunk_frame_count), chunk_frame_count
        self._hop, self._state = decoder.config.vae.hop, self._function.initial_state
        self._window_size = chunk_frame_count + decoder.config.vae.num_decoder_lookahead
        self._buffer = np.zeros((0, decoder.config.latent_dim), np.float32)

    def decode_latents(
        self, latents: Float32[np.ndarray, "frames latent"], *, is_last: bool
    ) -> list[PendingAudioChunk]:
        """Dispatches every complete chunk and does not wait for the device."""
        self._buffer, chunks = np.concatenate([self._buffer, latents]), []
        while len(self._buffer) >= (1 if is_last else self._window_size):
            window, self._buffer = self._buffer[: self._window_size], self._buffer[self._chunk_frame_count :]
            padded = pad_to_multiple(window, self._window_size)[None]
            self._state, samples = self._function(self._state, padded, np.array([len(window)], np.int32))
            chunks.append(PendingAudioChunk(samples, min(len(window), self._chunk_frame_count) * self._hop))
        return chunks
