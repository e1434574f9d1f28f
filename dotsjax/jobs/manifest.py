"""Reads the rows of a JSON Lines, CSV or TSV manifest, as people and spreadsheets save them."""

import csv
import gzip
import hashlib
import itertools
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dotsjax.errors import InputError
from dotsjax.storage.paths import PathLike, as_path, is_remote

_SEPARATORS = ",\t;|"
_LINES_BEFORE_HEADER = 20
_MAX_NESTING_DEPTH = 32
_CODE_FENCE = re.compile(r"```\w*\s*")  # around a table that was copied from a chat
_OFTEN_UNQUOTED_SEPARATORS = "\t|"


@dataclass(frozen=True)
class Row:
    """The non-empty fields of the row that starts on `line`, and what is wrong with its form, if anything."""

    line: int
    fields: dict[str, Any]
    error_message: str | None = None

    def text(self, key: str, default: str | None = None) -> str:
        """A field as text. Raises `InputError` if the row is malformed, or lacks it and there is no default."""
        value = self.fields.get(key, default)
        if self.error_message or type(value) not in (str, int, float):
            raise InputError(self.error_message or f"the row needs {key!r}, as text")
        if re.search("[\ud800-\udfff]", text := str(value).strip()):
            raise InputError(f"{key!r} is not valid Unicode")
        return text


def resolve(manifest: PathLike, path: str) -> str:
    """Paths are relative to their manifest."""
    return path if is_remote(path) else os.fspath(as_path(manifest).parent / os.path.expanduser(path))


class ManifestFile:
    """A private copy, so that every pass sees the same rows even if the file is edited meanwhile or is a pipe."""

    def __init__(self, path: PathLike, *key_columns: str) -> None:
        self._path, self._key_columns = path, key_columns
        self._scratch_directory = tempfile.TemporaryDirectory(prefix="dotsjax-")
        self.copy = Path(self._scratch_directory.name, "manifest")
        try:
            with as_path(path).open("rb") as original, self.copy.open("wb") as copy:
                is_compressed = os.fspath(path).lower().endswith(".gz")
                shutil.copyfileobj(gzip.GzipFile(fileobj=original) if is_compressed else original, copy)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error

    def digest(self) -> str:
        with self.copy.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def resolve(self, path: str) -> str:
        return resolve(self._path, path)

    def locate(self, path: str) -> str:
        """Like `resolve`, but also finds the reference's paths, which are relative to the working directory."""
        resolved_path = self.resolve(path)
        return (
            path
            if not is_remote(resolved_path) and not os.path.exists(resolved_path) and os.path.exists(path)
            else resolved_path
        )

    def rows(self) -> Iterator[Row]:
        """A table's header is the first line that names the most key columns; titles may precede it."""
        path = self._path
        try:
            with self.copy.open(encoding="utf-8-sig", newline="") as file:
                lines = ("\n" if _CODE_FENCE.fullmatch(line) else line for line in file)
                head = list(itertools.islice(lines, _LINES_BEFORE_HEADER))
                headers = [_parse_header(line, self._key_columns) for line in head]
                max_key_count = max((key_count for key_count, _ in headers), default=0)
                for index, (line, (key_count, separator)) in enumerate(zip(head, headers, strict=True)):
                    if re.match(r"\s*\[\s*($|\{)", line):
                        raise InputError(f"{path} is a JSON array; write JSON Lines, one object on each line")
                    if line.lstrip().startswith("{"):
                        yield from _parse_json_rows(itertools.chain(head, lines))
                        return
                    # A title such as "Text" may name as many key columns as the header under it.
                    is_title = separator not in line and _is_next_line_a_header(head[index + 1 :], self._key_columns)
                    if key_count and key_count == max_key_count and not is_title:
                        yield from _parse_table_rows(path, itertools.chain(head[index:], lines), index, separator)
                        return
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text; save it again as UTF-8 ({error.reason})") from error
        columns = " or ".join(map(repr, self._key_columns))
        raise InputError(f"{path} has neither JSON objects nor a header line with the column {columns}")


def _normalize_column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _build_row(line: int, pairs: Iterable[tuple[str, Any]]) -> Row:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if value is None or (isinstance(value, str) and not value.strip()):
            continue
        if not key:
            return Row(line, fields, f"the cell {value!r:.60} has no column name; quote text that holds the separator")
        if key in fields:
            return Row(line, fields, f"{key!r} is given twice")
        try:
            fields[key] = _convert_pairs(value, _MAX_NESTING_DEPTH)
        except RecursionError:
            return Row(line, fields, f"{key!r} is nested more than {_MAX_NESTING_DEPTH} deep")
    return Row(line, fields)


