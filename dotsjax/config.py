"""The base of every section of a config that users write."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from dotsjax.errors import format_suggestion


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        known_keys = {field.alias or name for name, field in cls.model_fields.items()}
        for key in values.keys() - known_keys if isinstance(values, Mapping) else ():
            raise ValueError(f"unknown key {key!r}; {format_suggestion(str(key), known_keys)}")
        return values
