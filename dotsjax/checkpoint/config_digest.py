"""The serialization of a model's config that stored digests hash."""

import pydantic_core

from dotsjax.model.config import ModelConfig
from dotsjax.storage.stored_fields import Schema, dump_stored_fields, make_schema

_TRANSFORMER_KEYS = "num_heads", "hidden_size", "ffn_hidden_size", "norm_layer", "num_layers"
# Format version 1, by the keys of config.json. Never add to it: see `dump_stored_fields`.
_SCHEMA: Schema = {
    **make_schema("latent_dim", "patch_size"),
    "PatchEncoder": make_schema(*_TRANSFORMER_KEYS, "causal"),
    "DiT": make_schema(*_TRANSFORMER_KEYS, "modulation", "qkv_bias", "qk_norm", "rotary_bias", "rotary_theta"),
    "vocoder": make_schema(
        *("sample_rate", "latent_dim", "mi_num_layers"),
        *("downsample_rates", "downsample_channels", "num_encoder_lookahead"),
        *("upsample_rates", "upsample_kernel_sizes", "upsample_initial_channel", "num_decoder_lookahead"),
        *("resblock", "resblock_kernel_sizes", "resblock_dilation_sizes", "activation", "snake_logscale"),
        *("use_bias_at_final", "use_tanh_at_final", "causal", "causal_encoder", "exact_decoder"),
    ),
    "llm": make_schema(
        *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
        *("num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps", "rope_theta", "rope_type"),
        *("hidden_act", "use_sliding_window", "tie_word_embeddings"),
    ),
    **make_schema("fm_sigma", "campplus_embedding_size", "speaker_encoder", "words", "most_words"),
    "xvec_max_audio_seconds": None,
    "meanflow": make_schema("enabled", "use_duration_embedding"),
    "sampling": make_schema("solver", "ode_method", "num_steps", "guidance_scale", "tau_mid"),
}
_HASHED_KEYS = {
    "PatchEncoder": "semantic_encoder",
    "DiT": "dit",
    "vocoder": "vae",
    "llm": "lm",
    "campplus_embedding_size": "speaker_dim",
}


def serialize_config(config: ModelConfig) -> bytes:
    fields = dump_stored_fields(config, _SCHEMA)
    return pydantic_core.to_json({_HASHED_KEYS.get(key, key): value for key, value in fields.items()})
