"""The core's compiled functions for one engine config and pool size."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from dotsjax.engine import steps
from dotsjax.engine.attention_metadata import AttentionMetadata
from dotsjax.engine.config import DeviceProfile, EngineConfig
from dotsjax.engine.state import KVPool, Slots, make_abstract_pool, make_abstract_slots
from dotsjax.model.config import ModelConfig
from dotsjax.model.core import Core
from dotsjax.runtime.compilation import CompiledFunction, FlatModule, TimingStats
from dotsjax.runtime.sharding import get_replicated_sharding


class BatchFunctions(NamedTuple):
    """For one batch size. A batch with a row for every slot needs only the first."""

    generate_patches: CompiledFunction
    gather_slots: CompiledFunction
    scatter_slots: CompiledFunction


class CoreFunctions:
    def __init__(
        self,
        core: FlatModule[Core],
        model_config: ModelConfig,
        mesh: Mesh,
        timing_stats: TimingStats,
        profile: DeviceProfile,
        config: EngineConfig,
        page_count: int,
    ) -> None:
        self._compile_context, sampler = (core, mesh, timing_stats), config.sampler
        self.page_table_width = width = min(page_count, config.max_pages_per_slot)
        pool = make_abstract_pool(core.module, sampler, page_count, mesh, transposed_keys=profile.transposed_keys)
        slots = make_abstract_slots(core.module, model_config, sampler, config.slot_count, mesh)
        self.abstract_state = pool, slots
        sampler_steps = steps.SamplerSteps(model_config, sampler, config.pages_per_read)
        sampler_key = sampler, config.pages_per_read, *(x.tobytes() for x in sampler.compute_coefficients(model_config))

        def define_step(
            function: Callable[..., Any],
            state: Any,
            *examples: Any,
            key: Hashable = sampler_key,
            has_output: bool = True,
        ) -> CompiledFunction:
            shardings = (_get_shardings(state), get_replicated_sharding(mesh)) if has_output else _get_shardings(state)
            options: dict[str, Any] = {"static_key": key, "donate_state": True, "out_shardings": shardings}
            return CompiledFunction(function, *self._compile_context, state, *examples, **options)

        def init_decode_state(_: Core) -> tuple[KVPool, Slots]:
            return jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype), (pool, slots))

        floats, ints = (functools.partial(_make_abstract_array, dtype) for dtype in (np.float32, np.int32))
        patch_shape, lm_width = (model_config.patch_size, model_config.latent_dim), model_config.lm.hidden_size
        metadata = AttentionMetadata(ints(1, width), ints(1), ints(1), config.pages_per_read)
        patches = floats(1, profile.prefill_chunk_patches, *patch_shape), floats(1, model_config.latent_dim)
        tokens = ints(1, profile.prefill_chunk_tokens), floats(1, profile.prefill_chunk_tokens, lm_width)
        history = (floats(1, profile.history_chunk_patches, *shape) for shape in ((lm_width,), patch_shape))
        slot_row = jax.tree.map(lambda array: array.update(shape=array.shape[1:]), slots.state)
        speaker = floats(model_config.speaker_dim), np.False_

        self.init_decode_state = self._define_allocation(init_decode_state, (pool, slots))
        self.encode_patches = define_step(steps.encode_patches, pool.semantic, metadata, *patches, key=None)
        self.prefill_lm = define_step(steps.prefill_lm, pool.lm, metadata, *tokens, key=None)
        self.insert_slot = define_step(sampler_steps.insert_slot, slots, ints(), slot_row, *speaker, has_output=False)
        self.batch_functions: dict[int, BatchFunctions] = {}
        for size in {1, *config.batch_sizes}:
            rows = make_abstract_slots(core.module, model_config, sampler, size, mesh)
            noise = floats(size, profile.patches_per_dispatch, sampler.noise_sample_count, *patch_shape)
            batch = steps.DecodeBatch(ints(size, width), ints(size), noise, ints())
            self.batch_functions[size] = BatchFunctions(
                define_step(sampler_steps.generate_patches, (pool, rows), batch),
                CompiledFunction(steps.gather_slots, *self._compile_context, slots, ints(size)),
                define_step(steps.scatter_slots, slots, ints(size), rows.state, key=None, has_output=False),
            )
        modulations = make_abstract_slots(core.module, model_config, sampler, 1, mesh).modulations
        self.prefill_dit = define_step(
            sampler_steps.prefill_dit, pool.dit, modulations, metadata, *history, has_output=False
        )

    def grow_pool(self, smaller_pool: KVPool) -> KVPool:
        """A pool of this size that starts with the pages of `smaller_pool`."""
        pool = self.abstract_state[0]

        def pad_pool(_: Core, smaller: KVPool) -> KVPool:
            return jax.tree.map(lambda x, y: jnp.pad(x, [(0, y.shape[0] - len(x))] + [(0, 0)] * 3), smaller, pool)

        return self._define_allocation(pad_pool, pool, smaller_pool)(smaller_pool)

    def _define_allocation(self, function: Callable[..., Any], result: Any, *examples: Any) -> CompiledFunction:
        """For a function that closes over only the shapes of its `result`."""
        options = {"static_key": tuple(jax.tree.leaves(result)), "out_shardings": _get_shardings(result)}
        return CompiledFunction(function, *self._compile_context, *examples, **options)


def _get_shardings(tree: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, tree)


def _make_abstract_array(dtype: type, *shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)
