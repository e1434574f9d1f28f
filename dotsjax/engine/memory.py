"""The device memory that is available for the KV pool."""

import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

from dotsjax.model.network import Network

# Of the memory that the weights leave. The rest is for activations, executables and, on a CPU, other processes.
_CPU_CACHE_FRACTION, _ACCELERATOR_CACHE_FRACTION = 0.6, 0.8
_DEFAULT_DEVICE_BYTES = 12 << 30  # for an allocator that reports no limit
_CGROUP_LIMIT_FILE = Path("/sys/fs/cgroup/memory.max")


def estimate_cache_bytes(network: Network, mesh: Mesh, replica_count: int, device: Any) -> int:
    """For one replica. It depends on capacity and not on current usage, so engine configs are reproducible."""
    weight_bytes = sum(math.prod(w.sharding.shard_shape(w.shape)) * w.dtype.itemsize for w in jax.tree.leaves(network))
    if device.platform == "cpu":
        # A CPU computes on float32 copies of whatever is stored in bfloat16.
        expansion = 1 if network.core.dit.input.weight.dtype == np.float32 else 3
        capacity, fraction = _get_host_memory_bytes() / (replica_count * mesh.size * expansion), _CPU_CACHE_FRACTION
    else:
        capacity = (device.memory_stats() or {}).get("bytes_limit", _DEFAULT_DEVICE_BYTES)
        fraction = _ACCELERATOR_CACHE_FRACTION
    # The DiT's cache is nearly all of the pool, and the tensor axis splits it by head.
    tensor_size = mesh.shape["tensor"]
    shard_count = tensor_size if network.core.dit.transformer.spec.heads % tensor_size == 0 else 1
    return max(0, int(fraction * (capacity - weight_bytes))) * shard_count


def _get_host_memory_bytes() -> int:
    limit = _CGROUP_LIMIT_FILE.read_text().strip() if _CGROUP_LIMIT_FILE.exists() else ""
    total = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdigit() else total
