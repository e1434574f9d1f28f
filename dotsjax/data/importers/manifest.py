"""Imports utterances and edit pairs from a manifest."""

import array
import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterator
from functools import partial

import numpy as np

from dotsjax.data.importers.base import DeferredRow, RawExample, extract_scores
from dotsjax.data.records import SPEECH, ExampleTexts
from dotsjax.data.utterance_rows import (
    HELD_OUT,
    TRAINING,
    SplitKey,
    get_segment,
    get_split_key,
    get_utterance_id,
    parse_split,
)
from dotsjax.errors import InputError
from dotsjax.jobs.manifest import ManifestFile, Row
from dotsjax.storage.paths import PathLike
from dotsjax.text.instruction import Instruction


class ManifestImporter:
    """Rows of `audio` and `text`, or of `source_audio`, `target_audio` and `instruction`."""

    def __init__(self, path: PathLike) -> None:
        self.name, self.file = os.fspath(path), ManifestFile(path, "audio", "source_audio")
        self.digest = self.file.digest()
        self.has_utterances = self.has_ungrouped_pairs = False
        self.groups_by_split = {HELD_OUT: array.array("q"), TRAINING: array.array("q")}  # hashed
        # Hashes are enough to tell whether a pair's other direction is stored, and how often a recording is used.
        table = np.fromiter(map(self._index_row, self.file.rows()), np.dtype((np.int64, 3)))
        self._pairs, self._paths, self.row_count = np.sort(table[:, 0]), np.sort(table[:, 1:], axis=None), len(table)

    def _index_row(self, row: Row) -> tuple[int, ...]:
        self.has_utterances |= not is_pair_row(row)
        self.has_ungrouped_pairs |= is_pair_row(row) and "group" not in row.fields
        if "split" in row.fields and ("group" in row.fields or not is_pair_row(row)):
            with contextlib.suppress(InputError):  # the row is reported when its shard is written
                if split := parse_split(row.text("split")):
                    self.groups_by_split[split].append(hash_texts(row.text("group", "") or get_split_key(row).group))
        return hash_texts(*(paths := _get_pair_paths(row))), *map(hash_texts, paths)

    def iterate_chunks(self, size: int) -> Iterator[Iterator[DeferredRow]]:
        for chunk in itertools.batched(self.file.rows(), size):
            yield ((f"{self.name}, line {row.line}", partial(self._build_example, row)) for row in chunk)

    def _build_example(self, row: Row) -> RawExample:
        keys = ("source_audio", "target_audio") if is_pair_row(row) else ("audio",)
        recordings = [self.file.locate(row.text(key)) for key in keys]
        name, scores = get_utterance_id(row, keys[-1]), extract_scores(row.fields)
        if not is_pair_row(row):
            texts, family = ExampleTexts("", "", row.text("text")), row.text("family", SPEECH).lower()
            return RawExample(name, [get_split_key(row)], family, recordings, texts, scores, segment=get_segment(row))
        if "offset" in row.fields:
            raise InputError("offset selects a segment of an utterance's audio; a pair's recordings are whole files")
        instruction = Instruction.parse(row.text("instruction"))
        texts = ExampleTexts.of(instruction, row.text("source_text", ""), row.text("target_text", ""))
        # By default the edits of one recording are a group.
        group = row.text(
            "group", max(_get_pair_paths(row), key=lambda path: (count_occurrences(self._paths, path), path))
        )
        return RawExample(
            name,
            [SplitKey(group, parse_split(row.text("split", ""))), *_get_donor_keys(row)],
            row.text("family", instruction.family).lower(),
            recordings,
            texts,
            scores,
            needs_reverse=not count_occurrences(self._pairs, *_get_pair_paths(row)[::-1]),
            has_group="group" in row.fields or "split" in row.fields,
        )


def is_pair_row(row: Row) -> bool:
    return "source_audio" in row.fields or "instruction" in row.fields


def _get_donor_keys(row: Row) -> list[SplitKey]:
    try:
        return [
            SplitKey(str(key["group"]), parse_split(key["split"] or "")) for key in row.fields.get("donor_groups", [])
        ]
    except (AttributeError, LookupError, TypeError):
        raise InputError("donor_groups must be a list of objects with a group and a split") from None


def _get_pair_paths(row: Row) -> tuple[str, str]:
    source, target = (os.path.normpath(str(row.fields.get(key, ""))) for key in ("source_audio", "target_audio"))
    return source, target


def hash_texts(*texts: str) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(texts).encode(), digest_size=8).digest(), signed=True)


def count_occurrences(sorted_hashes: np.ndarray, *texts: str) -> int:
    return int(sorted_hashes.searchsorted(key := hash_texts(*texts), side="right") - sorted_hashes.searchsorted(key))
