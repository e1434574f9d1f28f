"""The Qwen2 language model."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from dotsjax.model.attention import AttentionFunction
from dotsjax.model.config import LmConfig
from dotsjax.model.layers import Norm, PrecisionPolicy, make_abstract_param
from dotsjax.model.paged_cache import KeyValues
from dotsjax.model.transformer import Tokens, Transformer, TransformerSpec


class LanguageModel(nnx.Module):
    def __init__(self, config: LmConfig, precision_policy: PrecisionPolicy, *, unrolled: bool) -> None:
        spec = TransformerSpec(
            layers=config.num_hidden_layers,
            width=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim or config.hidden_size // config.num_attention_heads,
            ffn_width=config.intermediate_size,
            ffn="swiglu",
            norm="RMSNorm",
            norm_epsilon=config.rms_norm_eps,
            qkv_bias=True,
            other_biases=False,
            rotary_theta=config.rope_theta,
        )
        vocabulary = config.vocab_size, config.hidden_size
        self.embedding = make_abstract_param(*vocabulary, dtype=precision_policy.dtype)
        self.transformer = Transformer(spec, precision_policy, unrolled=unrolled)
        self.norm = Norm(spec.width, spec.norm, epsilon=spec.norm_epsilon)
        self.precision_policy = precision_policy
        self.head = (
            None if config.tie_word_embeddings else make_abstract_param(*vocabulary, dtype=precision_policy.dtype)
        )

    def embed(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
        return jnp.take(self.embedding[...], ids, axis=0, mode="clip").astype(jnp.float32)

    def logits(self, states: Float[Array, "*batch width"]) -> Float[Array, "*batch vocabulary"]:
        """Only training needs them."""
        return self.precision_policy.einsum(
            "...i,vi->...v", states, (self.embedding if self.head is None else self.head)[...]
        )

    def __call__(
        self, x: Tokens, attend: AttentionFunction, positions: Int[Array, "rows tokens"]
    ) -> tuple[Tokens, KeyValues]:
        x, new_kv = self.transformer(x, attend, positions)
        return self.norm(x), new_kv
