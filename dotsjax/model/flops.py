"""Arithmetic counted from a model's shapes."""

from typing import NamedTuple

from dotsjax.model.config import ModelConfig
from dotsjax.model.core import Core
from dotsjax.model.layers import FLOAT32_HIGHEST
from dotsjax.model.transformer import TransformerSpec

NETWORKS = ("lm", "semantic_encoder", "dit")


class PerNetwork(NamedTuple):
    """For one LM token, one input patch and one target patch."""

    lm: float
    semantic_encoder: float
    dit: float


def _specs(config: ModelConfig) -> list[tuple[TransformerSpec, int]]:
    """Each network's blocks, and the tokens that it makes of one input."""
    core = Core(config, FLOAT32_HIGHEST, unrolled=False)
    tokens = 1, core.semantic_encoder.patch_tokens, 2 * core.dit.unit_tokens
    return [(getattr(core, name).transformer.spec, count) for name, count in zip(NETWORKS, tokens, strict=True)]


def product_weights(config: ModelConfig) -> PerNetwork:
    """The multiply-adds with the blocks' weights in a forward pass."""

    def of(spec: TransformerSpec) -> int:
        attention = 2 * (spec.heads + spec.kv_heads) * spec.head_dim
        return spec.layers * spec.width * (attention + spec.ffn_width * (3 if spec.ffn == "swiglu" else 2))

    return PerNetwork(*(of(spec) * tokens for spec, tokens in _specs(config)))


def attention_weights(config: ModelConfig) -> PerNetwork:
    """The multiply-adds of attending to one earlier input in a forward pass."""
    # The DiT's clean and noisy units both look back at the clean ones alone.
    keys = [tokens / (2 if spec.adaptive else 1) for spec, tokens in _specs(config)]
    widths = [2 * spec.layers * spec.heads * spec.head_dim * tokens for spec, tokens in _specs(config)]
    return PerNetwork(*(width * count for width, count in zip(widths, keys, strict=True)))
