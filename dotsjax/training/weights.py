"""Which of the core's weights train, and how new ones start."""

import fnmatch
import math
import re
import zlib
from collections.abc import Iterable, Sequence

import numpy as np
from flax import nnx

from dotsjax.constants import Precision
from dotsjax.errors import InputError
from dotsjax.model.config import ModelConfig
from dotsjax.model.core import Core
from dotsjax.model.layers import BFLOAT16, FLOAT32_HIGHEST, Linear, LoraAdapter
from dotsjax.model.network import flatten_weights, format_stored_name
from dotsjax.training.config import TrainConfig

PREFIX = "core."
_EMBEDDING_DEVIATION = 0.3


def shape_only_core(model: ModelConfig, config: TrainConfig, precision: Precision) -> Core:
    """The stacked core, with its LoRA adapters."""
    core = Core(model, FLOAT32_HIGHEST if precision == "float32" else BFLOAT16, unrolled=False)
    if config.lora:
        linears = {format_stored_name(path): x for path, x in nnx.iter_modules(core) if isinstance(x, Linear)}
        for name in _matching(linears, config.lora.targets, "lora.targets"):
            linears[name].adapter = LoraAdapter(linears[name], config.lora.rank, config.lora_scale)
    return core


def trained_names(core: Core, config: TrainConfig) -> list[str]:
    """With LoRA the adapters, else all; less `freeze`, plus `unfreeze`."""
    names = [name for name in flatten_weights(core) if not name.startswith("latent_")]
    chosen = {name for name in names if ".adapter." in name or not config.lora}
    chosen = chosen - _matching(names, config.freeze, "freeze") | _matching(names, config.unfreeze, "unfreeze")
    if not chosen:
        raise InputError("freeze leaves no weight to train")
    for name in chosen:
        if ".adapter." in name and not {name.rpartition(".")[0] + half for half in (".down", ".up")} <= chosen:
            raise InputError(f"freeze takes one half of the adapter of {name}; narrow lora.targets instead")
    return [PREFIX + name for name in names if name in chosen]


def _matching(names: Iterable[str], patterns: Sequence[str], key: str) -> set[str]:
    """A pattern names a weight or a module, with * for anything."""
    found: set[str] = set()
    for pattern in patterns:
        own = {
            name for name in names if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")
        }
        if not own:
            raise InputError(f"{key}: {pattern!r} matches nothing; names are like lm or dit.transformer.layers.qkv")
        found |= own
    return found


def initialize_weight(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """A new weight. Adapters, adaLN and the DiT's output start by doing nothing."""
    # Without a speaker encoder, speaker_norm stays zero, and so the reference ignores its placeholder too.
    if re.search(r"(\.bias|adapter\.up|modulation\.weight|dit\.output\.weight|speaker_norm\.weight)$", name):
        return np.zeros(shape, np.float32)
    if name.endswith("norm.weight"):
        return np.ones(shape, np.float32)
    deviation = _EMBEDDING_DEVIATION if name.endswith("embedding") else 1 / math.sqrt(shape[-1])
    if re.search(r"(lm|semantic_encoder)\..*layers\.(out|down)\.weight", name):
        deviation /= math.sqrt(2 * shape[0])  # so that the residual stream does not grow with depth
    return np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32) * deviation
