"""A checkpoint's `config.json` and `llm_config.json`. Defaults are the reference's; unknown keys are passed over."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

NormKind = Literal["LayerNorm", "RMSNorm"]
Sizes = Annotated[tuple[PositiveInt, ...], Field(min_length=1)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, validate_default=True)


class _TransformerConfig(_Section):
    num_heads: PositiveInt = 16
    hidden_size: PositiveInt = 1024
    ffn_hidden_size: PositiveInt = 4096
    norm_layer: NormKind = "LayerNorm"


class SemanticEncoderConfig(_TransformerConfig):
    """The file also asks for rotary and qk-norm, but the reference builds neither."""

    num_layers: PositiveInt = 6
    causal: Literal[True] = True


class DiTConfig(_TransformerConfig):
    num_layers: PositiveInt = 18
    modulation: Literal[True] = True
    qkv_bias: bool = False
    qk_norm: bool = False
    rotary_bias: bool = True
    rotary_theta: float | None = 10_000


class VaeConfig(_Section):
    sample_rate: PositiveInt = 24_000
    latent_dim: PositiveInt = 128
    mi_num_layers: PositiveInt = 4
    downsample_rates: Sizes
    downsample_channels: Sizes
    num_encoder_lookahead: int = Field(2, ge=0)
    upsample_rates: Sizes
    upsample_kernel_sizes: Sizes
    upsample_initial_channel: PositiveInt = 1536
    num_decoder_lookahead: int = Field(2, ge=0)
    resblock: Literal["1", "2"] = "1"
    resblock_kernel_sizes: Sizes
    resblock_dilation_sizes: tuple[Sizes, ...]
    activation: Literal["snake", "snakebeta"] = "snakebeta"
    snake_logscale: bool = True
    use_bias_at_final: bool = True
    use_tanh_at_final: bool = True
    causal: bool = False
    causal_encoder: bool = False
    exact_decoder: bool = False  # our own key: this decoder needs true float32 at any precision

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.causal and self.causal_encoder):
            raise ValueError("only a causal VAE is supported: causal and causal_encoder must be true")
        if self.upsample_kernel_sizes != tuple(2 * rate for rate in self.upsample_rates):
            raise ValueError("each upsample kernel must be twice its rate")
        if len(self.downsample_channels) != len(self.downsample_rates) + 1:
            raise ValueError("downsample_channels must have one entry more than downsample_rates")
        if len(self.resblock_kernel_sizes) != len(self.resblock_dilation_sizes):
            raise ValueError("resblock_kernel_sizes and resblock_dilation_sizes must be equally long")
        if math.prod(self.upsample_rates) != self.hop:
            raise ValueError("upsample_rates and downsample_rates must have the same product")
        return self

    @property
    def hop(self) -> int:
        return math.prod(self.downsample_rates)


class LmConfig(_Section):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt | None = None
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000
    rope_type: Literal["default"] = "default"
    hidden_act: Literal["silu"] = "silu"
    use_sliding_window: Literal[False] = False
    tie_word_embeddings: bool = False

    @model_validator(mode="before")
    @classmethod
    def _lift_rope(cls, values: Any) -> Any:
        # Transformers 5 nests what version 4 kept at the top level.
        nested = values.get("rope_parameters") or values.get("rope_scaling") or {}
        return values | {"rope_type": nested.get("type", "default")} | nested


class MeanFlowConfig(_Section):
    enabled: bool = False
    use_duration_embedding: bool = True


class SamplingConfig(_Section):
    """Fixes the sampler of a distilled checkpoint."""

    solver: Literal["flow_matching", "scm"]
    ode_method: Literal["euler"] = "euler"
    num_steps: int = 2
    guidance_scale: float = Field(0.0, ge=0, le=0)
    tau_mid: float = Field(1.3, gt=0, lt=math.pi / 2)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_steps != (steps := 2 if self.solver == "scm" else 1):
            raise ValueError(f"solver {self.solver} needs num_steps={steps}")
        return self


class ModelConfig(_Section):
    latent_dim: PositiveInt
    patch_size: PositiveInt = Field(multiple_of=2)
    semantic_encoder: SemanticEncoderConfig = Field(alias="PatchEncoder")
    dit: DiTConfig = Field(alias="DiT")
    vae: VaeConfig = Field(alias="vocoder")
    lm: LmConfig = Field(alias="llm")
    fm_sigma: float = Field(0.0, ge=0, lt=1)
    speaker_dim: PositiveInt = Field(512, alias="campplus_embedding_size")
    speaker_encoder: bool = True  # our own key: a model trained from scratch may do without
    words: tuple[str, ...] = ()  # our own key: if there are any, the model knows no others
    most_words: PositiveInt | None = None  # our own key: such a model would drop the rest of a longer sentence
    xvec_max_audio_seconds: float = 10.0
    meanflow: MeanFlowConfig = MeanFlowConfig()
    sampling: SamplingConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        return {key: value for key, value in values.items() if value is not None}

    @property
    def patch_samples(self) -> int:
        return self.patch_size * self.vae.hop

    @property
    def patch_seconds(self) -> float:
        return self.patch_samples / self.vae.sample_rate
