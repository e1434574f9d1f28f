"""Turns each patch of raw VAE latents into one input of the language model."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from dotsjax.model.attention import AttentionFunction
from dotsjax.model.config import ModelConfig
from dotsjax.model.layers import Linear, PrecisionPolicy
from dotsjax.model.paged_cache import KeyValues
from dotsjax.model.transformer import Transformer, TransformerSpec

FRAMES_PER_TOKEN = 2


class SemanticEncoder(nnx.Module):
    def __init__(self, config: ModelConfig, precision_policy: PrecisionPolicy, *, unrolled: bool) -> None:
        own = config.semantic_encoder
        spec = TransformerSpec(
            layers=own.num_layers,
            width=own.hidden_size,
            heads=own.num_heads,
            kv_heads=own.num_heads,
            head_dim=own.hidden_size // own.num_heads,
            ffn_width=own.ffn_hidden_size,
            ffn="silu",
            norm=own.norm_layer,
        )
        self.patch_tokens = config.patch_size // FRAMES_PER_TOKEN
        self.downsample = Linear(config.latent_dim * FRAMES_PER_TOKEN, config.latent_dim, precision_policy)
        self.input = Linear(config.latent_dim, spec.width, precision_policy)
        self.transformer = Transformer(spec, precision_policy, unrolled=unrolled)
        self.output = Linear(spec.width * self.patch_tokens, config.lm.hidden_size, precision_policy)

    def __call__(
        self,
        patches: Float[Array, "rows patches frames latent"],
        frame_before: Float[Array, "rows latent"],
        attend: AttentionFunction,
        is_segment_start: Bool[Array, "rows patches"] | None = None,
    ) -> tuple[Float[Array, "rows patches lm_width"], KeyValues]:
        """`frame_before` is zero at a sequence's start; `is_segment_start` marks those of packed examples."""
        rows, count, _, latent = patches.shape
        before = jnp.concatenate([frame_before[:, None], patches[:, :-1, -1]], axis=1)
        if is_segment_start is not None:
            before = jnp.where(is_segment_start[..., None], 0, before)
        # A causal convolution of stride 2 pairs each even frame with the one before it.
        delayed = jnp.concatenate([before[:, :, None], patches[:, :, :-1]], axis=2)
        pairs = delayed.reshape(rows, -1, FRAMES_PER_TOKEN, latent).swapaxes(2, 3)
        x = self.input(self.downsample(pairs.reshape(rows, -1, latent * FRAMES_PER_TOKEN)))
        x, new_kv = self.transformer(x, attend)
        return self.output(x.reshape(rows, count, -1)), new_kv
