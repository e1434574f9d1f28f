"""The step with an objective that shares nothing with flow matching."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.data.mixture import PackedLengths
from dotsjax.runtime.sharding import make_mesh
from dotsjax.training.config import TrainConfig
from dotsjax.training.objectives.base import Objective
from dotsjax.training.train_step import TrainStep

NAME = "core.dit.output.bias"
TARGET = np.arange(8, dtype=np.float32)


class BiasRegression(Objective):
    """The mean squared distance of one bias from an auxiliary target, over weighted examples."""

    def __init__(self, context):
        self.loss_weights = {"distance": 2.0}

    def get_auxiliary_shapes(self):
        return {"target": jax.ShapeDtypeStruct(TARGET.shape, TARGET.dtype)}

    def load_auxiliary_weights(self):
        return {"target": jnp.asarray(TARGET)}

    def get_input_shapes(self):
        return jax.ShapeDtypeStruct((2, 3), np.float32)

    def compute_denominators(self, inputs):
        return {"distance": inputs.sum(), "one": inputs.sum()}

    def compute_loss_sums(self, core, auxiliary, microbatch):
        distance = jnp.square(core.dit.output.bias[...] - auxiliary["target"]).sum()
        return {"distance": microbatch.sum() * distance, "one": microbatch.sum()}


def test_another_objective_is_accumulated_weighted_and_skipped_when_empty(checkpoints):
    checkpoint, mesh = open_checkpoint(checkpoints("training")), make_mesh(jax.devices()[:1])
    config = TrainConfig(freeze=["*"], unfreeze=["dit.output.bias"], optimizer={"weight_decay": 0})
    step = TrainStep(checkpoint.config, config, mesh, PackedLengths(8, 8, 8, 0, 8), 8, make_objective=BiasRegression)
    *_, shapes = step.get_abstract_arguments(1)
    train, frozen = step.compile(1), step.load_frozen_weights(checkpoint)
    empty_inputs = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)._replace(learning_rate=np.float32(0.1))
    bias = np.float32(checkpoint.read(NAME))

    state, metrics = train(step.create_initial_state(checkpoint), frozen, empty_inputs)
    assert not metrics.is_applied
    state, metrics = train(state, frozen, empty_inputs._replace(objective_inputs=np.float32([[1, 1, 1], [2, 0, 0]])))
    assert jax.device_get(metrics.terms) == pytest.approx({"distance": np.square(bias - TARGET).sum(), "one": 1})
    assert metrics.gradient_norm == pytest.approx(2 * 2 * np.linalg.norm(bias - TARGET))
    np.testing.assert_allclose(state.weights[NAME], bias - 0.1 * np.sign(bias - TARGET), atol=1e-5)
