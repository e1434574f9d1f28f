"""Supervised training: flow matching, the stop head, and cross-entropy on the text."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from dotsjax.data.loader import Batch
from dotsjax.data.rows import PADDING, PackedRow
from dotsjax.model.attention import CausalMask
from dotsjax.model.core import STOP_THRESHOLD, Core
from dotsjax.model.dit import Patches, States
from dotsjax.training.objectives.base import Objective, ObjectiveContext, Terms, Weights


class FlowMatchingObjective(Objective[PackedRow]):
    def __init__(self, context: ObjectiveContext) -> None:
        self._context, self.loss_weights = context, dict(context.train_config.loss)

    def get_input_shapes(self) -> PackedRow:
        return self._context.row_shapes

    def prepare_inputs(self, batch: Batch, weights: Weights) -> PackedRow:
        return batch.rows

    def compute_denominators(self, inputs: PackedRow) -> Terms:
        example_count = inputs.is_last.sum()
        return {
            "flow": (inputs.target_segments != PADDING).sum(),
            "stop": example_count,
            "cross_entropy": (inputs.labels >= 0).sum(),
            "stop_accuracy": example_count,
        }

    def compute_loss_sums(self, core: Core, auxiliary: Weights, microbatch: PackedRow) -> Terms:
        rows = microbatch
        hidden_states = self.compute_hidden_states(core, rows)
        target_states = self._context.shard_by_row(_gather_rows(hidden_states, rows.target_tokens))
        predicted_velocity, target_velocity = self.compute_velocities(core, rows, target_states)
        flow_errors = jnp.square(predicted_velocity - target_velocity).mean(axis=(2, 3))
        # The stop loss sends no gradient to the LM.
        stop_logits = core.stop_head(jax.lax.stop_gradient(target_states))
        stop_errors = optax.softmax_cross_entropy_with_integer_labels(stop_logits, rows.is_last.astype(jnp.int32))
        is_correct = (jax.nn.softmax(stop_logits)[..., 1] > STOP_THRESHOLD) == rows.is_last
        return {
            "flow": flow_errors.sum(where=rows.target_segments != PADDING),
            "stop": (stop_errors * rows.stop_weights).sum(),
            "cross_entropy": self._sum_cross_entropy(core, rows, hidden_states) if rows.labels.size else jnp.zeros(()),
            # Weighted like the stop loss, so a model that never stops scores 0.5.
            "stop_accuracy": (is_correct * rows.stop_weights).sum(),
        }

    def compute_hidden_states(self, core: Core, rows: PackedRow) -> States:
        context, patch_tokens, segments = self._context, core.semantic_encoder.patch_tokens, rows.patch_segments
        mask = CausalMask(2 * context.max_patch_count * patch_tokens)
        attend = context.make_attention(mask, jnp.repeat(segments, patch_tokens, axis=1))
        is_segment_start, zero_frame = segments != jnp.roll(segments, 1, axis=1), jnp.zeros_like(rows.patches[:, 0, 0])
        patch_embeddings, _ = core.semantic_encoder(rows.patches, zero_frame, attend, is_segment_start)
        token_embeddings = context.shard_by_row(context.shard_by_width(core.lm.embed(rows.tokens)))
        is_text = rows.token_patches[..., None] < 0
        inputs = jnp.where(is_text, token_embeddings, _gather_rows(patch_embeddings, rows.token_patches))
        return core.lm(inputs, context.make_attention(CausalMask(), rows.token_segments), rows.token_positions)[0]

    def compute_velocities(self, core: Core, rows: PackedRow, hidden_states: States) -> tuple[Patches, Patches]:
        """The predicted and the target velocity of every target patch."""
        context, segments, sigma_min = self._context, rows.target_segments, self._context.model_config.fm_sigma
        latents = core.normalize_latents(_gather_rows(rows.patches, rows.target_patches))
        time = _gather_rows(rows.times, segments)[..., None, None]
        noisy_latents = time * latents + (1 - (1 - sigma_min) * time) * rows.noise
        conditions = jnp.where(_gather_rows(rows.conditioned, segments)[..., None], hidden_states, 0)
        modulations = core.dit.modulations(rows.times, rows.speakers, rows.has_speaker)
        packing = segments, rows.target_positions, context.make_attention, context.max_patch_count
        predicted_velocity = core.dit.predict_velocities(conditions, latents, noisy_latents, modulations, *packing)
        return predicted_velocity, latents - (1 - sigma_min) * rows.noise

    def _sum_cross_entropy(self, core: Core, rows: PackedRow, hidden_states: States) -> Float[Array, ""]:
        logits = self._context.shard_by_row(core.lm.logits(_gather_rows(hidden_states, rows.label_tokens)))
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows.labels.clip(0)).sum(where=rows.labels >= 0)


def _gather_rows(
    x: Float[Array, "rows length ..."], indices: Int[Array, "rows count"]
) -> Float[Array, "rows count ..."]:
    return jax.vmap(lambda row, row_indices: jnp.take(row, row_indices, axis=0, mode="clip"))(x, indices)
