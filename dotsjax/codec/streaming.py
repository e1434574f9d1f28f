"""Compiles a causal network for chunks of one shape, with its streaming state kept on the device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from dotsjax.runtime.compilation import CompiledFunction, FlatModule, TimingStats
from dotsjax.runtime.sharding import get_replicated_sharding


class StreamingFunction(CompiledFunction):
    """`function(module, state, *inputs)` returns the next state and its output. A state of None is the start."""

    def __init__(
        self,
        function: Callable[..., Any],
        module: FlatModule[Any],
        mesh: Mesh,
        timing_stats: TimingStats,
        *examples: Any,
    ) -> None:
        self._mesh = mesh
        self._state_shapes, _ = jax.eval_shape(function, module.module, None, *examples)
        super().__init__(function, module, mesh, timing_stats, self._state_shapes, *examples)

    @functools.cached_property
    def initial_state(self) -> list[Array]:
        zeros = [np.zeros(part.shape, part.dtype) for part in self._state_shapes]
        return jax.device_put(zeros, get_replicated_sharding(self._mesh))
