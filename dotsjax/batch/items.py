"""A manifest's rows as requests."""

import hashlib
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from dotsjax.batch.columns import check_metadata, separate_metadata
from dotsjax.batch.dotebench import DoteBenchManifest
from dotsjax.errors import InputError
from dotsjax.inference.requests import PATH_FIELDS, Edit, Request, Speak
from dotsjax.jobs.manifest import ManifestFile, Row
from dotsjax.storage.paths import PathLike, is_remote, resolve_path

_MAX_ID_BYTES = 240
_MAX_REPORTED_ERROR_COUNT = 10
_MAX_LISTED_COLUMNS = 32


@dataclass(frozen=True)
class BatchItem:
    """`fields` are the row's and the job's defaults, with paths as written. A row with no `request` has an
    `error_message`."""

    line: int
    id: str | None
    fields: dict[str, Any]
    request: Request | None = None
    error_message: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


class BatchManifest:
    def __init__(
        self, path: PathLike, defaults: Mapping[str, Any], seed: int = 0, dotebench: DoteBenchManifest | None = None
    ) -> None:
        """`defaults` are for the rows that lack them; `seed` and its id give a row without one its seed."""
        for request_type, required_fields in (
            (Edit, {"source_audio": "a", "instruction": "a"}),
            (Speak, {"text": "a", "prompt_audio": "a"}),
        ):
            request_type(
                **{**required_fields, **_select_known_fields(defaults, request_type)}
            )  # a mistyped flag is refused once, not by every row
        self.path, self.defaults, self.seed = path, defaults, seed
        self.file = dotebench or ManifestFile(path, "id", "text", "instruction", "source_audio", "prompt_audio")
        self.metadata_columns: set[str] = set()  # filled by `check_rows`

    def iterate_items(self, indices: range) -> Iterator[BatchItem]:
        return (self._build_item(row, index) for index, row in enumerate(self.file.rows()) if index in indices)

    def iterate_ids(self, indices: range) -> Iterator[str]:
        item_ids = (_get_id(row, index) for index, row in enumerate(self.file.rows()) if index in indices)
        return (item_id for item_id in item_ids if item_id is not None)

    def check_rows(self, audio_directory: PathLike) -> int:
        """Count the rows, refusing ids that collide, leave `audio_directory`, or name a file that a row reads."""
        lines_by_id: dict[str, int] = {}
        lines_by_input: dict[str, int] = {}
        error_messages, row_count, directory = [], 0, resolve_path(audio_directory) + "/"
        for row in self.file.rows():
            row_count += 1
            for path in self._resolve_paths({**self.defaults, **row.fields}).values():
                if (resolved_path := resolve_path(path)).startswith(directory) and resolved_path.endswith(".wav"):
                    lines_by_input[_get_file_key(resolved_path[len(directory) : -len(".wav")])] = row.line
            if len(self.metadata_columns) < _MAX_LISTED_COLUMNS:
                self.metadata_columns |= self._separate_fields(row)[2].keys()
            if (item_id := _get_id(row, row_count - 1)) is None:
                continue
            if is_remote(directory) and re.search(r"[*?[]", directory + item_id):
                error_messages.append(
                    f"line {row.line}: a bucket would read the *, ? or [ in {directory + item_id!r} as a pattern"
                )
            elif error_message := _get_id_error(item_id):
                error_messages.append(f"line {row.line}: id {item_id!r:.80} {error_message}")
            elif (first_line := lines_by_id.setdefault(_get_file_key(item_id), row.line)) != row.line:
                error_messages.append(f"line {row.line}: duplicate id {item_id!r}, first on line {first_line}")
        for key in lines_by_input.keys() & lines_by_id.keys():
            error_messages.append(
                f"line {lines_by_id[key]} would overwrite the audio that line {lines_by_input[key]} reads"
            )
        if error_messages:
            suffix = (
                f"; and {len(error_messages) - _MAX_REPORTED_ERROR_COUNT} more"
                if len(error_messages) > _MAX_REPORTED_ERROR_COUNT
                else ""
            )
            raise InputError(f"{self.path}: {'; '.join(error_messages[:_MAX_REPORTED_ERROR_COUNT])}{suffix}")
        if not row_count:
            raise InputError(f"{self.path} has no rows")
        return row_count

    def _resolve_paths(self, fields: Mapping[str, Any]) -> dict[str, str]:
        return {name: self.file.resolve(fields[name]) for name in PATH_FIELDS if isinstance(fields.get(name), str)}

    def _separate_fields(self, row: Row) -> tuple[type[Request], dict[str, Any], dict[str, Any]]:
        request_type = _infer_request_type(row.fields) or _infer_request_type(self.defaults) or Speak
        options, metadata = separate_metadata(
            {key: value for key, value in row.fields.items() if key != "id"}, request_type
        )
        return request_type, {key: _restore_value_type(key, value) for key, value in options.items()}, metadata

    def _build_item(self, row: Row, index: int) -> BatchItem:
        item_id, (request_type, options, metadata) = _get_id(row, index), self._separate_fields(row)
        if row.error_message or item_id is None:
            return BatchItem(
                row.line, item_id, options, None, row.error_message or "the id must be text or a number", metadata
            )
        defaults = _select_known_fields(self.defaults, request_type)
        if "prompt_audio" in options:
            defaults.pop("prompt_text", None)  # it is the transcript of another recording
        seed = int.from_bytes(hashlib.sha256(f"{self.seed}:{item_id}".encode()).digest()[:6])
        fields: dict[str, Any] = defaults | {"seed": seed} | options
        try:
            check_metadata(metadata)
            for key in PATH_FIELDS:
                if not isinstance(fields.get(key, ""), str):
                    raise InputError(f"{key} must be a path, not {type(fields[key]).__name__}")
            request = request_type(**{**fields, **self._resolve_paths(fields)})
        except InputError as error:
            return BatchItem(row.line, item_id, fields, None, str(error), metadata)
        checked = {key: value if key in PATH_FIELDS else getattr(request, key) for key, value in fields.items()}
        ordered = {key: checked[key] for key in request_type.model_fields if key in checked}
        return BatchItem(row.line, item_id, ordered, request, metadata=metadata)


