"""Plain attention for one packed row. It visits only the tiles in which a query sees a key, and keeps no logits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from dotsjax.model.attention import Mask
from dotsjax.model.layers import PrecisionPolicy

TILE = 128
RESIDUALS = "attention"  # a remat policy may keep these

Queries = Float[Array, "tiles kv_heads tile*group head_dim"]
Keys = Float[Array, "tiles kv_heads tile head_dim"]
Segments = Int[Array, "tiles tile"]


@functools.cache
def live_tiles(mask: Mask, tokens: int, tile: int) -> Bool[np.ndarray, "tiles tiles"]:
    """Where the mask alone lets any query see any key."""
    index = np.arange(tokens, dtype=np.int32)
    strips = (mask(queries[:, None], index) for queries in index.reshape(-1, tile))
    return np.stack([strip.any(axis=0).reshape(-1, tile).any(axis=1) for strip in strips])


def tiled_attention(
    mask: Mask,
    precision_policy: PrecisionPolicy,
    q: Float[Array, "tokens kv_heads group head_dim"],
    k: Float[Array, "tokens kv_heads head_dim"],
    v: Float[Array, "tokens kv_heads head_dim"],
    segments: Int[Array, "tokens"],
) -> Float[Array, "tokens kv_heads group head_dim"]:
    """`tokens` is a multiple of `TILE`."""
    tokens, heads, group, width = q.shape
    tile = TILE if width >= 64 else TILE // 2  # narrow heads spend their time on the logits, and most are masked

    def tiles(x: Array) -> Array:
        return x.reshape(-1, tile, *x.shape[1:]).swapaxes(1, 2).reshape(tokens // tile, heads, -1, width)

    out = _attend(mask, precision_policy, tiles(q), tiles(k), tiles(v), segments.reshape(-1, tile))
    return out.reshape(-1, heads, tile, group, width).swapaxes(1, 2).reshape(q.shape)


def _over_tiles(
    mask: Mask, precision_policy: PrecisionPolicy, q: Queries, k: Keys, segments: Segments, visit: Any, carry: Any
) -> Any:
    """Calls `visit(carry, query tile, key tile, logits)` for each pair of tiles that shares an example."""
    tile = segments.shape[1]
    pairs = np.argwhere(live_tiles(mask, segments.size, tile)).astype(np.int32)
    shared = (segments[pairs[:, 0], :, None] == segments[pairs[:, 1], None, :]).any(axis=(1, 2))
    chosen, offsets = jnp.asarray(pairs)[jnp.argsort(~shared)], jnp.arange(tile)

    def body(index: Array, carry: Any) -> Any:
        i, j = chosen[index]
        visible = mask(i * tile + offsets[:, None], j * tile + offsets) & (segments[i][:, None] == segments[j])
        logits = precision_policy.einsum("hqd,hdk->hqk", q[i], k[j].swapaxes(1, 2))
        return visit(carry, i, j, jnp.where(jnp.repeat(visible, q.shape[2] // tile, axis=0), logits, -jnp.inf))

    return lax.fori_loop(0, shared.sum(), body, carry)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(mask: Mask, precision_policy: PrecisionPolicy, q: Queries, k: Keys, v: Keys, segments: Segments) -> Queries:
    return _forward(mask, precision_policy, q, k, v, segments)[0]


def _forward(mask: Mask, precision_policy: PrecisionPolicy, q: Queries, k: Keys, v: Keys, segments: Segments) -> Any:
    def visit(carry: Any, i: Array, j: Array, logits: Array) -> Any:
        peaks, totals, sums = carry
        peak = jnp.maximum(peaks[i], logits.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(logits - peak), jnp.exp(peaks[i] - peak)
        total = totals[i] * decay + weights.sum(axis=-1, keepdims=True)
        weighted = sums[i] * decay + precision_policy.einsum("hqk,hkd->hqd", weights, v[j])
        return peaks.at[i].set(peak), totals.at[i].set(total), sums.at[i].set(weighted)

    # A finite floor, since a query may see nothing in its first tiles.
    zeros = jnp.zeros((*q.shape[:-1], 1))
    start = zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros(q.shape)
    peaks, totals, sums = _over_tiles(mask, precision_policy, q, k, segments, visit, start)
    out, normaliser = checkpoint_name((sums / totals, peaks + jnp.log(totals)), RESIDUALS)
    return out, (q, k, v, segments, out, normaliser)


def _backward(mask: Mask, precision_policy: PrecisionPolicy, residuals: Any, d_out: Queries) -> Any:
    q, k, v, segments, out, normaliser = residuals
    mean = (d_out * out).sum(axis=-1, keepdims=True)

    def visit(carry: Any, i: Array, j: Array, logits: Array) -> Any:
        weights = jnp.exp(logits - normaliser[i])
        d_logits = weights * (precision_policy.einsum("hqd,hdk->hqk", d_out[i], v[j].swapaxes(1, 2)) - mean[i])
        d_q = precision_policy.einsum("hqk,hkd->hqd", d_logits, k[j])
        d_k = precision_policy.einsum("hdq,hqk->hdk", q[i].swapaxes(1, 2), d_logits).swapaxes(1, 2)
        d_v = precision_policy.einsum("hdq,hqk->hdk", d_out[i].swapaxes(1, 2), weights).swapaxes(1, 2)
        return tuple(x.at[at].set(x[at] + d) for x, at, d in zip(carry, (i, j, j), (d_q, d_k, d_v), strict=True))

    sums = _over_tiles(mask, precision_policy, q, k, segments, visit, tuple(jnp.zeros(x.shape) for x in (q, k, v)))
    return *(total.astype(q.dtype) for total in sums), None


_attend.defvjp(_forward, _backward)
