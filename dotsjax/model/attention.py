"""The attention functions that a transformer is handed, and rotary positions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from dotsjax.model.layers import PrecisionPolicy

Queries = Float[Array, "rows tokens kv_heads group head_dim"]
Keys = Float[Array, "rows tokens kv_heads head_dim"]


class AttentionFunction(Protocol):
    """A pytree that attends from new tokens to themselves and to whatever it holds. Queries come scaled."""

    def __call__(
        self, q: Queries, k: Keys, v: Keys, layer: Int[Array, ""], precision_policy: PrecisionPolicy
    ) -> Queries: ...


class OnlineSoftmaxState(NamedTuple):
    """Attention over some of the keys, not yet normalised, so that more keys can be merged in."""

    peak: Float[Array, "rows kv_heads tokens group"]
    total: Float[Array, "rows kv_heads tokens group"]
    weighted: Float[Array, "rows kv_heads tokens group head_dim"]

    def result(self) -> Queries:
        return jnp.swapaxes(self.weighted / self.total[..., None], 1, 2)


def accumulate(
    q: Queries,
    k: Keys,
    v: Keys,
    attention_mask: Bool[Array, "#rows #tokens keys"],
    precision_policy: PrecisionPolicy,
    partial_softmax: OnlineSoftmaxState | None = None,
) -> OnlineSoftmaxState:
    """Attend to more keys. The first keys must include one that each query sees; hidden ones change no bit."""
    q, k, v = (jnp.swapaxes(x, 1, 2) for x in (q, k, v))
    logits = precision_policy.einsum("rhtgd,rhdk->rhtgk", q, k.swapaxes(2, 3))
    logits = jnp.where(attention_mask[:, None, :, None], logits, -jnp.inf)
    peak = logits.max(axis=-1) if partial_softmax is None else jnp.maximum(partial_softmax.peak, logits.max(axis=-1))
    weights = jnp.exp(logits - peak[..., None])
    total, weighted = weights.sum(axis=-1), precision_policy.einsum("rhtgk,rhkd->rhtgd", weights, v)
    if partial_softmax is None:
        return OnlineSoftmaxState(peak, total, weighted)
    decay = jnp.exp(partial_softmax.peak - peak)
    return OnlineSoftmaxState(
        peak, partial_softmax.total * decay + total, partial_softmax.weighted * decay[..., None] + weighted
    )


class MaskedAttention(NamedTuple):
    """Full-sequence attention under a dense mask."""

    attention_mask: Bool[Array, "#rows tokens tokens"]

    def __call__(
        self, q: Queries, k: Keys, v: Keys, layer: Int[Array, ""], precision_policy: PrecisionPolicy
    ) -> Queries:
        return accumulate(q, k, v, self.attention_mask, precision_policy).result()


def causal(tokens: int) -> Bool[Array, "1 tokens tokens"]:
    return jnp.tri(tokens, dtype=bool)[None]


# Whether a query sees a key, from their indices in NumPy or JAX. It is hashable.
Mask = Callable[[Any, Any], Any]
# Makes the attention for packed rows, in which no example sees another, from a mask and each token's segment.
AttentionFactory = Callable[[Mask, Int[Array, "rows tokens"]], AttentionFunction]


@dataclass(frozen=True)
class CausalMask:
    window_size: int = 1 << 20  # no example has more tokens than this

    def __call__(self, query: Any, key: Any) -> Any:
        return (key <= query) & (key > query - self.window_size)


def dense(mask: Mask, tokens: int) -> Bool[np.ndarray, "tokens tokens"]:
    return mask(*np.ogrid[:tokens, :tokens])


def make_segment_attention(mask: Mask, segments: Int[Array, "rows tokens"]) -> MaskedAttention:
    return MaskedAttention((segments[:, :, None] == segments[:, None, :]) & dense(mask, segments.shape[1]))


class Rotary(NamedTuple):
    cos: Float[Array, "rows tokens 1 1 half"]
    sin: Float[Array, "rows tokens 1 1 half"]

    @staticmethod
    def at(positions: Int[Array, "rows tokens"], head_dim: int, theta: float) -> "Rotary":
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
        frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
        angles = positions[..., None, None, None].astype(jnp.float32) * frequencies
        return Rotary(jnp.cos(angles), jnp.sin(angles))

    def __call__(self, x: Queries) -> Queries:
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * self.cos - second * self.sin, second * self.cos + first * self.sin], axis=-1)
