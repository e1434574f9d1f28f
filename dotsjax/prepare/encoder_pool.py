"""An audio encoder on each local device, loaded when its first shard needs it."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from typing import Any

import jax

from dotsjax.checkpoint.base import Checkpoint
from dotsjax.checkpoint.restore import restore
from dotsjax.codec.encoder import AudioEncoder
from dotsjax.runtime.compilation import TimingStats, compile_functions, use_compilation_cache
from dotsjax.runtime.sharding import make_mesh

# VAE frames in a chunk, and recordings in a batch.
_CPU_SHAPE, _SMALL_CPU_SHAPE, _ACCELERATOR_SHAPE = (16, 1), (16, 8), (64, 8)
_SMALL_WEIGHT_COUNT = 10_000_000  # with fewer, one recording's chunk is too little work for a dispatch
_SHARDS_PER_DEVICE = 2  # one uses the device while the host works on the other


class EncoderPool:
    def __init__(self, checkpoint: Checkpoint, timing_stats: TimingStats) -> None:
        use_compilation_cache()
        self._checkpoint, self._timing_stats, self._lock = checkpoint, timing_stats, threading.Lock()
        self._encoders: dict[Any, AudioEncoder] = {}
        self._free_devices = queue.SimpleQueue[Any]()
        for device in jax.local_devices() * _SHARDS_PER_DEVICE:
            self._free_devices.put(device)
        self.capacity = self._free_devices.qsize()

    @contextlib.contextmanager
    def acquire_encoder(self) -> Iterator[AudioEncoder]:
        device = self._free_devices.get()
        try:
            with self._lock:  # a checkpoint is not thread-safe
                if device not in self._encoders:
                    self._encoders[device] = load_encoder(self._checkpoint, device, self._timing_stats)
                encoder = self._encoders[device]
                functions = [*encoder.list_speaker_functions(), encoder.vae_function]
            compile_functions(functions)
            yield encoder
        finally:
            self._free_devices.put(device)


def load_encoder(checkpoint: Checkpoint, device: Any, timing_stats: TimingStats) -> AudioEncoder:
    mesh = make_mesh([device])
    network = restore(checkpoint, mesh, "float32", unrolled=False, parts=("encoder", "speaker"))
    weight_count = sum(weight.size for weight in jax.tree.leaves((network.encoder, network.speaker)))
    cpu_shape = _SMALL_CPU_SHAPE if weight_count < _SMALL_WEIGHT_COUNT else _CPU_SHAPE
    shape = cpu_shape if device.platform == "cpu" else _ACCELERATOR_SHAPE
    return AudioEncoder(network, checkpoint.config, mesh, timing_stats, *shape)
