"""Where each row of a batch reads and writes a paged cache."""

from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from dotsjax.model.dit import States
from dotsjax.model.paged_cache import KeyValues, PagedAttention, PagedKVCache


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionMetadata:
    """Each row has `context_lengths` inputs in the cache. Of its new inputs, those past `query_lengths` are padding."""

    page_table: Int[Array, "rows pages"]
    context_lengths: Int[Array, "rows"]
    query_lengths: Int[Array, "rows"]
    pages_per_read: int = field(metadata={"static": True})

    def scale_lengths(self, tokens_per_input: int) -> Self:
        context_lengths, query_lengths = self.context_lengths * tokens_per_input, self.query_lengths * tokens_per_input
        return replace(self, context_lengths=context_lengths, query_lengths=query_lengths)

    def get_positions(self, token_count: int) -> Int[Array, "rows tokens"]:
        return self.context_lengths[:, None] + jnp.arange(token_count)

    def make_attention(self, cache: PagedKVCache, attention_mask: Bool[Array, "#rows tokens tokens"]) -> PagedAttention:
        lengths = jnp.where(self.query_lengths > 0, self.context_lengths, 0)
        return PagedAttention(cache, self.page_table, lengths, attention_mask, self.pages_per_read)

    def write_cache(self, cache: PagedKVCache, new_kv: KeyValues) -> PagedKVCache:
        token_count = new_kv.keys.shape[2]
        write_mask = jnp.arange(token_count) < self.query_lengths[:, None]
        return cache.write(new_kv, self.page_table, self.get_positions(token_count), write_mask)

    def write_cache_after(self, outputs: States, cache: PagedKVCache, new_kv: KeyValues) -> PagedKVCache:
        """XLA copies the cache unless the write depends on the last layer's read, and it drops barriers too early."""
        always_zero = outputs[:, 0, 0] > jnp.inf
        return replace(self, query_lengths=self.query_lengths + always_zero).write_cache(cache, new_kv)
