"""Puts a checkpoint's weights on a mesh."""

import collections
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from dotsjax.checkpoint.base import PARTS, Checkpoint
from dotsjax.constants import Precision
from dotsjax.errors import InputError, format_suggestion
from dotsjax.model.network import Network, flatten_weights, map_weights
from dotsjax.runtime.sharding import get_weight_sharding
from dotsjax.threads import map_ahead

_LAYER = re.compile(r"(?<=\.layers)\.\d+")
_PLACING_THREAD_COUNT = 4


def restore(
    checkpoint: Checkpoint, mesh: Mesh, precision: Precision, *, unrolled: bool, parts: Sequence[str] = PARTS
) -> Network:
    """Read, re-lay and place a few tensors at a time, so that the host never holds the model twice.

    Other than `parts`, the network stays shape-only.
    """
    network = Network(checkpoint.config, precision, unrolled=unrolled)
    shapes = {name: shape for name, shape in flatten_weights(network).items() if name.partition(".")[0] in parts}
    by_stored_name = _group_by_stored_name(shapes)

    def get_read_order(stored_name: str) -> tuple[str, int]:
        return stored_name.partition(".")[0], -sum(shapes[name].size for name in by_stored_name[stored_name])

    def read_weights() -> Iterator[tuple[str, np.ndarray]]:
        stored_names = sorted(by_stored_name, key=get_read_order)
        for stored_name, tensor in zip(stored_names, map_ahead(reader, checkpoint.read, stored_names, 1), strict=True):
            for name in by_stored_name[stored_name]:
                layer = _LAYER.search(name)
                yield name, tensor[int(layer[0][1:])] if layer else tensor

    def place_weight(weight: tuple[str, np.ndarray]) -> tuple[str, jax.Array]:
        name, tensor = weight
        return name, shard_weight(tensor, name, shapes[name].dtype, mesh)

    # The next tensor is read while this one's layers are cast and copied.
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(_PLACING_THREAD_COUNT) as placers:
        placed = dict(map_ahead(placers, place_weight, read_weights(), _PLACING_THREAD_COUNT))
    return map_weights(placed.get, network)


def replace_weights(network: Network, weights: Mapping[str, Any], mesh: Mesh) -> Network:
    """A copy of an unrolled `network` with `weights`, which have a checkpoint's names and stacked layers."""
    current = flatten_weights(network)
    names_by_stored_name = _group_by_stored_name(current)
    for stored_name, weight in weights.items():
        if not (names := names_by_stored_name.get(stored_name)):
            advice = format_suggestion(stored_name, names_by_stored_name)
            raise InputError(f"the model has no weight {stored_name!r}; {advice:.200}")
        expected_shape = (() if names == [stored_name] else (len(names),)) + current[names[0]].shape
        if np.shape(weight) != expected_shape:
            raise InputError(f"the weight {stored_name} has shape {np.shape(weight)}; expected {expected_shape}")
    for stored_name, weight in weights.items():
        names = sorted(names_by_stored_name[stored_name], key=lambda name: (len(name), name))
        dtype, is_stacked = current[names[0]].dtype, names != [stored_name]
        if isinstance(weight, jax.Array) and next(iter(weight.devices())).platform != "cpu":
            layers = unstack_on_device(weight, dtype, is_stacked)
            current.update(zip(names, jax.device_put(layers, current[names[0]].sharding), strict=True))
        else:
            layers = np.asarray(weight) if is_stacked else np.asarray(weight)[None]
            current |= {name: shard_weight(layer, name, dtype, mesh) for name, layer in zip(names, layers, strict=True)}
    return map_weights(current.get, network)


@functools.partial(jax.jit, static_argnums=(1, 2))
def unstack_on_device(weight: jax.Array, dtype: np.dtype, is_stacked: bool) -> tuple[jax.Array, ...]:
    """The results are copies, so a training step may donate `weight` afterwards."""
    return jnp.unstack((weight if is_stacked else weight[None]).astype(dtype))


def _group_by_stored_name(names: Iterable[str]) -> dict[str, list[str]]:
    groups = collections.defaultdict(list)
    for name in names:
        groups[_LAYER.sub("", name)].append(name)
    return dict(groups)


def shard_weight(tensor: np.ndarray, name: str, dtype: np.dtype, mesh: Mesh) -> jax.Array:
    """Each host of a mesh that spans several takes its own shards."""
    values, sharding = _cast_aligned(tensor, dtype), get_weight_sharding(mesh, name, tensor.shape)
    if sharding.is_fully_addressable:
        return jax.device_put(values, sharding).block_until_ready()
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__).block_until_ready()


def _cast_aligned(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A cast on a 64-byte boundary, which a CPU device then uses where it lies."""
    buffer = np.empty(values.size * dtype.itemsize + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    copy = buffer[start : start + values.size * dtype.itemsize].view(dtype).reshape(values.shape)
    copy[...] = values
    return copy
