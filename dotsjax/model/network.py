"""The assembled model, and the names of its weights."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
from flax import nnx

from dotsjax.constants import Precision
from dotsjax.model.config import ModelConfig
from dotsjax.model.core import Core
from dotsjax.model.layers import BFLOAT16, DEVICE_FLOAT32, FLOAT32_HIGHEST
from dotsjax.model.speaker import SpeakerEncoder
from dotsjax.model.vae_decoder import VaeDecoder
from dotsjax.model.vae_encoder import VaeEncoder

# Checkpoints, fingerprints and users' patterns hold the attribute names of format version 1.
# After renaming an attribute of any module, map its new name to the stored one here.
STORED_NAMES: dict[str, str] = {}


class Network(nnx.Module):
    """With "bfloat16" the core multiplies in bfloat16 and the VAE decoder as the device does by default."""

    def __init__(self, config: ModelConfig, precision: Precision = "float32", *, unrolled: bool = False) -> None:
        exact = precision == "float32"
        self.core = Core(config, FLOAT32_HIGHEST if exact else BFLOAT16, unrolled=unrolled)
        self.encoder = VaeEncoder(config.vae)
        self.decoder = VaeDecoder(config.vae, FLOAT32_HIGHEST if exact or config.vae.exact_decoder else DEVICE_FLOAT32)
        self.speaker = SpeakerEncoder(config) if config.speaker_encoder else None


def format_stored_name(attributes: Iterable[object]) -> str:
    return ".".join(STORED_NAMES.get(name, name) for name in map(str, attributes))


def _name(path: tuple[Any, ...]) -> str:
    # The last key is the variable's own `value`.
    return format_stored_name(jax.tree_util.keystr((key,), simple=True) for key in path[:-1])


def flatten_weights(module: nnx.Module) -> dict[str, Any]:
    """Every weight by its dotted path, such as `core.lm.transformer.layers.qkv.weight`."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(module)}


def map_weights[ModuleT: nnx.Module](function: Callable[[str, Any], Any], module: ModuleT) -> ModuleT:
    """A copy of `module` that holds `function(name, weight)` in place of each weight."""
    return jax.tree.map_with_path(lambda path, leaf: function(_name(path), leaf), module)
