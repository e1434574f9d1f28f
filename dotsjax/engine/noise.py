"""A request's noise: a function of its seed and the position, or the user's arrays. It never depends on the device."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float32

from dotsjax.errors import InputError, format_error
from dotsjax.model.config import ModelConfig
from dotsjax.storage.paths import as_path

_STREAMS = ("posterior", "flow")


@dataclass(frozen=True)
class Noise:
    """`posterior` samples the recording's latents, a row for each frame; `flow` feeds the sampler, draw by draw."""

    seed: int
    segment_index: int = 0
    arrays: Mapping[str, np.ndarray] | None = None

    def draw_samples(self, stream: str, *shape: int) -> Float32[np.ndarray, "rows ..."]:
        """The first `shape[0]` rows of `stream`, which do not depend on that count."""
        if self.arrays is not None:
            return self.arrays[stream][: shape[0]]
        seeds = np.random.SeedSequence(self.seed, spawn_key=(self.segment_index, _STREAMS.index(stream)))
        return np.random.default_rng(seeds).standard_normal(shape, np.float32)


def read_noise(source: Any, config: ModelConfig) -> dict[str, np.ndarray]:
    name = source if isinstance(source, str) else "noise"
    try:
        if isinstance(source, str):
            with as_path(source).open("rb") as file:
                source = dict(np.load(file))
        arrays = {stream: np.asarray(source[stream], np.float32) for stream in _STREAMS}
    except (OSError, EOFError, LookupError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read the arrays posterior and flow from {name}: {format_error(error)}") from error
    for stream, row_shape in zip(_STREAMS, [(config.latent_dim,), (config.patch_size, config.latent_dim)], strict=True):
        if arrays[stream].shape[1:] != row_shape:
            raise InputError(
                f"{stream} in {name} has shape {arrays[stream].shape}; this model needs rows of {row_shape}"
            )
        if not np.isfinite(arrays[stream]).all():
            raise InputError(f"{stream} in {name} is not finite")
    return arrays