def _select_known_fields(fields: Mapping[str, Any], request_type: type[Request]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key in request_type.model_fields}


def _infer_request_type(fields: Mapping[str, Any]) -> type[Request] | None:
    if "instruction" in fields or "source_audio" in fields:
        return Edit
    return Speak if "text" in fields else None


def _restore_value_type(key: str, value: Any) -> Any:
    """Undo what spreadsheets do to numbers: a decimal comma, or a text that became a number."""
    if key.endswith("_scale") and isinstance(value, str) and re.fullmatch(r"\d+,\d{1,2}", value):
        return value.replace(",", ".")
    return str(value) if key.endswith("text") and type(value) in (int, float) else value


def _get_id(row: Row, index: int) -> str | None:
    """By default the row's number, from 1."""
    value = row.fields.get("id", None if row.error_message else index + 1)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip() if type(value) in (str, int, float) else None


def _get_id_error(item_id: str) -> str | None:
    parts = item_id.split("/")
    if any(part in ("", ".", "..") for part in parts) or "\\" in item_id or re.match("[A-Za-z]:", item_id):
        return "would leave the output directory"
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in item_id):
        return "holds a control character"
    if len(item_id.encode()) > _MAX_ID_BYTES:
        return f"is longer than {_MAX_ID_BYTES} bytes"
    return "has a directory that ends in .wav" if any(part.lower().endswith(".wav") for part in parts[:-1]) else None


def _get_file_key(item_id: str) -> str:
    """Names with one key are one file on macOS and Windows."""
    return unicodedata.normalize("NFC", item_id).casefold()
