"""Serializes settings for digests and metadata, so that new fields and renamed attributes change neither."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

# The keys of format version 1, in order. A section's key maps to its own schema.
type Schema = Mapping[str, Schema | None]


def make_schema(*keys: str, **sections: Schema) -> Schema:
    return dict.fromkeys(keys) | sections


def dump_stored_fields(settings: BaseModel, schema: Schema) -> dict[str, Any]:
    """Every key of `schema`, then the fields that were added since, unless they hold their default.

    A field's key is its alias, or else its name. So an attribute is renamed by keeping the old name as its alias.
    """
    fields = {
        field.alias or name: (field, getattr(settings, name)) for name, field in type(settings).model_fields.items()
    }
    added_keys = sorted(
        key
        for key, (field, value) in fields.items()
        if key not in schema and value != field.get_default(call_default_factory=True)
    )
    values = {key: fields[key][1] for key in (*schema, *added_keys)}
    return {
        key: dump_stored_fields(value, schema.get(key) or {}) if isinstance(value, BaseModel) else value
        for key, value in values.items()
    }
