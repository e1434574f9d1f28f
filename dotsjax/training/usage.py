"""How much of a batch is real, and the FLOPs that this takes."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from dotsjax.data.mixture import PackedLengths
from dotsjax.data.rows import PADDING, PackedRow
from dotsjax.model.config import ModelConfig
from dotsjax.model.flops import NETWORKS, attention_weights, product_weights


class Chip(NamedTuple):
    platform: str
    device_kinds: Sequence[str]
    memory_gb: float  # that JAX may use
    tflops: float  # dense bfloat16, as the maker gives it


CHIPS = {
    "v4": Chip("tpu", ["TPU v4"], 32, 275),
    "v5e": Chip("tpu", ["TPU v5 lite", "TPU v5e"], 16, 197),
    "v5p": Chip("tpu", ["TPU v5", "TPU v5p"], 95, 459),
    "v6e": Chip("tpu", ["TPU v6 lite", "TPU v6e"], 32, 918),
    "a100": Chip("gpu", ["NVIDIA A100-SXM4-80GB", "NVIDIA A100-SXM4-40GB"], 60, 312),
    "h100": Chip("gpu", ["NVIDIA H100 80GB HBM3"], 60, 989),
    "h200": Chip("gpu", ["NVIDIA H200"], 105, 989),
}


class TokenCounts(NamedTuple):
    """Each has an entry for the LM, the semantic encoder and the DiT."""

    inputs: Float[Any, "3"]
    pairs: Float[Any, "3"]  # of an input and an earlier one of its example
    labels: Float[Any, ""]


def count_tokens(rows: PackedRow) -> TokenCounts:
    segments = rows.token_segments, rows.patch_segments, rows.target_segments
    lengths = [jax.nn.one_hot(own, rows.times.shape[-1]).sum(axis=-2) for own in segments]
    inputs = jnp.stack([(own != PADDING).sum() for own in segments])
    return TokenCounts(inputs, jnp.stack([(own * (own + 1) / 2).sum() for own in lengths]), (rows.labels >= 0).sum())


class FlopCounter:
    """Model FLOPs: forward and backward over real inputs, without what remat repeats or masks hide."""

    def __init__(self, model: ModelConfig, trained: Mapping[str, Any], frozen: Mapping[str, Any]) -> None:
        def blocks(weights: Mapping[str, Any], network: str) -> int:
            return sum(w.size for name, w in weights.items() if f".{network}.transformer." in name)

        shares = np.array([blocks(trained, own) / (blocks(trained, own) + blocks(frozen, own)) for own in NETWORKS])
        # A frozen weight needs no gradient of its own.
        self._per_input = (4 + 2 * shares) * product_weights(model)
        self._per_pair = 6.0 * np.array(attention_weights(model))
        self._per_label = 6.0 * model.lm.vocab_size * model.lm.hidden_size

    def flops(self, usage: TokenCounts) -> float:
        return float(self._per_input @ usage.inputs + self._per_pair @ usage.pairs + self._per_label * usage.labels)

    def padding(self, usage: TokenCounts, rows: int, size: PackedLengths) -> float:
        """The share of the three networks' products that is spent on empty places."""
        return float(1 - self._per_input @ usage.inputs / (rows * self._per_input @ size[:3]))


def peak_flops(devices: Sequence[Any]) -> float:
    """Of all the devices. For a kind that is not listed, it is the rate of a large product, measured now."""
    for chip in CHIPS.values():
        if devices[0].device_kind in chip.device_kinds:
            return len(devices) * chip.tflops * 1e12
    on_cpu = devices[0].platform == "cpu"
    square = jnp.ones((1536, 1536), jnp.float32) if on_cpu else jnp.ones((8192, 8192), jnp.bfloat16)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        (square @ square).block_until_ready()
        seconds.append(time.perf_counter() - start)
    # Simulated devices share their host's cores.
    return (jax.process_count() if on_cpu else len(devices)) * 2 * len(square) ** 3 / min(seconds)
