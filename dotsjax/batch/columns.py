"""Tells a row's request options from the metadata that passes through to the results."""

import difflib
import functools
from collections.abc import Mapping
from typing import Any

from dotsjax.errors import InputError
from dotsjax.inference.requests import Edit, Request, Speak

_OPTIONS = frozenset(Edit.model_fields) | frozenset(Speak.model_fields)
_RESULT_KEYS = "status", "stop_reason", "duration", "error", "line", "audio"
# Other programs' names for the options. Passing one through would silently give different audio.
_SYNONYMS = {
    **dict.fromkeys(("ref_audio", "reference_audio", "prompt_wav", "speaker_wav", "prompt_audio_path"), "prompt_audio"),
    **dict.fromkeys(("ref_text", "reference_text"), "prompt_text"),
    **dict.fromkeys(("steps", "nfe", "nfe_step"), "num_steps"),
    **dict.fromkeys(("guidance", "cfg", "cfg_scale"), "guidance_scale"),
}
_MIN_TYPO_SIMILARITY = 0.85


def separate_metadata(fields: Mapping[str, Any], request_type: type[Request]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options and the metadata. Metadata that has the name of a result's field gets the prefix `input_`."""
    options, metadata = {}, {}
    for key, value in fields.items():
        if key in _OPTIONS and not (request_type is Edit and key == "language"):  # corpora label their edits' language
            options[key] = value
        else:
            metadata[f"input_{key}" if key in _RESULT_KEYS else key] = value
    return options, metadata


def check_metadata(metadata: Mapping[str, Any]) -> None:
    """Raises `InputError` at a column that was probably meant to affect the audio."""
    if "offset" in metadata:
        raise InputError("batch reads whole recordings, and has no option 'offset'; save the segment as a file")
    for key in metadata:
        if key not in _OPTIONS and (option := _find_intended_option(key)):
            raise InputError(
                f"there is no option {key!r}; did you mean {option!r}? Rename the column if it is metadata"
            )


@functools.lru_cache(256)
def _find_intended_option(key: str) -> str | None:
    return _SYNONYMS.get(key) or next(iter(difflib.get_close_matches(key, _OPTIONS, 1, _MIN_TYPO_SIMILARITY)), None)
