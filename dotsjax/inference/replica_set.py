"""Loads a model's replicas on demand."""

import threading
import time

import jax
from jax.sharding import Mesh

from dotsjax.checkpoint.base import Checkpoint
from dotsjax.checkpoint.restore import restore
from dotsjax.constants import Precision
from dotsjax.engine.replica import Replica
from dotsjax.model.network import map_weights
from dotsjax.runtime.compilation import TimingStats
from dotsjax.runtime.sharding import get_weight_sharding, split_replica_meshes


class ReplicaSet:
    """One replica for each index of the mesh's data axis."""

    def __init__(self, checkpoint: Checkpoint, mesh: Mesh, precision: Precision, timing_stats: TimingStats) -> None:
        self._checkpoint, self._precision, self._timing_stats = checkpoint, precision, timing_stats
        self._meshes, self._lock = split_replica_meshes(mesh), threading.RLock()
        self.loaded: dict[int, Replica] = {}

    def __len__(self) -> int:
        return len(self._meshes)

    def get_replica(self, index: int = 0) -> Replica:
        """The first is read from the checkpoint, and the others are copied from it."""
        if index not in self.loaded:
            with self._lock:
                if index not in self.loaded:
                    self.loaded[index] = self._load_replica(index)
        return self.loaded[index]

    def _load_replica(self, index: int) -> Replica:
        mesh, source = self._meshes[index], self.get_replica().network if index else None
        start = time.perf_counter()
        if source is None:
            network = restore(self._checkpoint, mesh, self._precision, unrolled=True)
        else:
            network = map_weights(lambda name, w: jax.device_put(w, get_weight_sharding(mesh, name, w.shape)), source)
        self._timing_stats.load_seconds += time.perf_counter() - start
        return Replica(network, self._checkpoint.config, mesh, self._timing_stats)
