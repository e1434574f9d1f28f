"""A job's output directory. Nothing in it is ever appended to, so it may be a bucket."""

import contextlib
import hashlib
import heapq
import json
import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from dotsjax.audio.output import encode_audio
from dotsjax.batch.fingerprint import ItemDigests
from dotsjax.errors import InputError
from dotsjax.inference.result import Result
from dotsjax.storage.atomic import write_atomically
from dotsjax.storage.checksums import compute_content_checksum
from dotsjax.storage.json_files import encode_json_line, read_json_object, read_record
from dotsjax.storage.ownership import OutputLayout, make_key_signature, make_ownership_error
from dotsjax.storage.paths import PathLike, as_path, is_occupied, make_directory
from dotsjax.storage.records import get_batch_record_path

FORMAT_VERSION = 1
BATCH_LAYOUT = OutputLayout(
    "batch",
    markers={"job.json": make_key_signature("format_version", "manifest", "model", "subtype")},
    files={"results.jsonl": make_key_signature("id", "status", "stop_reason", "line")},
)
_RECORD_KEYS = "fingerprint", "status", "stop_reason", "duration", "error", "bytes"
_HOST_FILE_NAME = re.compile(r"[0-9a-f]{16}\.\d+\.jsonl")


def _get_version(fingerprint: str, config_digest: str | None) -> str:
    """The suffix of a superseded file's name; the current file has none."""
    digest = hashlib.sha256((fingerprint + config_digest).encode()).hexdigest() if config_digest else fingerprint
    return f".{digest[:8]}"


def _is_intact(record: Mapping[str, Any], content: bytes) -> bool:
    if "checksum" in record:
        return record["checksum"] == compute_content_checksum(content)
    return record.get("bytes") == len(content) and content.startswith(b"RIFF")


