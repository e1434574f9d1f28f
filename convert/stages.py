"""Compares each stage alone with the reference: ours gets the input that the reference's stage had."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from convert.reference import Trace
from dotsjax.codec.decoder import StreamingDecoder
from dotsjax.diagnostics.inference import compute_relative_error
from dotsjax.engine.replica import Replica
from dotsjax.engine.request import EngineRequest
from dotsjax.model.attention import MaskedAttention, causal
from dotsjax.model.core import Core


def compute_stage_errors(replica: Replica, segment: EngineRequest, trace: Trace) -> Iterator[tuple[str, float]]:
    """The relative L2 error of every stage that the request used; for tokens, the share that differ."""
    encoder, config = replica.encoder, replica.config
    yield "tokens", float(np.mean(segment.tokens != np.resize(trace["tokens"], len(segment.tokens))))
    if segment.prompt_audio:
        yield "resampling and trimming", compute_relative_error(segment.prompt_audio.samples, trace["recording"])
    if "speaker" in trace and config.speaker_encoder:  # else the reference ran a placeholder, to no effect
        yield (
            "filterbank",
            compute_relative_error(encoder.compute_prompt_features(trace["recording"]), trace["filterbank"]),
        )
        yield (
            "speaker encoder",
            compute_relative_error(encoder.encode_speakers([trace["filterbank"]])[0], trace["speaker"]),
        )
    if "posterior" in trace:
        yield (
            "VAE encoder",
            compute_relative_error(encoder.encode_posteriors([trace["recording"]])[0], trace["posterior"]),
        )
    yield from compute_core_errors(replica.network.core, trace)
    decoder = StreamingDecoder(replica.decoder, replica.profile.stream_chunk_frames)
    audio = np.concatenate([chunk.to_numpy() for chunk in decoder.decode_latents(trace["latents"], is_last=True)])
    yield "VAE decoder", compute_relative_error(audio, trace["waveform"])


def compute_core_errors(core: Core, trace: Trace) -> Iterator[tuple[str, float]]:
    """Through the full-sequence calls; the whole generation checks the cached ones."""
    inputs = {name: array for name, array in trace.items() if name.startswith(("semantic", "lm", "dit", "speaker"))}
    for (name, key), actual in zip(_STAGES.items(), _full_sequences(core, inputs), strict=True):
        yield name, compute_relative_error(np.asarray(actual), trace[key])


_STAGES = {"semantic encoder": "semantic_out", "language model": "lm_out", "stop head": "stop", "DiT": "dit_velocity"}


@jax.jit
def _full_sequences(core: Core, trace: dict[str, jax.Array]) -> tuple[jax.Array, ...]:
    patches = trace["semantic_in"].reshape(1, -1, *trace["dit_patches"].shape[1:])
    attend = MaskedAttention(causal(patches.shape[1] * core.semantic_encoder.patch_tokens))
    embeddings, _ = core.semantic_encoder(patches, jnp.zeros_like(patches[:, 0, 0]), attend)

    tokens = len(trace["lm_in"])
    states, _ = core.lm(trace["lm_in"][None], MaskedAttention(causal(tokens)), jnp.arange(tokens)[None])

    time, order = trace["dit_time"].reshape(1, 1), jnp.arange(len(trace["dit_patches"]))[None]
    speaker = trace.get("speaker", jnp.zeros(core.dit.speaker_projection.weight.shape[-1]))
    modulations = core.dit.modulations(time, speaker[None, None], jnp.full((1, 1), "speaker" in trace), time)
    sequence = (trace[name][None] for name in ("dit_states", "dit_patches", "dit_noisy"))
    velocities = core.dit.predict_velocities(*sequence, modulations, jnp.zeros_like(order), order)
    return embeddings[0], states[0], core.stop_head(trace["lm_out"]), velocities[0]
