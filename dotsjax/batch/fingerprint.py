"""The digests that decide whether a stored output still matches its row."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dotsjax.inference.requests import PATH_FIELDS, Edit, Request
from dotsjax.storage.json_files import encode_json_line
from dotsjax.storage.stored_fields import dump_stored_fields, make_schema

# Format version 1. Never add to these: see `dump_stored_fields`.
_SHARED_KEYS = "seed", "num_steps", "guidance_scale", "speaker_scale", "ode_method", "max_generate_length", "noise"
_EDIT_SCHEMA = make_schema(*_SHARED_KEYS, "source_audio", "instruction", "source_text", "target_text", "use_xvector")
_SPEAK_SCHEMA = make_schema(*_SHARED_KEYS, "text", "prompt_audio", "prompt_text", "language")


@dataclass(frozen=True)
class ItemDigests:
    fingerprint: str  # of the job's settings, the request and its files
    config: str  # of the model's config and tokenizer
    inputs: Mapping[str, str | None]  # the SHA-256 of each file, by its option


def compute_item_digests(
    request: Request, settings: Mapping[str, str], config_digest: str, hash_file: Callable[[str], str | None]
) -> ItemDigests:
    """Files count by content, so moving the data redoes nothing and changing it does."""
    fields = dump_stored_fields(request, _EDIT_SCHEMA if isinstance(request, Edit) else _SPEAK_SCHEMA)
    inputs = {key: hash_file(fields[key]) for key in PATH_FIELDS if fields.get(key)}
    fingerprint = hashlib.sha256(encode_json_line([settings, sorted((fields | inputs).items())])).hexdigest()
    return ItemDigests(fingerprint, config_digest, inputs)
