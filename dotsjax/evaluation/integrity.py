"""Checks that a case's recordings are still those that its run read and wrote."""

import functools
import os

from etils import epath

from dotsjax.audio.excerpts import read_excerpt
from dotsjax.errors import InputError
from dotsjax.evaluation.cases import Case
from dotsjax.storage.checksums import compute_sha256, has_checksum
from dotsjax.storage.json_files import read_record
from dotsjax.storage.records import get_batch_record_path, get_pair_record_path


class RecordChecker:
    """A recording for which the run recorded no checksum passes."""

    def __init__(self, run: epath.Path) -> None:
        self._run, self._hash_file = run, functools.lru_cache(1024)(compute_sha256)

    def check_output(self, case: Case) -> None:
        if case.output is None:
            return
        read_excerpt(case.output, 0.01, 0)
        record = read_record(get_batch_record_path(self._run, case.id), ["checksum"])
        expected = record["checksum"] if record else self._get_pair_checksum(case.output)
        if expected and not has_checksum(case.output, expected):
            raise InputError(f"{case.output} does not match its checksum; run its job again to regenerate it")

    def check_source(self, case: Case) -> None:
        if case.source is None:
            return
        if record := read_record(get_batch_record_path(self._run, case.id), ["inputs"]):
            expected = record["inputs"].get("source_audio") or record["inputs"].get("prompt_audio")
            is_changed = expected and self._hash_file(case.source) not in (expected, None)
        else:
            is_changed = (expected := self._get_pair_checksum(case.source)) and not has_checksum(case.source, expected)
        if is_changed:
            raise InputError(f"the source {case.source} has changed since the output was generated")

    def _get_pair_checksum(self, path: str) -> str | None:
        key, name = os.path.basename(os.path.dirname(path)), os.path.basename(path)
        record = read_record(get_pair_record_path(self._run, key), ["checksums"])
        return record["checksums"].get(f"audio/{key}/{name}") if record else None