class BatchOutputDirectory:
    """An item is finished when its record holds its digests and the checksum of its audio.

    The record is written first, so a file in `audio/` that has no record is not this job's.
    """

    def __init__(self, path: PathLike, host_index: int, host_count: int) -> None:
        self.path, self._job_digest, self._host_index, self._host_count = as_path(path), "", host_index, host_count
        self.results = self.path / "results.jsonl"
        self._scratch_directory = self.path / "partial" / str(host_index)

    def check_audio_ownership(self, item_id: str) -> None:
        if is_occupied(audio := self._get_audio_file(item_id)):
            has_record = (
                get_batch_record_path(self.path, item_id).exists()
                and self.read_item_record(item_id).get("status") != "failed"
            )
            if not has_record and is_occupied(audio):  # a live job may have superseded it meanwhile
                raise make_ownership_error(audio, "batch")

    def initialize(self, metadata: Mapping[str, Any], job_name: str) -> None:
        """Call with the directory's lock held. Only hosts with the same `job_name` and model merge their results."""
        identity = [job_name, metadata.get("model"), metadata.get("precision")]
        self._job_digest, metadata_file = (
            hashlib.sha256(encode_json_line(identity)).hexdigest()[:16],
            self.path / "job.json",
        )
        if (stored := read_json_object(metadata_file)) and (version := stored.get("format_version")) != FORMAT_VERSION:
            raise InputError(
                f"{metadata_file} has format version {version}; this dotsjax reads version {FORMAT_VERSION}"
            )
        for directory in (self._scratch_directory, self.path / "records", self.path / "hosts"):
            make_directory(directory)
        for partial_file in self._scratch_directory.glob(f".{'[0-9a-f]' * 32}.partial"):
            partial_file.unlink()
        for file in self.path.glob("hosts/*.jsonl"):
            is_outdated = not file.name.startswith(self._job_digest) or file == self._get_host_file(self._host_index)
            if is_outdated and _HOST_FILE_NAME.fullmatch(file.name):
                file.unlink(missing_ok=True)
        write_atomically(
            metadata_file, encode_json_line({"format_version": FORMAT_VERSION, **metadata}), self._scratch_directory
        )

    def read_item_record(self, item_id: str, version: str = "") -> dict[str, Any]:
        return read_record(get_batch_record_path(self.path, item_id, version), _RECORD_KEYS) or {}

    def restore_output(self, item_id: str, digests: ItemDigests) -> bool:
        """Whether the item is finished, moving its audio back if it was superseded."""
        for version in ("", _get_version(digests.fingerprint, digests.config), _get_version(digests.fingerprint, None)):
            record, audio = self.read_item_record(item_id, version), self._get_audio_file(item_id, version)
            is_current = record.get("fingerprint") == digests.fingerprint and record["status"] == "ok"
            if not (is_current and record.get("config", digests.config) == digests.config and audio.exists()):
                continue
            if not _is_intact(record, content := audio.read_bytes()):
                continue
            completed = record | _describe_output(digests, content)  # the first release recorded less
            if version:
                self.supersede_output(item_id)
                self._move_output(item_id, version, "", completed, content)
            elif completed != record:
                self._write_output(item_id, "", completed, b"")
            return True
        return False

    def write_result(self, item_id: str, digests: ItemDigests, result: Result, subtype: str | None) -> None:
        content = b"" if result.error else encode_audio(result.audio, result.sample_rate, "WAV", subtype)
        self.supersede_output(item_id)
        record = {
            "id": item_id,
            "fingerprint": digests.fingerprint,
            "status": result.status,
            "stop_reason": result.stop_reason,
            "duration": result.duration,
            "error": result.error and str(result.error),
        }
        self._write_output(item_id, "", record | _describe_output(digests, content), content)

    def supersede_output(self, item_id: str) -> None:
        """Move audio that no longer matches its row to `superseded/`, from where a later run can restore it."""
        if not is_occupied(audio := self._get_audio_file(item_id)):
            return
        self.check_audio_ownership(item_id)
        record, content = self.read_item_record(item_id), audio.read_bytes()
        self.results.unlink(missing_ok=True)  # it describes the old audio
        # A changed file may hold the user's work, so it gets a name that no later output takes.
        fingerprint = record["fingerprint"] if _is_intact(record, content) else uuid.uuid4().hex
        self._move_output(item_id, "", _get_version(fingerprint, record.get("config")), record, content)

    def _write_output(self, item_id: str, version: str, record: Mapping[str, Any], content: bytes) -> None:
        write_atomically(
            get_batch_record_path(self.path, item_id, version), encode_json_line(record), self._scratch_directory
        )
        if content:
            make_directory((audio := self._get_audio_file(item_id, version)).parent)
            write_atomically(audio, content, self._scratch_directory)

    def _move_output(
        self, item_id: str, old_version: str, new_version: str, record: Mapping[str, Any], content: bytes
    ) -> None:
        self._write_output(item_id, new_version, record, content)
        self._get_audio_file(item_id, old_version).unlink()
        get_batch_record_path(self.path, item_id, old_version).unlink(missing_ok=True)

    def merge_results(self, rows: Iterable[Mapping[str, Any]]) -> bool:
        """Write this host's results. The last host to do so merges them all, and gets True."""
        write_atomically(self._get_host_file(self._host_index), map(encode_json_line, rows), self._scratch_directory)
        files = [self._get_host_file(host_index) for host_index in range(self._host_count)]
        if not all(file.exists() for file in files):
            return False
        with contextlib.ExitStack() as stack:
            host_rows = [stack.enter_context(file.open("rb")) for file in files]
            merged = heapq.merge(*host_rows, key=lambda row: json.loads(row)["line"])
            write_atomically(self.results, merged, self._scratch_directory)
        return True

    def _get_host_file(self, host_index: int) -> epath.Path:
        return self.path / "hosts" / f"{self._job_digest}.{host_index}.jsonl"

    def _get_audio_file(self, item_id: str, version: str = "") -> epath.Path:
        return self.path / f"{'superseded' if version else 'audio'}/{item_id}{version}.wav"


def _describe_output(digests: ItemDigests, content: bytes) -> dict[str, Any]:
    checksum = compute_content_checksum(content)
    return {"bytes": len(content), "checksum": checksum, "config": digests.config, "inputs": digests.inputs}
