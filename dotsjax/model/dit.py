"""The flow head: predicts the velocity of a noisy patch from the LM's state and the patches before it.

Its sequence is made of units, each an LM state followed by a patch's frames. Clean units form a causal history.
A noisy unit sees all of itself and the clean units before it, and takes the positions of its clean twin.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from dotsjax.model.attention import AttentionFactory, AttentionFunction, make_segment_attention
from dotsjax.model.config import ModelConfig
from dotsjax.model.layers import Linear, Norm, PrecisionPolicy, SiluMlp
from dotsjax.model.paged_cache import KeyValues
from dotsjax.model.transformer import Tokens, Transformer, TransformerSpec, per_token

_TIME_FEATURES = 256
_LONGEST_PERIOD = 10_000

States = Float[Array, "rows units lm_width"]
Patches = Float[Array, "rows units frames latent"]


class Modulations(NamedTuple):
    blocks: Float[Array, "layers rows segments 6 width"]
    output: Float[Array, "rows segments 2 width"]


@dataclass(frozen=True)
class BlockCausalMask:
    """Who sees whom among `clean` units followed by noisy ones, the first of which is patch `first_noisy`."""

    clean: int
    unit_tokens: int
    first_noisy: int = 0
    window_size: int = 1 << 20  # no example has more patches than this

    def __call__(self, query: Any, key: Any) -> Any:
        """For token indices, in NumPy or JAX."""
        (query_clean, query_patch), (key_clean, key_patch) = self._locate_token(query), self._locate_token(key)
        earlier = (query_clean & (key <= query)) | (~query_clean & (key_patch < query_patch))
        own_unit = query // self.unit_tokens == key // self.unit_tokens
        return (key_clean & earlier & (key_patch > query_patch - self.window_size)) | (~key_clean & own_unit)

    def _locate_token(self, token: Any) -> tuple[Any, Any]:
        unit = token // self.unit_tokens
        return unit < self.clean, unit + (unit >= self.clean) * (self.first_noisy - self.clean)


class DiT(nnx.Module):
    def __init__(self, config: ModelConfig, precision_policy: PrecisionPolicy, *, unrolled: bool) -> None:
        own, width = config.dit, config.dit.hidden_size
        spec = TransformerSpec(
            layers=own.num_layers,
            width=width,
            heads=own.num_heads,
            kv_heads=own.num_heads,
            head_dim=width // own.num_heads,
            ffn_width=own.ffn_hidden_size,
            ffn="gelu",
            norm="LayerNorm",
            qk_norm=own.norm_layer if own.qk_norm else None,
            qkv_bias=own.qkv_bias,
            rotary_theta=own.rotary_theta if own.rotary_bias else None,
            adaptive=True,
        )
        self.unit_tokens = 1 + config.patch_size
        self.state_projection = Linear(config.lm.hidden_size, width, precision_policy)
        self.clean_projection = Linear(config.latent_dim, width, precision_policy)
        self.noisy_projection = Linear(config.latent_dim, width, precision_policy)
        self.speaker_projection = Linear(config.speaker_dim, width, precision_policy)
        self.speaker_norm = Norm(width, "LayerNorm")
        self.time_embedder = SiluMlp(_TIME_FEATURES, width, width, precision_policy)
        has_duration = config.meanflow.enabled and config.meanflow.use_duration_embedding
        self.duration_embedder = SiluMlp(_TIME_FEATURES, width, width, precision_policy) if has_duration else None
        self.input = Linear(width, width, precision_policy)
        self.transformer = Transformer(spec, precision_policy, unrolled=unrolled)
        self.output_modulation = Linear(width, (2, width), precision_policy)
        self.output_norm = Norm(width, "LayerNorm", affine=False)
        self.output = Linear(width, config.latent_dim, precision_policy)

    def modulations(
        self,
        time: Float[Array, "rows segments"],
        speaker: Float[Array, "#rows #segments speaker"],
        use_speaker: Bool[Array, "#rows #segments"],
        duration: Float[Array, "rows segments"] | None = None,
    ) -> Modulations:
        condition = self.time_embedder(time_features(time))
        if duration is not None and self.duration_embedder is not None:
            condition += self.duration_embedder(time_features(duration))
        # Dropped after the projection, so that no speaker is exactly zero.
        condition += jnp.where(use_speaker[..., None], self.speaker_norm(self.speaker_projection(speaker)), 0)
        condition = jax.nn.silu(condition)
        return Modulations(self.transformer.modulations(condition), self.output_modulation(condition))

    def units(self, states: States, patches: Patches, *, noisy: bool) -> Tokens:
        """Embed normalised patches, each behind the LM state that it was made from."""
        frames = (self.noisy_projection if noisy else self.clean_projection)(patches)
        units = jnp.concatenate([self.state_projection(states)[:, :, None], frames], axis=2)
        return self.input(units.reshape(len(units), -1, units.shape[-1]))

    def __call__(
        self,
        x: Tokens,
        attend: AttentionFunction,
        positions: Int[Array, "rows tokens"],
        modulations: Modulations,
        segments: Int[Array, "rows units"] | None = None,
    ) -> tuple[Patches, KeyValues]:
        """A velocity for every unit of `x` (those of clean units mean nothing), and the cache entries."""
        x, new_kv = self.transformer(x, attend, positions, modulations.blocks, segments)
        shift, scale = per_token(modulations.output, segments, x.shape[1])
        velocity = self.output(self.output_norm(x) * (1 + scale) + shift)
        return velocity.reshape(len(x), -1, self.unit_tokens, velocity.shape[-1])[:, :, 1:], new_kv

    def predict_velocities(
        self,
        states: States,
        clean: Patches,
        noisy: Patches,
        modulations: Modulations,
        segments: Int[Array, "rows units"],
        patch_index: Int[Array, "rows units"],
        make_attention: AttentionFactory = make_segment_attention,
        window_size: int = 1 << 20,
    ) -> Patches:
        """The full-sequence call: every patch's velocity given the true ones before it in its packed example."""
        count, size = states.shape[1], self.unit_tokens
        x = jnp.concatenate([self.units(states, clean, noisy=False), self.units(states, noisy, noisy=True)], axis=1)
        positions = jnp.tile((patch_index[..., None] * size + jnp.arange(size)).reshape(len(x), -1), 2)
        segments = jnp.tile(segments, 2)
        attend = make_attention(
            BlockCausalMask(count, size, window_size=window_size), jnp.repeat(segments, size, axis=1)
        )
        return self(x, attend, positions, modulations, segments)[0][:, count:]


def time_features(time: Float[Array, "*batch"]) -> Float[Array, "*batch features"]:
    half = _TIME_FEATURES // 2
    angles = time[..., None] * np.exp(-math.log(_LONGEST_PERIOD) * np.arange(half, dtype=np.float32) / half)
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
