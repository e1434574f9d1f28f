"""Imports the Parquet files of the authors' pair pipeline."""

import base64
import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dotsjax.data.importers.base import DeferredRow, RawExample, extract_scores
from dotsjax.data.records import ExampleTexts
from dotsjax.data.utterance_rows import (
    SplitKey,
)
from dotsjax.errors import InputError, format_error
from dotsjax.storage.paths import PathLike, as_path
from dotsjax.text.instruction import Instruction

_SIDES = ("src", "tgt")
_PARQUET_COLUMNS = ["audio_id", "audios", "instructions", "eval_results", "pair_metadata"]


class PairParquetImporter:
    """One file of the authors' pair pipeline, which stores both directions of every pair."""

    def __init__(self, path: PathLike) -> None:
        self.name = os.fspath(path)
        self._error_message = ""
        try:
            with as_path(path).open("rb") as stream:
                footer = pq.read_metadata(stream)
        except FileNotFoundError as error:
            raise InputError(f"cannot read {path}: no such file") from error
        except (pa.ArrowInvalid, OSError) as error:  # one bad file among thousands counts as one bad row
            self._error_message, self.row_count, self.digest = format_error(error), 1, "unreadable"
            return
        if missing := [name for name in ("audios", "instructions") if name not in footer.schema.names]:
            raise InputError(f"{path} is not from the pair pipeline: it lacks the column {missing[0]!r}")
        self._columns = [name for name in _PARQUET_COLUMNS if name in footer.schema.names]
        self._starts = np.cumsum([0, *(footer.row_group(i).num_rows for i in range(footer.num_row_groups))])
        self.row_count, self.digest = footer.num_rows, hashlib.sha256(repr(footer.to_dict()).encode()).hexdigest()

    def iterate_chunks(self, size: int) -> Iterator[Iterator[DeferredRow]]:
        return (
            self._iterate_rows(first, min(first + size, self.row_count)) for first in range(0, self.row_count, size)
        )

    def _iterate_rows(self, first: int, end: int) -> Iterator[DeferredRow]:
        row_index, error_message = first, self._error_message
        try:
            for row in () if error_message else self._read_rows(first, end):
                row_index += 1
                yield f"{self.name}, row {row_index}", partial(_build_example, row)
        except (pa.ArrowInvalid, OSError) as error:
            error_message = format_error(error)
        for unread in range(row_index, end):
            yield f"{self.name}, row {unread + 1}", partial(_raise_input_error, f"unreadable Parquet: {error_message}")

    def _read_rows(self, first: int, end: int) -> Iterator[dict[str, Any]]:
        low, high = np.searchsorted(self._starts, [first, end - 1], side="right") - 1
        with as_path(self.name).open("rb") as stream:
            file = pq.ParquetFile(stream, buffer_size=1 << 22)
            batches = file.iter_batches(16, row_groups=range(low, high + 1), columns=self._columns)
            rows = (batch.slice(index, 1) for batch in batches for index in range(len(batch)))
            for row in itertools.islice(rows, first - self._starts[low], end - self._starts[low]):
                yield row.to_pylist()[0]


def _raise_input_error(message: str) -> RawExample:
    raise InputError(message)


def _build_example(row: Mapping[str, Any]) -> RawExample:
    try:
        audios, instructions, results, metadata = (json.loads(row.get(name) or "{}") for name in _PARQUET_COLUMNS[1:])
        recordings = [base64.b64decode(audios[side]) for side in _SIDES]
        instruction = Instruction.parse(instructions["st"])
        name, scores = str(row.get("audio_id") or instruction.source_text), extract_scores(results or {})
        group = str((metadata or {}).get("sample_id") or name.partition("--")[0])
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"not a row of the pair pipeline: {format_error(error)[:200]}") from error
    # Short names for the usual filters, each by the worse side.
    for short_name, aggregate, keys in (
        ("wer", max, [f"{side}.wer.error_rate" for side in _SIDES]),
        ("utmos", min, [f"{side}.utmos.score" for side in _SIDES]),
        ("similarity", min, ["spk_sim.similarity"]),
    ):
        if values := [scores[key] for key in keys if key in scores]:
            scores[short_name] = aggregate(values)
    return RawExample(name, [SplitKey(group)], instruction.family, recordings, ExampleTexts.of(instruction), scores)
