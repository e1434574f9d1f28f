"""The sharded training step, built from shapes alone."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from dotsjax.checkpoint.base import Checkpoint
from dotsjax.checkpoint.restore import shard_weight
from dotsjax.data.loader import EXAMPLE_STATUSES, Batch
from dotsjax.data.mixture import PackedLengths
from dotsjax.data.rows import pack_row
from dotsjax.errors import InputError
from dotsjax.model.config import ModelConfig
from dotsjax.model.core import Core
from dotsjax.model.flops import NETWORKS
from dotsjax.model.network import flatten_weights, map_weights
from dotsjax.model.transformer import Block
from dotsjax.runtime.sharding import (
    ROWS,
    check_mesh_divisibility,
    get_embedded_sharding,
    get_replicated_sharding,
    get_row_sharding,
    get_weight_sharding,
)
from dotsjax.training.attention import PackedAttention, default_kernel
from dotsjax.training.config import TrainConfig
from dotsjax.training.objectives.base import ObjectiveContext, ObjectiveFactory, Terms, Weights
from dotsjax.training.objectives.flow_matching import FlowMatchingObjective
from dotsjax.training.optimizer import make_optimizer
from dotsjax.training.tiled_attention import RESIDUALS
from dotsjax.training.usage import TokenCounts, count_tokens
from dotsjax.training.weights import PREFIX, initialize_weight, shape_only_core, trained_names

_POLICIES = {
    "full": jax.checkpoint_policies.nothing_saveable,
    "products": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_only_these_names(RESIDUALS),
    ),
}


class TrainState(NamedTuple):
    weights: Weights  # the trained ones, in float32
    optimizer: Any


class FrozenWeights(NamedTuple):
    core: Weights
    auxiliary: Weights  # the objective's


class StepInputs(NamedTuple):
    batch: Batch
    objective_inputs: Any
    learning_rate: Float[Any, ""]
    signals: Int[Array, "accumulation rows"]  # the signal number that each row's host has received, or 0


class StepMetrics(NamedTuple):
    """Replicated, so that all hosts decide alike."""

    terms: Terms
    gradient_norm: Float[Array, ""]
    is_applied: Bool[Array, ""]
    token_counts: TokenCounts
    example_status_counts: Int[Array, "families statuses"]
    checksum: Int[Array, ""]
    signal: Int[Array, ""]  # the highest that any host has received


def check_row_count(config: TrainConfig, mesh: Mesh) -> None:
    if config.rows % (multiple := config.accumulation * int(np.prod([mesh.shape[axis] for axis in ROWS]))):
        raise InputError(
            f"the mesh does not divide rows={config.rows}: it must be a multiple of {multiple} "
            "(accumulation x mesh.data x mesh.fsdp)"
        )


class TrainStep:
    """Sharding, gradient accumulation and the optimizer, for any objective."""

    def __init__(
        self,
        model: ModelConfig,
        config: TrainConfig,
        mesh: Mesh,
        row_size: PackedLengths,
        max_patch_count: int,
        platform: str | None = None,
        make_objective: ObjectiveFactory = FlowMatchingObjective,
    ) -> None:
        """`platform` chooses the default precision and kernel, and is the mesh's unless given."""
        platform = platform or mesh.devices.flat[0].platform
        self.model, self.config, self.mesh, self.row_size = model, config, mesh, row_size
        self.precision = config.precision or ("float32" if platform == "cpu" else "bfloat16")
        self.kernel = config.attention or default_kernel(platform, self.precision)
        if self.kernel not in ("plain", default_kernel(platform, self.precision)):
            chip = "a TPU" if self.kernel == "splash" else "a GPU"
            raise InputError(f"attention={self.kernel} needs {chip} and bfloat16; this is {platform}, {self.precision}")
        self._core = shape_only_core(model, config, self.precision)
        self._compute_shapes = {PREFIX + name: shape for name, shape in flatten_weights(self._core).items()}
        check_mesh_divisibility(mesh, {name: weight.shape for name, weight in self._compute_shapes.items()})
        check_row_count(config, mesh)

        self._shard_by_row = functools.partial(lax.with_sharding_constraint, shardings=get_row_sharding(mesh))
        self.objective = make_objective(
            ObjectiveContext(
                model,
                config,
                mesh,
                self._add_batch_axes(pack_row([], row_size, model)),
                max_patch_count,
                functools.partial(PackedAttention, kernel=self.kernel, mesh=mesh),
                self._shard_by_row,
                functools.partial(lax.with_sharding_constraint, shardings=get_embedded_sharding(mesh)),
            )
        )

        def get_stored_shape(name: str, dtype: Any) -> jax.ShapeDtypeStruct:
            shape = self._compute_shapes[name].shape
            return jax.ShapeDtypeStruct(shape, dtype, sharding=get_weight_sharding(mesh, name, shape))

        replicated = get_replicated_sharding(mesh)
        weights = {name: get_stored_shape(name, jnp.float32) for name in trained_names(self._core, config)}
        frozen = {
            name: get_stored_shape(name, w.dtype) for name, w in self._compute_shapes.items() if name not in weights
        }
        self._optimizer = make_optimizer(config.optimizer, weights)
        # A moment is sharded like its weight, and counters are replicated.
        optimizer_state = jax.tree.map_with_path(
            lambda path, leaf: weights.get(getattr(path[-1], "key", ""), leaf.update(sharding=replicated)),
            jax.eval_shape(self._optimizer.init, weights),
        )
        self.abstract_state = TrainState(weights, optimizer_state)
        self.abstract_frozen = FrozenWeights(frozen, self.objective.get_auxiliary_shapes())
        self.train = jax.jit(
            self._train, donate_argnums=0, out_shardings=(_get_shardings(self.abstract_state), replicated)
        )
        self.evaluate = jax.jit(self._evaluate, out_shardings=replicated)

    def get_abstract_arguments(self, family_count: int) -> tuple[TrainState, FrozenWeights, StepInputs]:
        """Those of `train`."""
        status_counts = np.zeros((family_count, len(EXAMPLE_STATUSES)), np.int32)
        batch = self._add_batch_axes(Batch(pack_row([], self.row_size, self.model), status_counts, np.int32(0)))
        learning_rate, signals = jax.ShapeDtypeStruct((), jnp.float32), self._add_batch_axes(np.int32(0))
        inputs = StepInputs(batch, self.objective.get_input_shapes(), learning_rate, signals)
        return self.abstract_state, self.abstract_frozen, inputs

    def compile(self, family_count: int) -> jax.stages.Compiled:
        return self.train.lower(*self.get_abstract_arguments(family_count)).compile()

    def load_frozen_weights(self, checkpoint: Checkpoint) -> FrozenWeights:
        return FrozenWeights(
            self._load_weights(checkpoint, self.abstract_frozen.core), self.objective.load_auxiliary_weights()
        )

    def load_trained_weights(self, checkpoint: Checkpoint) -> Weights:
        return self._load_weights(checkpoint, self.abstract_state.weights)

    def create_initial_state(self, checkpoint: Checkpoint) -> TrainState:
        weights, shardings = self.load_trained_weights(checkpoint), _get_shardings(self.abstract_state.optimizer)
        return TrainState(weights, jax.jit(self._optimizer.init, out_shardings=shardings)(weights))

    def compute_gradients(self, weights: Weights, frozen: FrozenWeights, inputs: Any) -> tuple[Weights, Terms]:
        """Summed over the microbatches of `inputs`, with each term divided by its denominator over all of them."""
        compute_weights = self._cast_to_compute_dtype(weights)
        denominators = {name: total.clip(1) for name, total in self.objective.compute_denominators(inputs).items()}

        def compute_loss(compute_weights: Weights, microbatch: Any) -> tuple[Array, Terms]:
            sums = self.objective.compute_loss_sums(
                self.build_core(compute_weights | frozen.core), frozen.auxiliary, microbatch
            )
            terms = jax.tree.map(jnp.divide, sums, denominators)
            return self.combine_losses(terms), terms

        def differentiate(microbatch: Any) -> tuple[Weights, Terms]:
            gradients, terms = jax.grad(compute_loss, has_aux=True)(compute_weights, microbatch)
            gradients = lax.with_sharding_constraint(gradients, _get_shardings(self.abstract_state.weights))
            return jax.tree.map(lambda x: x.astype(jnp.float32), gradients), terms

        def accumulate(totals: tuple[Weights, Terms], microbatch: Any) -> tuple[tuple[Weights, Terms], None]:
            return jax.tree.map(jnp.add, totals, differentiate(microbatch)), None

        if len(jax.tree.leaves(inputs)[0]) == 1:
            return differentiate(jax.tree.map(lambda x: x[0], inputs))
        zeros = jax.tree.map(jnp.zeros_like, weights), dict.fromkeys(denominators, jnp.zeros(()))
        return lax.scan(accumulate, zeros, inputs)[0]

    def combine_losses(self, terms: Terms) -> Any:
        return sum(weight * terms[name] for name, weight in self.objective.loss_weights.items())

    def build_core(self, weights: Weights) -> Core:
        core = map_weights(lambda name, _: weights[PREFIX + name], self._core)
        for network in NETWORKS:
            transformer = getattr(core, network).transformer
            transformer.run_block = self._make_block_runner(f"{PREFIX}{network}.transformer.layers.")
            if self.config.unroll:
                transformer.unroll()
        return core

    def _add_batch_axes(self, row: Any) -> Any:
        axes, sharding = (
            (self.config.accumulation, self.config.rows // self.config.accumulation),
            get_row_sharding(self.mesh, 1),
        )
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(axes + x.shape, x.dtype, sharding=sharding), row)

    def _load_weights(self, checkpoint: Checkpoint, shapes: Weights) -> Weights:
        def read_weight(name: str) -> np.ndarray:
            is_new = ".adapter." in name
            return initialize_weight(name, shapes[name].shape, self.config.seed) if is_new else checkpoint.read(name)

        largest_first = sorted(shapes, key=lambda name: -shapes[name].size)
        return {name: shard_weight(read_weight(name), name, shapes[name].dtype, self.mesh) for name in largest_first}

    def _make_block_runner(self, prefix: str) -> Callable[..., Any]:
        def gather_weight(name: str, weight: Array) -> Array:
            if name.startswith("modulation."):  # used before the blocks run
                return weight
            sharding = get_weight_sharding(self.mesh, prefix + name, weight.shape, gathered=True)
            return lax.with_sharding_constraint(weight, sharding)

        def run_block(block: Block, x: Array, *arguments: Any) -> tuple[Array, None]:
            # Inside the remat, so that the backward pass gathers a layer again and no device holds them all.
            return self._shard_by_row(map_weights(gather_weight, block)(self._shard_by_row(x), *arguments)[0]), None

        policy = _POLICIES.get(self.config.remat)
        return jax.checkpoint(run_block, policy=policy, prevent_cse=False) if policy else run_block

    def _cast_to_compute_dtype(self, weights: Weights) -> Weights:
        """Once a step, before any gather. The embedding stays in float32, since many tokens add to one of its rows."""
        return {
            n: w if n.endswith("embedding") else w.astype(self._compute_shapes[n].dtype) for n, w in weights.items()
        }

    def _train(self, state: TrainState, frozen: FrozenWeights, inputs: StepInputs) -> tuple[TrainState, StepMetrics]:
        batch, objective_inputs, learning_rate, signals = inputs
        gradients, terms = self.compute_gradients(state.weights, frozen, objective_inputs)
        gradient_norm = optax.tree.norm(gradients)
        updates, optimizer_state = self._optimizer.update(gradients, state.optimizer, state.weights)
        weights = jax.tree.map(lambda weight, update: weight - learning_rate * update, state.weights, updates)
        # With no example, momentum and weight decay alone would move the weights.
        has_example = sum(self.objective.compute_denominators(objective_inputs).values()) > 0
        is_applied = jnp.isfinite(gradient_norm) & jnp.isfinite(self.combine_losses(terms)) & has_example
        state = jax.tree.map(
            lambda new, old: jnp.where(is_applied, new, old), TrainState(weights, optimizer_state), state
        )
        status_counts, checksum = batch.example_status_counts.sum(axis=(0, 1)), batch.checksums.sum()
        return state, StepMetrics(
            terms, gradient_norm, is_applied, count_tokens(batch.rows), status_counts, checksum, signals.max()
        )

    def _evaluate(self, weights: Weights, frozen: FrozenWeights, inputs: Any) -> tuple[Terms, Terms]:
        """The sums and their denominators."""
        core = self.build_core(self._cast_to_compute_dtype(weights) | frozen.core)
        sums = lax.map(functools.partial(self.objective.compute_loss_sums, core, frozen.auxiliary), inputs)
        return jax.tree.map(jnp.sum, sums), self.objective.compute_denominators(inputs)


def _get_shardings(shapes: Any) -> Any:
    return jax.tree.map(lambda shape: shape.sharding, shapes)
