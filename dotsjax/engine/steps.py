"""The pure functions that run on the device: prefill, insertion into a slot, and decoding."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dotsjax.engine.attention_metadata import AttentionMetadata
from dotsjax.engine.sampler import Sampler
from dotsjax.engine.state import KVPool, Slots, SlotState
from dotsjax.model.attention import causal, dense
from dotsjax.model.config import ModelConfig
from dotsjax.model.core import STOP_THRESHOLD, Core
from dotsjax.model.dit import BlockCausalMask, Modulations, Patches, States
from dotsjax.model.paged_cache import KeyValues, PagedAttention, PagedKVCache
from dotsjax.model.transformer import Tokens


class DecodeBatch(NamedTuple):
    """A row whose `remaining_counts` is zero is inactive: it computes, and changes neither its slot nor a cache."""

    page_table: Int[Array, "rows pages"]
    remaining_counts: Int[Array, "rows"]
    noise: Float[Array, "rows steps draws frames latent"]
    max_step_count: Int[Array, ""]


class DecodeOutput(NamedTuple):
    """Each active row generated the first `step_count` of its `patches`. `has_stopped` refers to the last of those."""

    step_count: Int[Array, ""]
    patches: Float[Array, "rows steps frames latent"]
    has_stopped: Bool[Array, "rows"]


def encode_patches(
    core: Core,
    cache: PagedKVCache,
    metadata: AttentionMetadata,
    patches: Patches,
    previous_frame: Float[Array, "rows latent"],
) -> tuple[PagedKVCache, States]:
    """Run unnormalized patches through the semantic encoder."""
    metadata = metadata.scale_lengths(patch_tokens := core.semantic_encoder.patch_tokens)
    attend = metadata.make_attention(cache, causal(patches.shape[1] * patch_tokens))
    embeddings, new_kv = core.semantic_encoder(patches, previous_frame, attend)
    return metadata.write_cache_after(embeddings, cache, new_kv), embeddings


def run_lm(core: Core, cache: PagedKVCache, metadata: AttentionMetadata, inputs: States) -> tuple[PagedKVCache, States]:
    token_count = inputs.shape[1]
    attend = metadata.make_attention(cache, causal(token_count))
    hidden_states, new_kv = core.lm(inputs, attend, metadata.get_positions(token_count))
    return metadata.write_cache_after(hidden_states, cache, new_kv), hidden_states


def prefill_lm(
    core: Core,
    cache: PagedKVCache,
    metadata: AttentionMetadata,
    tokens: Int[Array, "rows tokens"],
    patch_embeddings: States,
) -> tuple[PagedKVCache, States]:
    """A negative token selects the embedding at its position in `patch_embeddings`."""
    return run_lm(core, cache, metadata, jnp.where(tokens[..., None] < 0, patch_embeddings, core.lm.embed(tokens)))


def gather_slots(_: Core, slots: Slots, slot_indices: Int[Array, "rows"]) -> Slots:
    """Apart from `generate_patches`, so that its executable depends on the batch size and not on the slot count."""
    return jax.tree.map(lambda array: array[slot_indices], slots)


def scatter_slots(_: Core, slots: Slots, slot_indices: Int[Array, "rows"], state: SlotState) -> Slots:
    return slots._replace(state=jax.tree.map(lambda array, rows: array.at[slot_indices].set(rows), slots.state, state))


@dataclass(frozen=True)
class SamplerSteps:
    """The functions that depend on the sampler."""

    config: ModelConfig
    sampler: Sampler
    pages_per_read: int

    def insert_slot(
        self,
        core: Core,
        slots: Slots,
        slot_index: Int[Array, ""],
        state: SlotState,
        speaker: Float[Array, "speaker"],
        use_speaker: Bool[Array, ""],
    ) -> Slots:
        """Start a slot from one row of `SlotState`, and compute the modulations of all its evaluations."""
        sampler, branch_count = self.sampler, self.sampler.guidance_branch_count
        times = jnp.tile(sampler.compute_coefficients(self.config).times[:, None], branch_count)
        duration = jnp.full_like(times, 1 / sampler.step_count) if sampler.method == "meanflow" else None
        speaker_mask = use_speaker & (jnp.arange(branch_count) == 0)
        row = Slots(state, core.dit.modulations(times, speaker[None, None], speaker_mask[None], duration))
        return jax.tree.map(lambda array, value: array.at[slot_index].set(value), slots, row)

    def prefill_dit(
        self,
        core: Core,
        cache: PagedKVCache,
        modulations: Modulations,
        metadata: AttentionMetadata,
        hidden_states: States,
        patches: Patches,
    ) -> PagedKVCache:
        """Add a prompt's unnormalized patches to the DiT's history, for every evaluation."""
        x = self._embed_clean_units(core, hidden_states, patches)
        metadata, token_count = self._make_dit_metadata(core, metadata), x.shape[1]
        attend = metadata.make_attention(cache, causal(token_count))

        def evaluate(index: Int[Array, ""]) -> KeyValues:
            return _run_dit(core, x, attend, metadata.get_positions(token_count), modulations, index)[1]

        return metadata.write_cache(cache, _merge_depth(lax.map(evaluate, jnp.arange(self.sampler.evaluation_count))))

    def generate_patches(
        self, core: Core, state: tuple[KVPool, Slots], batch: DecodeBatch
    ) -> tuple[tuple[KVPool, Slots], DecodeOutput]:
        """Up to `max_step_count` patches in every active row. It returns when a row finishes, to be refilled."""
        (pool, rows), is_active = state, batch.remaining_counts > 0

        def should_continue(carry: tuple[KVPool, SlotState, DecodeOutput]) -> Bool[Array, ""]:
            _, row_state, output = carry
            is_finite = jnp.isfinite(row_state.last_patch).all(axis=(1, 2))
            has_finished = output.has_stopped | ~is_finite | (output.step_count == batch.remaining_counts)
            is_first = output.step_count == 0
            return is_first | ((output.step_count < batch.max_step_count) & ~(has_finished & is_active).any())

        def generate_patch(carry: tuple[KVPool, SlotState, DecodeOutput]) -> tuple[KVPool, SlotState, DecodeOutput]:
            pool, row_state, (index, patches, _) = carry
            # The stop head is read before the patch is generated, and that patch is still part of the output.
            has_stopped = row_state.may_stop & (core.stop_probability(row_state.hidden_state) > STOP_THRESHOLD)
            pool, row_state = self._run_decode_step(core, pool, Slots(row_state, rows.modulations), batch, index)
            return pool, row_state, DecodeOutput(index + 1, patches.at[:, index].set(row_state.last_patch), has_stopped)

        output = DecodeOutput(jnp.int32(0), jnp.zeros_like(batch.noise[:, :, 0]), jnp.zeros_like(is_active))
        pool, row_state, output = lax.while_loop(should_continue, generate_patch, (pool, rows.state, output))

        def select_active(new: Array, old: Array) -> Array:
            return jnp.where(is_active.reshape(-1, *[1] * (new.ndim - 1)), new, old)

        return (pool, rows._replace(state=jax.tree.map(select_active, row_state, rows.state))), output

    def _run_decode_step(
        self, core: Core, pool: KVPool, rows: Slots, batch: DecodeBatch, step_index: Int[Array, ""]
    ) -> tuple[KVPool, SlotState]:
        state, is_active = rows.state, batch.remaining_counts > 0

        def make_metadata(context_lengths: Int[Array, "rows"], has_query: Bool[Array, "rows"]) -> AttentionMetadata:
            return AttentionMetadata(
                batch.page_table, context_lengths, has_query.astype(jnp.int32), self.pages_per_read
            )

        dit_metadata = make_metadata(state.dit_length - 1, is_active & (state.dit_length > 0))
        dit_cache, patch = self.sample_patch(core, pool.dit, dit_metadata, rows, batch.noise[:, step_index])
        semantic_cache, embeddings = encode_patches(
            core, pool.semantic, make_metadata(state.semantic_length, is_active), patch[:, None], state.last_frame
        )
        lm_cache, hidden_states = run_lm(core, pool.lm, make_metadata(state.lm_length, is_active), embeddings)
        return KVPool(lm_cache, semantic_cache, dit_cache), state._replace(
            may_stop=jnp.ones_like(state.may_stop),
            lm_length=state.lm_length + 1,
            hidden_state=hidden_states[:, 0],
            semantic_length=state.semantic_length + 1,
            last_frame=patch[:, -1],
            dit_length=state.dit_length + 1,
            last_hidden_state=state.hidden_state,
            last_patch=patch,
        )

    def sample_patch(
        self,
        core: Core,
        cache: PagedKVCache,
        metadata: AttentionMetadata,
        rows: Slots,
        noise: Float[Array, "rows draws frames latent"],
    ) -> tuple[PagedKVCache, Float[Array, "rows frames latent"]]:
        """Solve for one unnormalized patch in each row, and cache the previous unit in the same evaluations."""
        sampler, state, unit_tokens = self.sampler, rows.state, core.dit.unit_tokens
        coefficients, metadata = sampler.compute_coefficients(self.config), self._make_dit_metadata(core, metadata)
        previous_unit = self._embed_clean_units(core, state.last_hidden_state[:, None], state.last_patch[:, None])
        # The first patch has no previous unit, and its noisy unit must not attend to the placeholder.
        is_previous = jnp.arange(2 * unit_tokens) < unit_tokens
        attention_mask = (state.dit_length > 0)[:, None, None] | (is_previous == is_previous[:, None])
        attention_mask &= dense(BlockCausalMask(1, unit_tokens, first_noisy=1), 2 * unit_tokens)
        attend = metadata.make_attention(cache, self._repeat_branches(attention_mask))
        hidden_states = self._repeat_branches(state.hidden_state, 0)[:, None]

        def evaluate(solver_inputs: Array, step: Any) -> tuple[Array, KeyValues]:
            index, weights = step
            noisy_unit = core.dit.units(hidden_states, self._repeat_branches(solver_inputs[index])[:, None], noisy=True)
            x, positions = jnp.concatenate([previous_unit, noisy_unit], axis=1), metadata.get_positions(2 * unit_tokens)
            velocities, new_kv = _run_dit(core, x, attend, positions, rows.modulations, index)
            velocity = velocities[:: sampler.guidance_branch_count, 1]
            if sampler.is_guided:
                velocity += state.guidance_scale[:, None, None] * (velocity - velocities[1::2, 1])
            previous_unit_kv = jax.tree.map(lambda array: array[:, :, :unit_tokens], new_kv)
            return solver_inputs + weights[:, None, None, None] * velocity, previous_unit_kv

        solver_inputs = (coefficients.noise_weights[:, None, :, None, None] * noise).sum(axis=2)
        steps = jnp.arange(sampler.evaluation_count), coefficients.velocity_weights.T
        solver_inputs, new_kv = lax.scan(evaluate, solver_inputs, steps)
        return metadata.write_cache(cache, _merge_depth(new_kv)), core.denormalize_latents(solver_inputs[-1])

    def _embed_clean_units(self, core: Core, hidden_states: States, patches: Patches) -> Tokens:
        normalized = self._repeat_branches(core.normalize_latents(patches))
        return core.dit.units(self._repeat_branches(hidden_states, 0), normalized, noisy=False)

    def _repeat_branches(self, x: Array, unconditional_value: float | None = None) -> Array:
        """A row for each guidance branch of each row. The second is filled with `unconditional_value`, if given."""
        if not self.sampler.is_guided:
            return x
        second = x if unconditional_value is None else jnp.full_like(x, unconditional_value)
        return jnp.stack([x, second], axis=1).reshape(-1, *x.shape[1:])

    def _make_dit_metadata(self, core: Core, metadata: AttentionMetadata) -> AttentionMetadata:
        branch_count, metadata = self.sampler.guidance_branch_count, jax.tree.map(self._repeat_branches, metadata)
        branch_indices = jnp.arange(len(metadata.page_table)) % branch_count
        page_table = metadata.page_table * branch_count + branch_indices[:, None]
        return replace(metadata, page_table=page_table).scale_lengths(core.dit.unit_tokens)


def _run_dit(
    core: Core,
    x: Tokens,
    attend: PagedAttention,
    positions: Int[Array, "rows tokens"],
    modulations: Modulations,
    evaluation_index: Int[Array, ""],
) -> tuple[Patches, KeyValues]:
    layer_count, width = core.dit.transformer.spec.layers, x.shape[-1]
    blocks = modulations.blocks[:, :, evaluation_index].swapaxes(0, 1).reshape(layer_count, len(x), 1, 6, width)
    output = modulations.output[:, evaluation_index].reshape(len(x), 1, 2, width)
    return core.dit(x, attend.from_layer(evaluation_index * layer_count), positions, Modulations(blocks, output))


def _merge_depth(new_kv: KeyValues) -> KeyValues:
    """From [evaluations, rows, layers, ...] to [rows, evaluations * layers, ...]."""
    return jax.tree.map(lambda array: array.swapaxes(0, 1).reshape(array.shape[1], -1, *array.shape[3:]), new_kv)
