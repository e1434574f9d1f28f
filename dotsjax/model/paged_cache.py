"""Keys and values in a pool of pages that many sequences share."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dotsjax.model.attention import Keys, OnlineSoftmaxState, Queries, accumulate
from dotsjax.model.layers import PrecisionPolicy


class KeyValues(NamedTuple):
    """The cache entries of new tokens. `depth` counts layers, and in the DiT also solver evaluations."""

    keys: Float[Array, "rows depth tokens width"]
    values: Float[Array, "rows depth tokens width"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedKVCache:
    """With `transposed` keys, whose last axes are swapped, a CPU attends twice as fast; a TPU would pad them."""

    keys: Float[Array, "pages depth _ _"]
    values: Float[Array, "pages depth tokens width"]
    transposed: bool = field(metadata={"static": True})

    @property
    def page_tokens(self) -> int:
        return self.values.shape[2]

    def read(self, pages: Int[Array, "rows pages"], depth: Int[Array, ""]) -> KeyValues:
        keys, values = (part.at[pages, depth].get(mode="clip") for part in (self.keys, self.values))
        return KeyValues(keys.swapaxes(2, 3) if self.transposed else keys, values)

    def write(
        self,
        new_kv: KeyValues,
        page_table: Int[Array, "rows pages"],
        positions: Int[Array, "rows tokens"],
        write_mask: Bool[Array, "rows tokens"],
    ) -> "PagedKVCache":
        """Store the entries of new tokens, in place if the pool was donated."""
        page = jnp.take_along_axis(page_table, positions // self.page_tokens, axis=1, mode="clip")
        page = jnp.where(write_mask, page, len(self.values))[:, None]  # past the end, so dropped
        depth, token = jnp.arange(self.values.shape[1])[:, None], (positions % self.page_tokens)[:, None]
        key_slice = self.keys.at[page, depth, :, token] if self.transposed else self.keys.at[page, depth, token]
        values = self.values.at[page, depth, token].set(new_kv.values, mode="drop")
        return PagedKVCache(key_slice.set(new_kv.keys, mode="drop"), values, self.transposed)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedAttention:
    """Attention to each row's first `lengths` cached tokens, and to the new tokens that `attention_mask` allows.

    It reads `pages_per_read` pages at a time and stops after the longest row.
    """

    pool: PagedKVCache
    page_table: Int[Array, "rows pages"]
    lengths: Int[Array, "rows"]
    attention_mask: Bool[Array, "#rows tokens tokens"]
    pages_per_read: int = field(metadata={"static": True})
    first_layer: Int[Array, ""] | int = 0

    def from_layer(self, first_layer: Int[Array, ""]) -> "PagedAttention":
        return replace(self, first_layer=first_layer)

    def __call__(
        self, q: Queries, k: Keys, v: Keys, layer: Int[Array, ""], precision_policy: PrecisionPolicy
    ) -> Queries:
        span = self.pages_per_read * self.pool.page_tokens

        def read(index: Int[Array, ""] | int, partial_softmax: OnlineSoftmaxState) -> OnlineSoftmaxState:
            columns = index * self.pages_per_read + jnp.arange(self.pages_per_read)
            pages = jnp.take(self.page_table, columns, axis=1, mode="clip")
            filled = index * span + jnp.arange(span) < self.lengths[:, None]
            cached = self.pool.read(pages, self.first_layer + layer)
            keys, values = (part.reshape(len(k), span, *k.shape[2:]) for part in cached)
            # A reused page may hold another item's NaN, which a weight of zero would not silence.
            values = jnp.where(filled[:, :, None, None], values, 0)
            return accumulate(q, keys, values, filled[:, None], precision_policy, partial_softmax)

        softmax = accumulate(q, k, v, self.attention_mask, precision_policy)
        if self.pages_per_read >= self.page_table.shape[1]:
            return read(0, softmax).result()
        return lax.fori_loop(0, -(-self.lengths.max() // span), read, softmax).result()