class _Pairs(list[tuple[str, Any]]):
    """A JSON object with its repeated keys."""


def _convert_pairs(value: Any, max_depth: int) -> Any:
    if not isinstance(value, list):
        return value
    if not max_depth:
        raise RecursionError
    if isinstance(value, _Pairs):
        return {key: _convert_pairs(inner, max_depth - 1) for key, inner in value}
    return [_convert_pairs(inner, max_depth - 1) for inner in value]


def _parse_json_rows(lines: Iterable[str]) -> Iterator[Row]:
    for line_number, line in enumerate(lines, start=1):
        if not (line := line.strip().removeprefix("\ufeff")):  # files joined with cat keep their marks
            continue
        try:
            # pandas writes an empty cell as NaN.
            value = json.loads(
                line, object_pairs_hook=_Pairs, parse_constant=lambda name: None if name == "NaN" else name
            )
        except (ValueError, RecursionError) as error:
            yield Row(line_number, {}, f"not valid JSON: {getattr(error, 'msg', error)}")
            continue
        is_object = isinstance(value, _Pairs)
        yield (
            _build_row(line_number, ((_normalize_column_name(k), v) for k, v in value))
            if is_object
            else Row(line_number, {}, "not a JSON object")
        )


def _parse_header(line: str, key_columns: Sequence[str]) -> tuple[int, str]:
    """The number of key columns that the line names, and its separator."""

    def count_keys(separator: str) -> int:
        return len(
            {_normalize_column_name(cell.strip().strip('"')) for cell in line.split(separator)} & set(key_columns)
        )

    separator = max(_SEPARATORS, key=count_keys)
    # With one column any separator fits, and a tab is the least likely in its cells.
    return count_keys(separator), separator if separator in line else "\t"


def _is_next_line_a_header(lines: Sequence[str], key_columns: Sequence[str]) -> bool:
    return _parse_header(next(filter(str.strip, lines), ""), key_columns)[0] > 0


def _compile_row_boundary(header_line: str, separator: str) -> re.Pattern[str]:
    """What shows that a quoted cell of several lines has absorbed other rows."""
    if separator not in header_line:
        return re.compile("")
    if separator in _OFTEN_UNQUOTED_SEPARATORS or f"{separator} " in header_line:
        return re.compile(re.escape(separator))
    return re.compile(rf"{separator}(?!\s|(?<=\d,)\d{{3}}\b)")  # prose has a space after it, except in 1,000


def _parse_table_rows(path: PathLike, lines: Iterable[str], lines_before: int, separator: str) -> Iterator[Row]:
    consumed_lines: list[str] = []

    def record_lines() -> Iterator[str]:
        for text in lines:
            consumed_lines.append(text)
            yield text

    reader = csv.reader(record_lines(), delimiter=separator, skipinitialspace=True, strict=True)
    header: list[str] = []
    advice = 'put the whole cell in quotes and double each " inside it'
    while True:
        line = lines_before + reader.line_num + 1
        consumed_lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if not header or len(consumed_lines) > 1:  # it may have absorbed other rows
                raise InputError(f"{path}, line {line}: bad quoting ({error}); {advice}") from error
            if separator not in _OFTEN_UNQUOTED_SEPARATORS:
                yield Row(line, {}, f"bad quoting ({error}); {advice}")
                continue
            cells = consumed_lines[0].split(separator)
        if not header:
            row_boundary = _compile_row_boundary(consumed_lines[0], separator)
        elif len(consumed_lines) > 1 and any(re.search("[\r\n]", cell) and row_boundary.search(cell) for cell in cells):
            raise InputError(
                f"{path}, line {line}: bad quoting (a quote runs on to line {line + len(consumed_lines) - 1}, "
                f"over what may be other rows); {advice}, or use JSON Lines for text of several lines"
            )
        names = [_normalize_column_name(cell.removeprefix("\ufeff")) for cell in cells]
        header = header or names
        if names != header and (row := _build_row(line, itertools.zip_longest(header, map(str.strip, cells)))) != Row(
            line, {}
        ):
            yield row
