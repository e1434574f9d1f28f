"""Decides whether a shard that an earlier run wrote can be kept."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from dotsjax.data import records
from dotsjax.data.importers.base import DeferredRow, RawExample
from dotsjax.data.records import ShardFiles
from dotsjax.errors import InputError
from dotsjax.storage.checksums import compute_file_checksum, has_checksum

Summary = Mapping[str, Any]


def is_shard_intact(files: ShardFiles, summary: Summary) -> bool:
    if "checksums" in summary:
        return all(map(has_checksum, files.get_data_files(), summary["checksums"]))
    # The first release recorded none, so only the files' own structure can be checked.
    if records.read_index(files.index) is None or not files.records.exists():
        return False
    with contextlib.closing(records.open_reader(files.records)) as reader:
        return reader.ok()


class InputChecker:
    """Compares the recordings that a manifest names with those that its shards were made from."""

    def __init__(self) -> None:
        self._get_checksum = functools.lru_cache(1024)(_try_checksum)

    def compute_checksums(self, example: RawExample | None) -> list[str | None]:
        return [
            self._get_checksum(path, None) for path in (example.recordings if example else ()) if isinstance(path, str)
        ]

    def is_shard_stale(self, deferred_rows: Iterable[DeferredRow], summary: Summary) -> bool:
        """False if a recording has been deleted, since rebuilding would then lose its examples."""
        examples = list(map(_try_parse_row, deferred_rows))
        if "audio" not in summary:  # the first release ignored segments and splits
            return any(
                example.has_segment_or_split() and all(self.compute_checksums(example))
                for example in examples
                if example
            )
        is_stale = False
        for example, recorded in zip(examples, summary["audio"], strict=True):
            for path, expected in zip(example.recordings if example else (), recorded, strict=False):
                actual = self._get_checksum(path, expected)
                if expected and not actual:
                    return False
                is_stale |= actual != expected
        return is_stale


def _try_checksum(path: str, like: str | None) -> str | None:
    with contextlib.suppress(OSError, ValueError):  # reading the recording reports the cause
        return compute_file_checksum(path, like=like)
    return None


def _try_parse_row(deferred_row: DeferredRow) -> RawExample | None:
    with contextlib.suppress(InputError):
        return deferred_row[1]()
    return None
