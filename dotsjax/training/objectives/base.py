"""The interface between the training step and what it optimizes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from jax.sharding import Mesh
from jaxtyping import Array, Float

from dotsjax.data.loader import Batch
from dotsjax.data.rows import PackedRow
from dotsjax.model.attention import AttentionFactory
from dotsjax.model.config import ModelConfig
from dotsjax.model.core import Core
from dotsjax.training.config import TrainConfig

type Weights = dict[str, Any]
type Terms = dict[str, Float[Array, ""]]


class ObjectiveContext(NamedTuple):
    """What the training step has chosen for its mesh and platform."""

    model_config: ModelConfig
    train_config: TrainConfig
    mesh: Mesh
    row_shapes: PackedRow  # a step's rows, abstract and sharded, with the leading axes [accumulation, rows]
    max_patch_count: int  # in one recording
    make_attention: AttentionFactory
    # Sharding constraints for activations.
    shard_by_row: Callable[[Array], Array]
    shard_by_width: Callable[[Array], Array]


class Objective[Inputs](Protocol):
    """A set of named terms, each a sum over microbatches divided by a total over the whole step.

    Sums and denominators are separate, so neither accumulation nor packing changes a result. Every array of `Inputs`
    has the accumulation axis first.
    """

    loss_weights: Mapping[str, float]  # a term that is not listed is only a metric

    def get_auxiliary_shapes(self) -> Weights:
        """Those of `load_auxiliary_weights`, for compilation."""
        return {}

    def load_auxiliary_weights(self) -> Weights:
        """Frozen weights outside the trained model, such as a teacher's, placed on the mesh."""
        return {}

    def get_input_shapes(self) -> Inputs:
        """Those of `prepare_inputs`, for compilation."""

    def prepare_inputs(self, batch: Batch, weights: Weights) -> Inputs:
        """Runs on the host between steps, when the trained `weights` have not been donated."""

    def compute_denominators(self, inputs: Inputs) -> Terms:
        """A step in which all are zero is skipped."""

    def compute_loss_sums(self, core: Core, auxiliary: Weights, microbatch: Inputs) -> Terms: ...


type ObjectiveFactory = Callable[[ObjectiveContext], Objective[Any]]
