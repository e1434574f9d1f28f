"""The mesh, and every partition rule."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from dotsjax.errors import InputError, format_suggestion

AXES = ("data", "fsdp", "tensor")
ROWS = ("data", "fsdp")
BY_HEAD = PartitionSpec(ROWS, None, "tensor")  # queries, keys and values in training

# The first match wins. A rule gives the last axes, so that it serves stacked and unrolled layers alike.
_BLOCK = r"core\..*\.layers(\.\d+)?\."
_RULES: tuple[tuple[str, tuple[str | None, ...]], ...] = (
    (r"core\.lm\.(embedding|head)", ("tensor", "fsdp")),
    (_BLOCK + r"qkv\.weight", ("tensor", None, None, "fsdp")),
    (_BLOCK + r"qkv\.bias", ("tensor", None, None)),
    (_BLOCK + r"(up|modulation)\.weight", ("tensor", "fsdp")),
    (_BLOCK + r"up\.bias", ("tensor",)),
    (_BLOCK + r"(out|down)\.weight", ("fsdp", "tensor")),
    (_BLOCK + r"\w+\.adapter\.down", ("fsdp",)),
    # Norms, projections, the VAE and the speaker encoder are small or frozen.
    (r".*", ()),
)


def make_mesh(devices: Sequence[Any], shape: str | None = None) -> Mesh:
    """Arrange `devices` as in "fsdp=2,tensor=2". Unless given, `data` takes the devices that are left."""
    sizes = {}
    for term in filter(None, (shape or "").replace(" ", "").split(",")):
        axis, _, size = term.partition("=")
        if axis not in AXES:
            raise InputError(f"mesh {shape!r}: unknown axis {axis!r}; {format_suggestion(axis, AXES)}")
        if not size.isdecimal() or int(size) < 1:
            raise InputError(f"mesh {shape!r}: {axis} needs a positive size, as in {axis}=2")
        sizes[axis] = int(size)
    sizes.setdefault("data", max(1, len(devices) // math.prod(sizes.values())))
    dimensions = [sizes.get(axis, 1) for axis in AXES]
    if (count := math.prod(dimensions)) > len(devices):
        raise InputError(f"mesh {shape!r} needs {count} devices, and there are {len(devices)}")
    return _make_auto_mesh(np.array(devices[:count]).reshape(dimensions))


def make_training_mesh(devices: Sequence[Any], sizes: Mapping[str, int]) -> Mesh:
    """All `devices`, arranged by the physical topology. A size of -1 takes the rest. Only `data` crosses slices."""
    fixed_size = math.prod(size for size in sizes.values() if size > 0)
    dimensions = [sizes[axis] if sizes[axis] > 0 else len(devices) // fixed_size for axis in AXES]
    description = ", ".join(f"{axis}={sizes[axis]}" for axis in AXES)
    if math.prod(dimensions) != len(devices):
        raise InputError(f"the mesh {description} does not divide the {len(devices)} devices")
    # A GPU host also calls itself a slice, but any axis may span GPU hosts.
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if devices[0].platform == "tpu" else 1
    if slices == 1:
        return _make_auto_mesh(mesh_utils.create_device_mesh(dimensions, devices, allow_split_physical_axes=True))
    if dimensions[0] % slices:
        raise InputError(f"the mesh {description} does not divide {slices} slices: data must be a multiple of {slices}")
    slice_dimensions = [dimensions[0] // slices, *dimensions[1:]]
    return _make_auto_mesh(
        mesh_utils.create_hybrid_device_mesh(slice_dimensions, (slices, 1, 1), devices, allow_split_physical_axes=True)
    )


def check_mesh_divisibility(mesh: Mesh, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse a mesh that would leave a block's weights whole on every device."""
    for name, shape in shapes.items():
        for axis, size in zip(reversed(_get_rule(name)), reversed(shape), strict=False):
            if axis and size % mesh.shape[axis] and re.match(_BLOCK, name):
                raise InputError(f"the mesh's {axis}={mesh.shape[axis]} does not divide the {size} of {name}")


def split_replica_meshes(mesh: Mesh) -> list[Mesh]:
    """One mesh for each index of the data axis: the devices that hold one copy of the weights."""
    return [_make_auto_mesh(devices[None]) for devices in mesh.devices]


def get_weight_sharding(mesh: Mesh, name: str, shape: tuple[int, ...], *, gathered: bool = False) -> NamedSharding:
    """As it is stored or, if `gathered`, as training computes with it."""
    return _make_sharding(mesh, tuple(None if gathered and axis == "fsdp" else axis for axis in _get_rule(name)), shape)


def _get_rule(name: str) -> tuple[str | None, ...]:
    return next(axes for pattern, axes in _RULES if re.fullmatch(pattern, name))


def get_row_sharding(mesh: Mesh, leading_axes: int = 0) -> NamedSharding:
    """For a training batch and its activations, whose rows come after `leading_axes`."""
    return NamedSharding(mesh, PartitionSpec(*[None] * leading_axes, ROWS))


def get_embedded_sharding(mesh: Mesh) -> NamedSharding:
    """Embeddings leave their table split by width. Without this intermediate constraint, XLA replicates them."""
    return NamedSharding(mesh, PartitionSpec("data", None, "fsdp"))


def get_cache_sharding(mesh: Mesh, width_axis: int, kv_heads: int) -> NamedSharding:
    """A cache is sharded by head."""
    return _make_sharding(mesh, ("tensor",), (1,) * width_axis + (kv_heads,))


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def _make_auto_mesh(devices: np.ndarray) -> Mesh:
    return Mesh(devices, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def _make_sharding(mesh: Mesh, last_axes: tuple[str | None, ...], shape: tuple[int, ...]) -> NamedSharding:
    """An axis that the mesh does not divide stays whole, so any checkpoint fits any mesh."""
    axes = (None,) * (len(shape) - len(last_axes)) + last_axes
    usable = [axis if axis and size % mesh.shape[axis] == 0 else None for axis, size in zip(axes, shape, strict=True)]
    return NamedSharding(mesh, PartitionSpec(*usable))
