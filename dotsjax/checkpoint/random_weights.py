"""Checkpoints of random weights in the released layout, for tests, benchmarks and `dotsjax doctor`.

Every tensor is drawn at a scale that keeps its path audible: untrained adaLN would be zero and hide most mistakes.
"""

import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from dotsjax.audio import filterbank
from dotsjax.audio.resample import hann_kernel
from dotsjax.checkpoint.base import write_config
from dotsjax.checkpoint.layouts import Shape
from dotsjax.checkpoint.sizes import merged
from dotsjax.checkpoint.table import CORE_FILE, conversion_table
from dotsjax.checkpoint.torch_checkpoint import WEIGHT_FILES, make_batch_counters, write_tensor_file
from dotsjax.checkpoint.toy_tokenizer import write_toy_tokenizer
from dotsjax.model.config import ModelConfig
from dotsjax.model.snake import lowpass_filter
from dotsjax.storage.atomic import create_directory_atomically
from dotsjax.storage.paths import PathLike

NEVER_STOP = -50.0


def write_random_checkpoint(
    path: PathLike, size: Mapping[str, Any], *, seed: int = 0, stop_bias: float = NEVER_STOP, words: str = ""
) -> Path:
    """`size` is a config with the LM's under "llm". The tokenizer gets one token for each of `words`."""
    with create_directory_atomically(path) as directory:
        vocabulary = write_toy_tokenizer(directory, words, size["llm"].get("vocab_size", 0))
        files = merged(size, {"llm": {"vocab_size": vocabulary}})
        config = ModelConfig.model_validate(files)
        write_config(directory, files)
        entries = conversion_table(config).values()
        for file in WEIGHT_FILES:
            dtype = ml_dtypes.bfloat16 if file == CORE_FILE else np.float32
            shapes = {name: shape for entry in entries if entry.file == file for name, shape in entry.source_shapes()}
            tensors = {name: _draw(name, shape, seed, config).astype(dtype) for name, shape in shapes.items()}
            if file == CORE_FILE:
                tensors["eos_proj.2.bias"][1] += stop_bias
            write_tensor_file(directory / file, tensors | make_batch_counters(tensors))
    return Path(path)


def _draw(name: str, shape: Shape, seed: int, config: ModelConfig) -> np.ndarray:
    # Uniform draws, because NumPy keeps their stream fixed from version to version. The variance is 1.
    x = np.random.default_rng([seed, zlib.crc32(name.encode())]).random(shape, np.float32)
    x = (x - 0.5) * math.sqrt(12)
    leaf = name.rpartition(".")[2]
    if leaf == "kernel":
        return hann_kernel(config.vae.sample_rate, filterbank.SAMPLE_RATE)[:, None]
    if leaf == "filter":
        return lowpass_filter() * (1 + 0.05 * x)
    if leaf in ("var", "running_var"):
        return 1 + 0.3 * x
    if leaf in ("alpha", "beta", "mean"):
        return 0.3 * x + (leaf != "mean" and not config.vae.snake_logscale)
    if leaf == "weight_g":
        gain = 30 if ".generator.0." in name else 0.35 if ".layers." in name else 1.3
        return gain * (1 + 0.1 * x)
    if name.startswith("pre_proj."):  # a narrow posterior, so that latents follow the recording
        x[config.latent_dim :] = 0.1 * x[config.latent_dim :] - (40 if leaf == "bias" else 0)
    if len(shape) == 1:
        return 1 + 0.1 * x if leaf == "weight" else 0.05 * x
    if "embed_tokens" in name:
        return x
    fan_in = 2 * shape[0] if ".ups." in name else math.prod(shape[1:])
    gain = 0.3 if ".resblocks." in name else 0.03 if ".conv_post." in name else 1
    return x * (gain / math.sqrt(fan_in))
