"""The options of `prepare`."""

from typing import Any, Self

from pydantic import Field, ValidationError, model_validator

from dotsjax.config import Settings
from dotsjax.errors import InputError, format_error
from dotsjax.storage.stored_fields import dump_stored_fields, make_schema

# Format version 1. Never add to it: see `dump_stored_fields`.
_SCHEMA = make_schema("shard_rows", "held_out", "at_least", "at_most", "noise_variants", "snr", "seed")


class PrepareConfig(Settings):
    """Every option that decides what a shard holds. A bad one raises `InputError`."""

    shard_rows: int = Field(default=1024, ge=1, le=65_536)
    held_out: float = Field(default=0.01, ge=0, le=1)
    at_least: dict[str, float] = Field(default_factory=dict)
    at_most: dict[str, float] = Field(default_factory=dict)
    noise_variants: int = Field(default=2, ge=1, le=16)
    snr: tuple[float, float] = (10.0, 20.0)
    seed: int = Field(default=0, ge=0)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InputError(format_error(error)) from None

    @model_validator(mode="after")
    def _check_snr(self) -> Self:
        if not -20 <= self.snr[0] <= self.snr[1] <= 100:
            raise ValueError("snr must be a rising range within -20 to 100 dB")
        return self

    def to_json(self) -> dict[str, Any]:
        return dump_stored_fields(self, _SCHEMA)
