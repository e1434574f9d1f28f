"""The `prepare` job. An item is a shard, and its output is the shard's summary."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple

from dotsjax.checkpoint.base import Checkpoint
from dotsjax.checkpoint.fingerprint import are_fingerprints_equal, fingerprint
from dotsjax.data import records
from dotsjax.data.importers.base import CorpusImporter, DeferredRow
from dotsjax.data.importers.detection import open_importers
from dotsjax.data.importers.manifest import ManifestImporter
from dotsjax.data.records import ShardFiles
from dotsjax.errors import InputError, format_suggestion
from dotsjax.jobs.runner import Job, JobStats, ProgressCallback, ProgressTracker, run_job
from dotsjax.prepare.config import PrepareConfig
from dotsjax.prepare.encoder_pool import EncoderPool
from dotsjax.prepare.noise_files import hash_noise_names, list_noise_files, select_recorded_noise
from dotsjax.prepare.shard_status import InputChecker, Summary, is_shard_intact
from dotsjax.prepare.shard_writer import ShardWriter
from dotsjax.prepare.splits import SplitAssigner
from dotsjax.prepare.summary import combine_summaries, get_input_error, is_mostly_invalid
from dotsjax.runtime.compilation import TimingStats
from dotsjax.storage.atomic import write_atomically
from dotsjax.storage.checksums import compute_file_checksum
from dotsjax.storage.json_files import read_json_object, read_record, write_or_check_metadata
from dotsjax.storage.ownership import ANY_CONTENT, OutputLayout, make_key_signature
from dotsjax.storage.paths import PathLike, as_path, make_directory
from dotsjax.threads import map_ahead, map_unordered

_METADATA_FILE, _SKIPPED_FILE = "preparing.json", "skipped.jsonl"
_SHARD_KEYS = "key", "rows", "examples", "patches", "longest", "digest", "skipped"
_LAYOUT = OutputLayout(
    "prepare",
    markers={_METADATA_FILE: make_key_signature("format_version", "inputs", "vae", "patch_samples")},
    files={
        records.SUMMARY: ANY_CONTENT,
        _SKIPPED_FILE: make_key_signature("row", "cause", "message"),
        f"shards/{'[0-9]' * 6}.*": ANY_CONTENT,
    },
)
# After an input was refused, the directory has no marker, so that the corrected command can continue there.
_REFUSED_LAYOUT = dataclasses.replace(_LAYOUT, markers={"shards/000000.json": make_key_signature("rows", "patches")})


class _ShardRange(NamedTuple):
    input_path: str  # as the user named it
    row_count: int
    rows_key: str


@dataclasses.dataclass
class _Shard:
    index: int
    importer: CorpusImporter
    rows: Iterable[DeferredRow]
    previous_summary: Summary | None = None  # set if only the shard's data files are damaged


class PrepareJob(Job[_Shard, Summary]):
    partition = "strided"
    io_thread_count = 32

    def __init__(
        self,
        inputs: Sequence[PathLike],
        output_directory: PathLike,
        config: PrepareConfig | None = None,
        *,
        noise: PathLike | None = None,
        host_index: int = 0,
        host_count: int = 1,
    ) -> None:
        """Checks the inputs, and writes nothing."""
        self.output_directory, self._config = as_path(output_directory), config or PrepareConfig()
        self._host_index, self._host_count, self.timing_stats = host_index, host_count, TimingStats()
        self._importers: list[CorpusImporter] = []
        self._shard_ranges: list[_ShardRange] = []
        for path in (os.fspath(path) for path in inputs):
            self._importers += (importers := open_importers(path))
            if not any(importer.row_count for importer in importers):
                raise InputError(f"{path} has no rows")
            self._shard_ranges += (
                _ShardRange(
                    path, min(self._config.shard_rows, importer.row_count - start), f"{importer.digest}:{start}"
                )
                for importer in importers
                for start in range(0, importer.row_count, self._config.shard_rows)
            )
        if score_names := {*self._config.at_least, *self._config.at_most}:
            _check_score_names(self._importers, score_names)
        self._noise_files: Sequence[str] = list_noise_files(noise) if noise is not None else []
        self._inputs_digest = hashlib.sha256(ascii([i.digest for i in self._importers]).encode()).hexdigest()
        self.item_count, self.lock_name = len(self._shard_ranges), f"{self._inputs_digest[:16]}-{host_count}"
        self.summary: dict[str, Any] = {}  # of the whole directory, once it is merged

    def run(self, checkpoint: Checkpoint, on_progress: ProgressCallback | None = None) -> JobStats:
        """Encode with the VAE and the speaker encoder of `checkpoint`."""
        self._checkpoint, self._input_checker = checkpoint, InputChecker()
        return run_job(self, host_index=self._host_index, host_count=self._host_count, on_progress=on_progress)

    def count_rows(self, indices: range) -> int:
        return sum(self._shard_ranges[index].row_count for index in indices)

    def check_ownership(self) -> None:
        has_metadata = (self.output_directory / _METADATA_FILE).exists()
        (_LAYOUT if has_metadata else _REFUSED_LAYOUT).check_ownership(self.output_directory)

    def initialize_output(self) -> None:
        metadata = self._build_metadata(read_json_object(path := self.output_directory / _METADATA_FILE) or {})
        make_directory(self.output_directory / "shards")
        self._metadata = write_or_check_metadata(
            path, metadata, are_fingerprints_equal, optional_keys=["noise_checksums"]
        )
        self._metadata.pop("noise_checksums", None)
        # A shard's key omits the other inputs, so correcting one input keeps the others' shards.
        prefix = json.dumps(self._metadata | {"inputs": None})
        self._keys = [hashlib.sha256(f"{prefix}{shard.rows_key}".encode()).hexdigest() for shard in self._shard_ranges]
        self._was_merged = (self.output_directory / records.SUMMARY).exists()

    def iterate_items(self, indices: range) -> Iterator[_Shard]:
        size = self._config.shard_rows
        chunks = ((importer, rows) for importer in self._importers for rows in importer.iterate_chunks(size))
        return (_Shard(index, *chunk) for index, chunk in enumerate(chunks) if index in indices)

    def is_complete(self, item: _Shard) -> bool:
        """False if the shard is absent, damaged, or encoded from recordings that have changed."""
        # A shard of mostly invalid rows is retried, since its files may have been unreachable.
        if not (summary := self._read_summary(item.index)) or (is_mostly_invalid([summary]) and not self._was_merged):
            return False
        if isinstance(item.importer, ManifestImporter):
            item.rows = list(item.rows)
            if self._input_checker.is_shard_stale(item.rows, summary):
                return False
        item.previous_summary = summary
        return is_shard_intact(ShardFiles.of(self.output_directory, item.index), summary)

    def process_items(
        self, items: Iterator[_Shard], progress: ProgressTracker
    ) -> Generator[tuple[_Shard, Summary], None, None]:
        (self.output_directory / records.SUMMARY).unlink(missing_ok=True)
        encoders, stop_event = EncoderPool(self._checkpoint, self.timing_stats), threading.Event()
        splits = SplitAssigner(self._importers, self._config.held_out, self._config.seed)
        writer = ShardWriter(self._checkpoint, self._config, self._noise_files, splits, stop_event)

        def report_batch(row_count: int, seconds: float) -> None:
            progress.add(generated=row_count, audio_seconds=seconds)

        def encode_shard(shard: _Shard) -> tuple[_Shard, Summary]:
            (files := ShardFiles.of(self.output_directory, shard.index)).summary.unlink(missing_ok=True)
            with encoders.acquire_encoder() as encoder:
                return shard, writer.write_shard(iter(shard.rows), files, encoder, report_batch)

        with ThreadPoolExecutor(encoders.capacity) as executor:
            try:
                yield from map_unordered(executor, encode_shard, items, encoders.capacity)
            finally:
                stop_event.set()

    def write_output(self, item: _Shard, output: Summary) -> None:
        summary = {**output, "key": self._keys[item.index]}
        # The index's bytes depend on the Parquet library's version, and a run resumes only on the same digest.
        previous = item.previous_summary or {}
        if previous and all(previous[key] == summary[key] for key in ("examples", "patches")):
            summary["digest"] = previous["digest"]
        write_atomically(ShardFiles.of(self.output_directory, item.index).summary, json.dumps(summary).encode())

    def merge_outputs(self, executor: Executor) -> bool:
        # Without the recordings' checksums, which would take most of the memory.
        stored_summaries = map_ahead(executor, self._read_summary, range(self.item_count))
        summaries: list[Summary] = [{**summary, "audio": None} for summary in stored_summaries if summary]
        if len(summaries) < self.item_count:
            return False
        skipped_rows = (json.dumps(row).encode() + b"\n" for summary in summaries for row in summary["skipped"])
        write_atomically(skipped_file := self.output_directory / _SKIPPED_FILE, skipped_rows)
        summaries_by_input = collections.defaultdict(list)
        for shard_range, summary in zip(self._shard_ranges, summaries, strict=True):
            summaries_by_input[shard_range.input_path].append(summary)
        for path, input_summaries in summaries_by_input.items():
            if error_message := get_input_error(path, input_summaries):
                (self.output_directory / _METADATA_FILE).unlink(missing_ok=True)  # see `_REFUSED_LAYOUT`
                raise InputError(f"{error_message} (see {skipped_file})")
        self.summary = self._metadata | combine_summaries(summaries, self._checkpoint.config.patch_seconds)
        write_atomically(self.output_directory / records.SUMMARY, json.dumps(self.summary).encode())
        return True

    def _build_metadata(self, stored: dict[str, Any]) -> dict[str, Any]:
        self._noise_files = select_recorded_noise(self._noise_files, stored.get("noise"))
        stored_checksums = itertools.chain(stored.get("noise_checksums", ()), itertools.repeat(None))
        with ThreadPoolExecutor(self.io_thread_count) as executor:
            checksums = executor.map(
                lambda f, like: compute_file_checksum(f, like=like), self._noise_files, stored_checksums
            )
        return {
            "format_version": records.FORMAT_VERSION,
            "inputs": self._inputs_digest,
            "noise": hash_noise_names(self._noise_files),
            "vae": fingerprint(self._checkpoint, "encoder"),
            "speaker_encoder": fingerprint(self._checkpoint, "speaker"),
            "tokenizer": self._checkpoint.tokenizer.digest,
            "patch_samples": self._checkpoint.config.patch_samples,
            **self._config.to_json(),
            "noise_checksums": list(checksums),
        }

    def _read_summary(self, index: int) -> dict[str, Any] | None:
        summary = read_record(ShardFiles.of(self.output_directory, index).summary, _SHARD_KEYS)
        return summary if summary and summary["key"] == self._keys[index] else None


def _check_score_names(importers: Sequence[CorpusImporter], names: set[str]) -> None:
    """A filter on a mistyped name would keep every row. The search ends at the first rows that have the scores."""
    seen_names: set[str] = set()
    for _, parse_row in (row for importer in importers for rows in importer.iterate_chunks(1024) for row in rows):
        with contextlib.suppress(InputError):
            seen_names |= parse_row().scores.keys()
        if names <= seen_names:
            return
    name = min(names - seen_names)
    raise InputError(
        f"no row has a score named {name!r}" + (f"; {format_suggestion(name, seen_names)}" if seen_names else "")
    )
