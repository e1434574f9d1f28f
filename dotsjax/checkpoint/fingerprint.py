"""A few numbers that tell one VAE or speaker encoder from another."""

import zlib
from typing import Any

import numpy as np

from dotsjax.checkpoint.base import Checkpoint
from dotsjax.model.network import Network, flatten_weights

_NUMBERS, _ELEMENTS = 8, 4096


def fingerprint(checkpoint: Checkpoint, part: str) -> list[float] | None:
    """Not a hash, because exporting rounds the VAE's folded weights. None if the model lacks the part."""
    names = [name for name in flatten_weights(Network(checkpoint.config)) if name.startswith(f"{part}.")]
    directions = np.cos(np.arange(_NUMBERS * _ELEMENTS, dtype=np.float64) ** 2).reshape(_NUMBERS, _ELEMENTS)
    total = np.zeros(_NUMBERS)
    for name in names:
        values = checkpoint.read(name).reshape(-1)[:_ELEMENTS].astype(np.float64)
        shifted = np.roll(directions, zlib.crc32(name.encode()) % _ELEMENTS, axis=1)[:, : len(values)]
        total += (shifted * values).sum(axis=1) / max(np.sqrt(np.square(values).sum()), 1e-12)
    return total.round(9).tolist() if names else None


def are_fingerprints_equal(first: Any, second: Any) -> bool:
    """Equality, but for fingerprints within rounding."""
    are_fingerprints = all(isinstance(own, list) and len(own) == _NUMBERS for own in (first, second))
    return np.allclose(first, second, rtol=0, atol=1e-4) if are_fingerprints else first == second
