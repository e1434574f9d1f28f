"""Model sizes, as the content of `config.json` with that of `llm_config.json` under "llm"."""

from collections.abc import Mapping
from typing import Any


def merged(base: Mapping[str, Any], change: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `change` laid over it, section by section."""
    return dict(base) | {
        key: merged(_section(base.get(key)), value) if isinstance(value, Mapping) else value
        for key, value in change.items()
    }


def _section(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


_WIDE = {"num_heads": 16, "hidden_size": 1024, "ffn_hidden_size": 4096, "norm_layer": "RMSNorm"}
RELEASED: dict[str, Any] = {
    "model_type": "dots_tts",
    "latent_dim": 128,
    "patch_size": 4,
    "PatchEncoder": _WIDE | {"num_layers": 24},
    "DiT": _WIDE | {"num_layers": 18, "qk_norm": True},
    "vocoder": {
        "sample_rate": 48_000,
        "latent_dim": 128,
        "downsample_rates": [2, 2, 2, 4, 6, 10],
        "downsample_channels": [12, 24, 48, 96, 192, 384, 768],
        "upsample_rates": [10, 6, 4, 2, 2, 2],
        "upsample_kernel_sizes": [20, 12, 8, 4, 4, 4],
        "upsample_initial_channel": 1536,
        "resblock_kernel_sizes": [3, 7, 11],
        "resblock_dilation_sizes": [[1, 3, 5]] * 3,
        "causal": True,
        "causal_encoder": True,
        "use_bias_at_final": False,
        "use_tanh_at_final": False,
    },
    "llm": {
        "model_type": "qwen2",
        "vocab_size": 151_672,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
}

_NARROW = {"num_layers": 2, "num_heads": 4, "hidden_size": 32, "ffn_hidden_size": 48}
# Patches of the released length at 16 kHz, with few enough layers to compile in seconds.
TINY = merged(
    RELEASED,
    {
        "latent_dim": 8,
        "PatchEncoder": _NARROW,
        "DiT": _NARROW,
        "vocoder": {
            "sample_rate": 16_000,
            "latent_dim": 8,
            "mi_num_layers": 2,
            "downsample_rates": [20, 32],
            "downsample_channels": [12, 8, 16],
            "upsample_rates": [32, 20],
            "upsample_kernel_sizes": [64, 40],
            "upsample_initial_channel": 16,
            "resblock_kernel_sizes": [3],
            "resblock_dilation_sizes": [[1, 3, 5]],
        },
        "llm": {
            "vocab_size": 0,
            "hidden_size": 48,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
        },
    },
)
