"""The `batch` job. An item is a manifest row, and its output is the row's result."""

import collections
import contextlib
import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from dotsjax.audio.output import choose_output_format
from dotsjax.batch import dotebench
from dotsjax.batch.fingerprint import ItemDigests, compute_item_digests
from dotsjax.batch.items import BatchItem, BatchManifest
from dotsjax.batch.output_directory import BATCH_LAYOUT, BatchOutputDirectory
from dotsjax.errors import InputError
from dotsjax.inference.requests import Request
from dotsjax.inference.result import Result
from dotsjax.jobs.runner import Job, JobStats, ProgressCallback, ProgressTracker, get_host_indices, run_job
from dotsjax.storage.checksums import compute_sha256
from dotsjax.storage.json_files import encode_json_line
from dotsjax.storage.paths import PathLike, as_path, is_remote, resolve_path
from dotsjax.threads import map_ahead

if TYPE_CHECKING:
    from dotsjax.inference.model import Model

# A bucket has a high latency; a local disk gains nothing from many threads.
_LOCAL_THREAD_COUNT, _BUCKET_THREAD_COUNT = 2, 16
_MAX_ERROR_MESSAGE_COUNT = 20


class BatchJob(Job[BatchItem, Result]):
    partition = "strided"

    def __init__(
        self,
        manifest: BatchManifest,
        output_directory: PathLike,
        *,
        subtype: str | None = None,
        host_index: int = 0,
        host_count: int = 1,
    ) -> None:
        """Checks all that can be checked without the model."""
        self._manifest, self._subtype = manifest, (subtype or "PCM_16").upper()
        self._host_index, self._host_count = host_index, host_count
        self.output_directory = directory = as_path(output_directory)
        self.files = BatchOutputDirectory(directory, host_index, host_count)
        choose_output_format(directory / "audio/item.wav", self._subtype)
        if resolve_path(manifest.path) == resolve_path(self.files.results):
            raise InputError(f"{manifest.path} would be overwritten by the results; copy it elsewhere first")
        self.item_count = manifest.check_rows(directory / "audio")
        settings = manifest.file.digest(), manifest.defaults, manifest.seed, self._subtype, host_count
        self.lock_name = hashlib.sha256(encode_json_line(settings)).hexdigest()[:16]
        self.io_thread_count = (
            _BUCKET_THREAD_COUNT if is_remote(directory) or is_remote(manifest.path) else _LOCAL_THREAD_COUNT
        )
        self._indices = get_host_indices(self.item_count, self.partition, host_index, host_count)
        self._dotebench = manifest.file if isinstance(manifest.file, dotebench.DoteBenchManifest) else None
        self._hash_file = functools.lru_cache(maxsize=1024)(compute_sha256)
        self._pending_digests: dict[str | None, ItemDigests] = {}
        # Of this host's rows, once the job has run: the first few errors, and the outputs that a length limit ended.
        self.error_messages: list[str] = []
        self.truncated_count = 0

    def run(
        self,
        load_model: Callable[[], "Model"],
        slot_count: int | None = None,
        on_progress: ProgressCallback | None = None,
    ) -> JobStats:
        self._load_model, self._slot_count = load_model, slot_count
        return run_job(self, host_index=self._host_index, host_count=self._host_count, on_progress=on_progress)

    def check_ownership(self) -> None:
        BATCH_LAYOUT.check_ownership(self.output_directory)
        if self._dotebench:
            dotebench.LAYOUT.check_ownership(self.output_directory)
        if (self.output_directory / "audio").exists():
            with ThreadPoolExecutor(self.io_thread_count) as executor:
                item_ids = self._manifest.iterate_ids(self._indices)
                collections.deque(map_ahead(executor, self.files.check_audio_ownership, item_ids), maxlen=0)

    def initialize_output(self) -> None:
        self._model = model = self._load_model()
        self._settings = {
            "model": model.checkpoint.get_model_digest(),
            "precision": model.precision,
            "subtype": self._subtype,
        }
        self._config_digest = model.checkpoint.get_config_digest()
        # A symlink is not followed, since the rows' paths are relative to the link's directory.
        path = as_path(self._manifest.path)
        metadata = {"manifest": os.fspath(as_path(resolve_path(path.parent)) / path.name), **self._settings}
        self.files.initialize(metadata, self.lock_name + self._config_digest)
        for name in dotebench.LAYOUT.files if self._dotebench else ():  # they describe audio that may now change
            (self.output_directory / name).unlink(missing_ok=True)

    def iterate_items(self, indices: range) -> Iterator[BatchItem]:
        return self._manifest.iterate_items(indices)

    def is_complete(self, item: BatchItem) -> bool:
        if item.id is None or item.request is None:
            if item.id is not None:
                self.files.supersede_output(item.id)
            return False
        digests = compute_item_digests(item.request, self._settings, self._config_digest, self._hash_file)
        if not (is_restored := self.files.restore_output(item.id, digests)):
            self._pending_digests[item.id] = digests
        return is_restored

    def process_items(
        self, items: Iterator[BatchItem], progress: ProgressTracker
    ) -> Generator[tuple[BatchItem, Result], None, None]:
        running_items, result_indices = dict[int, BatchItem](), itertools.count()

        def iterate_requests() -> Iterator[Request]:
            for item in items:
                if item.request is None:
                    progress.add(failed=1)
                else:
                    running_items[next(result_indices)] = item
                    yield item.request

        if (first_request := next(requests := iterate_requests(), None)) is None:
            return  # only invalid rows, so the weights are never read
        results = self._model.generate(
            itertools.chain([first_request], requests),
            ordered=False,
            slots=self._slot_count,
            progress=lambda seconds: progress.add(audio_seconds=seconds),
            read_ahead=True,
        )
        with contextlib.closing(results):
            for result in results:
                yield running_items.pop(result.index), result
                progress.add(generated=result.error is None, failed=result.error is not None)

    def write_output(self, item: BatchItem, output: Result) -> None:
        assert item.id is not None
        self.files.write_result(item.id, self._pending_digests.pop(item.id), output, self._subtype)

    def merge_outputs(self, executor: Executor) -> bool:
        rows = map_ahead(executor, self._build_result_row, self.iterate_items(self._indices))
        if (is_merged := self.files.merge_results(self._summarize_rows(rows))) and self._dotebench:
            self._dotebench.write_outputs(self.output_directory)
        return is_merged

    def _build_result_row(self, item: BatchItem) -> dict[str, Any]:
        failure = {"status": "failed", "stop_reason": "error", "duration": 0.0, "error": item.error_message}
        record = self.files.read_item_record(item.id) if item.id and item.request else failure
        outcome = {key: record[key] for key in failure}
        if outcome["error"]:
            outcome["error"] = f"line {item.line}: {outcome['error']}"
        location = {"line": item.line, "audio": None if outcome["error"] else f"audio/{item.id}.wav"}
        return {"id": item.id} | item.fields | item.metadata | outcome | location

    def _summarize_rows(self, rows: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for row in rows:
            if row["error"] and len(self.error_messages) < _MAX_ERROR_MESSAGE_COUNT:
                self.error_messages.append(row["error"])
            self.truncated_count += row["status"] == "ok" and row["stop_reason"] == "length"
            yield row
