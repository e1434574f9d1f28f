"""A training config. Where the paper gives a value, it is the default."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)
from ruamel.yaml import YAML, YAMLError

from dotsjax.checkpoint.sizes import merged
from dotsjax.config import Settings
from dotsjax.constants import Precision
from dotsjax.data.settings import DataSettings
from dotsjax.errors import InputError, format_error
from dotsjax.storage.paths import PathLike, as_path
from dotsjax.training.presets import locate_config

Kernel = Literal["plain", "splash", "cudnn"]
_MOST_BASES = 16


class BlockSizes(Settings):
    num_layers: PositiveInt
    hidden_size: PositiveInt
    ffn_hidden_size: PositiveInt
    num_heads: PositiveInt

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hidden_size % (2 * self.num_heads):
            raise ValueError("hidden_size must be a multiple of twice num_heads")
        return self


class LmSizes(BlockSizes):
    num_key_value_heads: PositiveInt

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if self.num_heads % self.num_key_value_heads:
            raise ValueError("num_heads must be a multiple of num_key_value_heads")
        return self


class Scratch(Settings):
    """A new core around the VAE of `model.checkpoint`. A network that is not given keeps that checkpoint's size."""

    vocabulary: PositiveInt = 8192
    speaker_encoder: bool = True
    lm: LmSizes | None = None
    semantic_encoder: BlockSizes | None = None
    dit: BlockSizes | None = None


class ModelSettings(Settings):
    checkpoint: str = "dots-studio/dots.tts-base"
    revision: str | None = None
    scratch: Scratch | None = None


class Lora(Settings):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32
    targets: tuple[str, ...] = ("*.layers.qkv", "*.layers.out", "*.layers.up", "*.layers.down")


class OptimizerSettings(Settings):
    kind: Literal["adamw", "muon"] = "adamw"
    learning_rate: NonNegativeFloat = 2e-5
    beta1: float = Field(default=0.9, ge=0, lt=1)
    beta2: float = Field(default=0.99, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.01
    clip: PositiveFloat = 2.0
    warmup_steps: NonNegativeInt = 1000
    decay_steps: NonNegativeInt = 15_000
    final_fraction: float = Field(default=0.15, ge=0, le=1)

    def rate(self, step: int, steps: int) -> float:
        """Warm-up, stable, decay (WSD), for the `step`th update of `steps`, counted from 1."""
        warm = min(1.0, step / max(1, self.warmup_steps))
        stable_until = max(self.warmup_steps, steps - self.decay_steps)  # a short run still reaches the peak
        decayed = min(1.0, max(0, step - stable_until) / max(1, steps - stable_until))
        return self.learning_rate * warm * (1 - (1 - self.final_fraction) * decayed)


class LossWeights(Settings):
    flow: NonNegativeFloat = 1.0
    stop: NonNegativeFloat = 1.0
    cross_entropy: NonNegativeFloat = 1.0


class MeshSettings(Settings):
    data: int = -1
    fsdp: int = 1
    tensor: int = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [size for _, size in self if size < 1] not in ([], [-1]):
            raise ValueError("each size must be positive, except that one may be -1, for the devices that are left")
        return self


class Pod(Settings):
    """What `--plan` plans for."""

    chip: str = "h100"
    chips: int = Field(default=1, ge=1, le=16_384)


class TrainConfig(Settings):
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    synthetic: NonNegativeInt = 0  # make this many utterances and pairs, and a random VAE, and use those
    seed: NonNegativeInt = 0
    steps: PositiveInt = 100_000
    rows: PositiveInt = 2  # in a step, over all devices and accumulation
    accumulation: PositiveInt = 2
    optimizer: OptimizerSettings = OptimizerSettings()
    loss: LossWeights = LossWeights()
    lora: Lora | None = None
    freeze: tuple[str, ...] = ()
    unfreeze: tuple[str, ...] = ()
    mesh: MeshSettings = MeshSettings()
    pod: Pod = Pod()
    precision: Precision | None = None
    attention: Kernel | None = None
    remat: Literal["full", "products", "none"] = "full"
    unroll: bool = False  # the layers, in place of a scan
    max_skipped_in_a_row: PositiveInt = 10
    checkpoint_every: PositiveInt = 1000
    keep_checkpoints: PositiveInt = 3
    keep_every: PositiveInt | None = None
    validate_every: NonNegativeInt = 1000
    validation_batches: PositiveInt = 4
    sample_every: NonNegativeInt = 5000
    samples: tuple[dict[str, Any], ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.synthetic and (self.data.sources or "checkpoint" in self.model.model_fields_set):
            raise ValueError("synthetic replaces data.sources and model.checkpoint; set synthetic=0 to use those")
        if self.rows % self.accumulation:
            raise ValueError(f"rows={self.rows} must be a multiple of accumulation={self.accumulation}")
        if self.lora and self.model.scratch:
            raise ValueError("lora adapts a trained model, so it cannot go with model.scratch")
        return self

    @property
    def lora_scale(self) -> float:
        return self.lora.alpha / self.lora.rank if self.lora else 0.0


def read_config(path: PathLike, overrides: Sequence[str] = ()) -> TrainConfig:
    """A YAML file over the file that its `base` names, under overrides such as "optimizer.clip=1"."""
    values = _read_file(locate_config(path), _MOST_BASES)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"{override!r} is not an override; write key=value, as in optimizer.clip=1")
        change = _parse(text, override)
        for name in reversed(key.strip().split(".")):
            change = {name: change}
        values = merged(values, change)
    try:
        return TrainConfig.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{path}: {format_error(error)}") from None


def _read_file(path: PathLike, depth: int) -> dict[str, Any]:
    try:
        values = _parse(as_path(path).read_bytes(), os.fspath(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    if not isinstance(values, Mapping) or not depth:
        raise InputError(f"{path} must hold keys and values" if depth else f"{path} is its own base")
    own = {key: value for key, value in values.items() if key != "base"}
    if "base" not in values:
        return own
    return merged(_read_file(locate_config(str(values["base"]), as_path(path).parent), depth - 1), own)


def _parse(text: str | bytes, name: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, RecursionError) as error:
        raise InputError(f"{name} is not valid YAML: {format_error(error)[:300]}") from error
