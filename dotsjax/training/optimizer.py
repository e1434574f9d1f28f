"""The direction of each update. The step scales it by the learning rate."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import optax
from optax.contrib import MuonDimensionNumbers as Axes

from dotsjax.training.config import OptimizerSettings

_BLOCK_MATRIX = re.compile(r"\.layers\.(qkv|out|up|down)\.weight$")
_ADAM_RMS = 0.2  # of a usual AdamW update, so that both kinds take one learning rate


def make_optimizer(settings: OptimizerSettings, weights: Mapping[str, Any]) -> optax.GradientTransformation:
    direction = optax.scale_by_adam(settings.beta1, settings.beta2)
    if settings.kind == "muon":
        # A block's matrix is stacked: layers, then outputs on one axis or more, then inputs.
        blocks = {name: Axes(-1, range(1, w.ndim - 1)) for name, w in weights.items() if _BLOCK_MATRIX.search(name)}
        direction = muon(blocks, direction)
    clip, decay = optax.clip_by_global_norm(settings.clip), optax.add_decayed_weights(settings.weight_decay)
    return optax.chain(clip, direction, decay)


def muon(matrices: Mapping[str, Axes], others: optax.GradientTransformation) -> optax.GradientTransformation:
    """Orthogonalised momentum for the named `matrices` of a flat tree."""

    def axes(updates: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: matrices[path[0].key], updates)

    def to_adam_size(updates: Any, _: Any) -> Any:
        return jax.tree.map(lambda x: x * _ADAM_RMS * jax.lax.rsqrt((x * x).mean() + 1e-30), updates)

    orthogonal = optax.chain(optax.contrib.scale_by_muon(weight_dimension_numbers=axes), optax.stateless(to_adam_size))
    return optax.partition(
        {"muon": orthogonal, "others": others}, lambda tree: {n: "muon" if n in matrices else "others" for n in tree}
    )
