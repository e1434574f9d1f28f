"""The engine's state on the device: the KV pool and a row for each slot."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from dotsjax.engine.config import PAGE_DIT_PATCHES, PAGE_LM_TOKENS, PAGE_SEMANTIC_PATCHES
from dotsjax.engine.sampler import Sampler
from dotsjax.model.config import ModelConfig
from dotsjax.model.core import Core
from dotsjax.model.dit import Modulations
from dotsjax.model.paged_cache import PagedKVCache
from dotsjax.model.transformer import TransformerSpec
from dotsjax.runtime.sharding import get_cache_sharding, get_replicated_sharding


class KVPool(NamedTuple):
    lm: PagedKVCache
    semantic: PagedKVCache
    dit: PagedKVCache


class SlotState(NamedTuple):
    may_stop: Bool[Array, "slots"]
    guidance_scale: Float[Array, "slots"]
    lm_length: Int[Array, "slots"]
    hidden_state: Float[Array, "slots lm_width"]
    semantic_length: Int[Array, "slots"]
    last_frame: Float[Array, "slots latent"]
    # Units in the DiT's history. The last is not cached yet: the next patch's evaluations compute its keys and values.
    dit_length: Int[Array, "slots"]
    last_hidden_state: Float[Array, "slots lm_width"]
    last_patch: Float[Array, "slots frames latent"]  # not normalized


class Slots(NamedTuple):
    state: SlotState
    modulations: Modulations  # `blocks` is [slots, layers, evaluations, branches, 6, width]


class _CacheLayout(NamedTuple):
    spec: TransformerSpec
    tokens_per_page: int
    evaluation_count: int = 1
    branch_count: int = 1

    def get_shape(self, page_count: int) -> tuple[int, int, int, int]:
        depth, width = self.evaluation_count * self.spec.layers, self.spec.kv_heads * self.spec.head_dim
        return page_count * self.branch_count, depth, self.tokens_per_page, width


def _list_cache_layouts(core: Core, sampler: Sampler) -> list[_CacheLayout]:
    """In the order of `KVPool`."""
    semantic, dit = core.semantic_encoder, core.dit
    dit_copies = sampler.evaluation_count, sampler.guidance_branch_count
    return [
        _CacheLayout(core.lm.transformer.spec, PAGE_LM_TOKENS),
        _CacheLayout(semantic.transformer.spec, PAGE_SEMANTIC_PATCHES * semantic.patch_tokens),
        _CacheLayout(dit.transformer.spec, PAGE_DIT_PATCHES * dit.unit_tokens, *dit_copies),
    ]


def get_page_bytes(core: Core, sampler: Sampler) -> int:
    element_count = sum(math.prod(layout.get_shape(1)) for layout in _list_cache_layouts(core, sampler))
    return 2 * element_count * np.dtype(core.dit.input.weight.dtype).itemsize


def make_abstract_pool(core: Core, sampler: Sampler, page_count: int, mesh: Mesh, *, transposed_keys: bool) -> KVPool:
    def make_cache(layout: _CacheLayout) -> PagedKVCache:
        pages, depth, tokens, width = shape = layout.get_shape(page_count)
        values: Any = jax.ShapeDtypeStruct(
            shape, core.dit.input.weight.dtype, sharding=get_cache_sharding(mesh, 3, layout.spec.kv_heads)
        )
        transposed = values.update(
            shape=(pages, depth, width, tokens), sharding=get_cache_sharding(mesh, 2, layout.spec.kv_heads)
        )
        return PagedKVCache(transposed if transposed_keys else values, values, transposed_keys)

    return KVPool(*map(make_cache, _list_cache_layouts(core, sampler)))


def make_abstract_slots(core: Core, config: ModelConfig, sampler: Sampler, slot_count: int, mesh: Mesh) -> Slots:
    def make_array(*shape: int, dtype: type = np.float32) -> Array:
        return jax.ShapeDtypeStruct((slot_count, *shape), dtype, sharding=get_replicated_sharding(mesh))  # type: ignore[return-value]

    length, hidden_state = make_array(dtype=np.int32), make_array(config.lm.hidden_size)
    dit, copies = core.dit.transformer.spec, (sampler.evaluation_count, sampler.guidance_branch_count)
    state = SlotState(
        may_stop=make_array(dtype=np.bool_),
        guidance_scale=make_array(),
        lm_length=length,
        hidden_state=hidden_state,
        semantic_length=length,
        last_frame=make_array(config.latent_dim),
        dit_length=length,
        last_hidden_state=hidden_state,
        last_patch=make_array(config.patch_size, config.latent_dim),
    )
    return Slots(state, Modulations(make_array(dit.layers, *copies, 6, dit.width), make_array(*copies, 2, dit.width)))
