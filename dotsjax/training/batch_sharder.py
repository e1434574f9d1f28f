"""Puts this host's rows of each batch on its devices."""

import contextlib
from collections.abc import Generator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from dotsjax.data.loader import Batch, Loader, LoaderPosition, RowPlan, stack
from dotsjax.runtime.sharding import get_row_sharding
from dotsjax.storage.paths import is_remote
from dotsjax.training.config import TrainConfig


class BatchSharder:
    """A batch has the axes [accumulation, rows]. Row `n` of a step is at `divmod(n, rows)` on any mesh."""

    def __init__(self, config: TrainConfig, mesh: Mesh) -> None:
        self._config, self._sharding = config, get_row_sharding(mesh, 1)
        self._shape = config.accumulation, config.rows // config.accumulation
        row_indices = np.arange(config.rows).reshape(self._shape)
        shards = self._sharding.addressable_devices_indices_map(self._shape)
        self._local_rows = np.unique([row_indices[index] for index in shards.values()])
        self._local_indices = {
            device: np.searchsorted(self._local_rows, row_indices[index]) for device, index in shards.items()
        }

    def iterate_batches(
        self, loader: Loader, start: LoaderPosition
    ) -> Generator[tuple[Batch, LoaderPosition], None, None]:
        # A bucket has a high latency, and a disk gains nothing from many threads.
        thread_count = 32 if any(map(is_remote, self._config.data.sources)) else 2
        with contextlib.closing(
            loader.batches(start, self._config.rows, self._local_rows.tolist(), thread_count)
        ) as batches:
            for batch, position in batches:
                yield self.shard_rows(batch), position

    def build_batch(self, loader: Loader, rows: Sequence[RowPlan]) -> Batch:
        """One batch of `rows`, padded with empty ones."""
        return self.shard_rows(
            stack([loader.read_row(rows[n] if n < len(rows) else loader.empty_row()) for n in self._local_rows])
        )

    def broadcast_to_rows(self, value: int) -> jax.Array:
        """`value` in each of this host's rows."""
        return self.shard_rows(np.full(len(self._local_rows), value, np.int32))

    def shard_rows(self, local_rows: Any) -> Any:
        def shard_array(x: np.ndarray) -> jax.Array:
            shards = jax.device_put([x[indices] for indices in self._local_indices.values()], list(self._local_indices))
            return jax.make_array_from_single_device_arrays(self._shape + x.shape[1:], self._sharding, shards)

        return jax.tree.map(shard_array, local_rows)
