"""Executes a schedule on the device. It makes no scheduling decisions."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float32, Int32

from dotsjax.audio.prepare import pad_to_multiple
from dotsjax.codec.decoder import PendingAudioChunk, StreamingDecoder
from dotsjax.codec.encoder import SpeakerVector, sample_latents
from dotsjax.engine.attention_metadata import AttentionMetadata
from dotsjax.engine.config import EngineConfig
from dotsjax.engine.functions import CoreFunctions
from dotsjax.engine.replica import Replica
from dotsjax.engine.scheduler import PrefillChunk, RunningSequence, Schedule
from dotsjax.engine.state import KVPool, Slots, SlotState
from dotsjax.engine.steps import DecodeBatch


class ModelRunnerOutput(NamedTuple):
    sequence: RunningSequence
    patches: Float32[np.ndarray, "patches frames latent"]  # not normalized
    has_stopped: bool


@dataclass
class _PrefillState:
    """A prompt whose prefill may span several steps."""

    patches: Float32[np.ndarray, "patches frames latent"]
    speaker: SpeakerVector | None
    patch_embeddings: Float32[np.ndarray, "encoded_patches lm_width"]
    hidden_states: list[Float32[np.ndarray, "chunk_tokens lm_width"]] = field(default_factory=list)


class _DecodeState(NamedTuple):
    noise: Float32[np.ndarray, "patches draws frames latent"]
    decoder: StreamingDecoder


class ModelRunner:
    """The KV pool is allocated by the first `reserve_pages`."""

    _functions: CoreFunctions
    pool: KVPool
    slots: Slots

    def __init__(self, replica: Replica, config: EngineConfig) -> None:
        self._replica, self._config, self._model_config = replica, config, replica.config
        self._patch_shape = replica.config.patch_size, replica.config.latent_dim
        self._prefill_states: dict[RunningSequence, _PrefillState] = {}
        self._decode_states: dict[RunningSequence, _DecodeState] = {}
        self.page_count = 0

    def reserve_pages(self, page_count: int) -> None:
        """Grow the pool to at least `page_count`, keeping its content."""
        if page_count <= self.page_count:
            return
        self._functions = self._replica.get_core_functions(self._config, page_count)
        if self._prefill_states or self._decode_states:
            self.pool = self._functions.grow_pool(self.pool)
        else:
            self.release_cache()  # first, so that the old and the new pool never coexist
            self.pool, self.slots = self._functions.init_decode_state()
        self.page_count = page_count

    def release_cache(self) -> None:
        if self.page_count:
            del self.pool, self.slots
        self.page_count = 0

    def remove_sequence(self, sequence: RunningSequence) -> None:
        self._prefill_states.pop(sequence, None)
        self._decode_states.pop(sequence, None)

    def prefill(self, chunks: Sequence[PrefillChunk]) -> None:
        for sequence, start, end in chunks:
            if start == 0:
                self._prefill_states[sequence] = self._sample_prompt(sequence)
            state = self._prefill_states[sequence]
            self._encode_patches(sequence, state, int(sequence.request.is_patch[:end].sum()))
            self._prefill_lm(sequence, state, start, end)
            if end == len(sequence.request.tokens):
                self._start_decoding(sequence, self._prefill_states.pop(sequence))

    def generate_patches(self, schedule: Schedule) -> list[ModelRunnerOutput]:
        """Every sequence gets the same number of patches: fewer than the maximum if one of them finishes."""
        by_slot, all_slots = {s.slot: s for s in schedule.decode_sequences}, range(self._config.slot_count)
        padding_slots = itertools.islice((s for s in all_slots if s not in by_slot), schedule.batch_size - len(by_slot))
        slot_indices = np.array(sorted([*by_slot, *padding_slots]), np.int32)
        rows = [(row, by_slot[slot]) for row, slot in enumerate(slot_indices.tolist()) if slot in by_slot]
        batch = self._build_decode_batch(schedule.batch_size, rows, schedule.max_step_count)
        generate, gather, scatter = self._functions.batch_functions[schedule.batch_size]
        if schedule.batch_size == self._config.slot_count:
            (self.pool, self.slots), output = generate((self.pool, self.slots), batch)
        else:
            (self.pool, batch_slots), output = generate((self.pool, gather(self.slots, slot_indices)), batch)
            self.slots = scatter(self.slots, slot_indices, batch_slots.state)
        step_count, patches, has_stopped = jax.device_get(output)
        return [ModelRunnerOutput(s, patches[row, :step_count], bool(has_stopped[row])) for row, s in rows]

    def decode_audio(self, output: ModelRunnerOutput, *, is_last: bool) -> list[PendingAudioChunk]:
        """Call after the scheduler has recorded the output's patches."""
        sequence, patches, _ = output
        if sequence.request.is_continuation and sequence.generated_patch_count == len(patches):
            patches = patches[1:]  # the first repeats the prompt's last patch
        latents = patches.reshape(-1, self._model_config.latent_dim)
        return self._decode_states[sequence].decoder.decode_latents(latents, is_last=is_last)

    def _build_decode_batch(
        self, row_count: int, rows: Sequence[tuple[int, RunningSequence]], max_step_count: int
    ) -> DecodeBatch:
        max_patch_count = self._replica.profile.patches_per_dispatch
        page_table = np.zeros((row_count, self._functions.page_table_width), np.int32)
        remaining_counts = np.zeros(row_count, np.int32)
        draw_count = self._config.sampler.noise_sample_count
        noise = np.zeros((row_count, max_patch_count, draw_count, *self._patch_shape), np.float32)
        for row, sequence in rows:
            page_table[row, : len(sequence.allocation.pages)] = sequence.allocation.pages
            remaining_counts[row] = sequence.remaining_patch_count
            row_noise = self._decode_states[sequence].noise[sequence.generated_patch_count :][:max_patch_count]
            noise[row, : len(row_noise)] = row_noise
        arrays: Any = page_table, remaining_counts, noise, np.int32(max_step_count)
        return DecodeBatch(*arrays)

    def _sample_prompt(self, sequence: RunningSequence) -> _PrefillState:
        request, config = sequence.request, self._model_config
        posterior, speaker = self._replica.encoder_cache.get_encoding(request)
        latents = np.zeros((0, config.latent_dim), np.float32)
        if posterior is not None:
            posterior = posterior[: request.prompt_patch_count * config.patch_size]
            noise = request.noise.draw_samples("posterior", len(posterior), config.latent_dim)
            with np.errstate(over="ignore", invalid="ignore"):  # a non-finite sequence fails at its first patch
                latents = sample_latents(posterior, noise)
        no_embeddings = np.zeros((0, config.lm.hidden_size), np.float32)
        return _PrefillState(latents.reshape(-1, *self._patch_shape), speaker, no_embeddings)

    def _encode_patches(self, sequence: RunningSequence, state: _PrefillState, patch_count: int) -> None:
        """Extend `state.patch_embeddings`, by whole chunks, to at least `patch_count`."""
        chunk_size, outputs = self._replica.profile.prefill_chunk_patches, []
        for start in range(len(state.patch_embeddings), patch_count, chunk_size):
            previous_frame = state.patches[start - 1, -1] if start else np.zeros_like(state.patches[0, 0])
            metadata, patches = self._make_chunk(sequence, start, chunk_size, state.patches[start:])
            cache, embeddings = self._functions.encode_patches(
                self.pool.semantic, metadata, patches, previous_frame[None]
            )
            self.pool = self.pool._replace(semantic=cache)
            outputs.append(embeddings)
        if outputs:
            state.patch_embeddings = np.concatenate([state.patch_embeddings, *_fetch_rows(outputs)])

    def _prefill_lm(self, sequence: RunningSequence, state: _PrefillState, start: int, end: int) -> None:
        request, chunk_size, outputs = sequence.request, self._replica.profile.prefill_chunk_tokens, []
        is_patch, tokens = request.is_patch[start:end], request.tokens[start:end]
        embeddings = np.zeros((end - start, self._model_config.lm.hidden_size), np.float32)
        embeddings[is_patch] = state.patch_embeddings[request.is_patch[:start].sum() :][: is_patch.sum()]
        tokens = np.where(is_patch, -1, tokens)
        for offset in range(0, end - start, chunk_size):
            inputs = self._make_chunk(sequence, start + offset, chunk_size, tokens[offset:], embeddings[offset:])
            cache, hidden_states = self._functions.prefill_lm(self.pool.lm, *inputs)
            self.pool = self.pool._replace(lm=cache)
            outputs.append(hidden_states)
        state.hidden_states += _fetch_rows(outputs)

    def _start_decoding(self, sequence: RunningSequence, state: _PrefillState) -> None:
        request, patches, slot = sequence.request, state.patches, np.int32(sequence.slot)
        hidden_states, history_count = (
            np.concatenate(state.hidden_states)[: len(request.tokens)],
            request.history_patch_count,
        )
        zero_patch = np.zeros(self._patch_shape, np.float32)
        row: dict[str, Any] = {
            "may_stop": np.bool_(not request.is_continuation),
            "guidance_scale": np.float32(request.guidance_scale),
            "lm_length": np.int32(len(request.tokens)),
            "hidden_state": hidden_states[-1],
            "semantic_length": np.int32(request.prompt_patch_count),
            "last_frame": (patches[-1] if len(patches) else zero_patch)[-1],
            "dit_length": np.int32(history_count),
            "last_hidden_state": hidden_states[-2],
            "last_patch": patches[-1] if history_count else zero_patch,
        }
        speaker = np.zeros(self._model_config.speaker_dim, np.float32) if state.speaker is None else state.speaker
        speaker_inputs = speaker * np.float32(request.speaker_scale), np.bool_(request.use_speaker)
        self.slots = self._functions.insert_slot(self.slots, slot, SlotState(**row), *speaker_inputs)
        if history_count > 1:
            # A prompt's patch is paired with the hidden state before its token, as a generated patch is.
            self._prefill_dit(sequence, hidden_states[-1 - history_count : -2], patches[:-1])
        patch_count, draw_count = request.max_new_patch_count, request.sampler.noise_sample_count
        noise = request.noise.draw_samples("flow", patch_count * draw_count, *self._patch_shape)
        decoder = StreamingDecoder(self._replica.decoder, self._config.decoder_chunk_frames)
        self._decode_states[sequence] = _DecodeState(
            noise.reshape(patch_count, draw_count, *self._patch_shape), decoder
        )

    def _prefill_dit(
        self,
        sequence: RunningSequence,
        hidden_states: Float32[np.ndarray, "patches lm_width"],
        patches: Float32[np.ndarray, "patches frames latent"],
    ) -> None:
        functions, chunk_size = self._functions, self._replica.profile.history_chunk_patches
        _, modulations = functions.batch_functions[1].gather_slots(self.slots, np.array([sequence.slot], np.int32))
        for start in range(0, len(patches), chunk_size):
            inputs = self._make_chunk(sequence, start, chunk_size, hidden_states[start:], patches[start:])
            self.pool = self.pool._replace(dit=functions.prefill_dit(self.pool.dit, modulations, *inputs))

    def _make_chunk(
        self, sequence: RunningSequence, context_length: int, size: int, *arrays: np.ndarray
    ) -> Iterator[Any]:
        """The metadata, then the first `size` entries of each array as a padded batch of one row."""
        pages: Int32[Any, "pages"] = np.array(sequence.allocation.pages, np.int32)
        lengths: Any = np.array([[context_length], [min(size, len(arrays[0]))]], np.int32)
        page_table: Any = pad_to_multiple(pages, self._functions.page_table_width)[None]
        yield AttentionMetadata(page_table, lengths[0], lengths[1], self._config.pages_per_read)
        yield from (pad_to_multiple(array[:size], size)[None] for array in arrays)


def _fetch_rows(batches: list[jax.Array]) -> list[np.ndarray]:
    return [batch[0] for batch in jax.device_get(batches)]
