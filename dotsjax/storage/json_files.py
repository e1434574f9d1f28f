"""The JSON and JSON Lines files that jobs keep in their output directories."""

import json
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

from etils import epath

from dotsjax.errors import InputError, format_error
from dotsjax.storage.atomic import write_atomically


def encode_json_line(value: Any) -> bytes:
    """Stored digests hash these exact bytes."""
    return (json.dumps(value, ensure_ascii=False, default=str) + "\n").encode(errors="backslashreplace")


def read_json_object(path: epath.Path) -> dict[str, Any] | None:
    """None if the file does not exist. Raises `InputError` if it is damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {format_error(error)[:200]}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} is damaged: it does not hold a JSON object")
    return value


def read_record(path: epath.Path, required_keys: Collection[str]) -> dict[str, Any] | None:
    """The record of a finished work item. None if it is absent or damaged, so that the item is redone."""
    try:
        record = read_json_object(path)
    except InputError:
        return None
    return record if record and all(key in record for key in required_keys) else None


def write_or_check_metadata(
    path: epath.Path,
    settings: Mapping[str, Any],
    are_equal: Callable[[Any, Any], bool] = operator.eq,
    *,
    optional_keys: Collection[str] = (),
) -> dict[str, Any]:
    """Record a job's settings, or refuse if other ones are recorded. Returns the recorded ones.

    `optional_keys` are compared only if they are recorded: an earlier release did not write them.
    """
    expected = json.loads(content := json.dumps(settings))
    if not path.exists():
        write_atomically(path, content.encode())
    stored = read_json_object(path) or {}
    for key in expected | stored:
        if (key in stored or key not in optional_keys) and not are_equal(stored.get(key), expected.get(key)):
            raise InputError(f"{path.parent} was made with other {key!r}; choose another output directory")
    return stored
