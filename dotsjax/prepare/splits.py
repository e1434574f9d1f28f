"""Gives a recording, and every pair that is derived from it, one split."""

import hashlib
import os
from collections.abc import Iterator, Sequence

import numpy as np

from dotsjax.data.importers.base import CorpusImporter, RawExample
from dotsjax.data.importers.manifest import ManifestImporter, count_occurrences, hash_texts, is_pair_row
from dotsjax.data.utterance_rows import HELD_OUT, TRAINING, SplitKey, get_split_key
from dotsjax.errors import InputError
from dotsjax.jobs.manifest import Row


class SplitAssigner:
    def __init__(self, importers: Sequence[CorpusImporter], held_out_fraction: float, seed: int) -> None:
        self._held_out_fraction, self._seed = held_out_fraction, seed
        manifests = [importer for importer in importers if isinstance(importer, ManifestImporter)]
        self._given_groups = {
            split: np.sort(np.concatenate([np.zeros(0, np.int64), *(m.groups_by_split[split] for m in manifests)]))
            for split in (HELD_OUT, TRAINING)
        }
        # A pair without a group follows the utterances that are its recordings.
        self._keys_by_path: dict[str, SplitKey] = {}
        if any(manifest.has_ungrouped_pairs for manifest in manifests):
            with_utterances = [manifest for manifest in manifests if manifest.has_utterances]
            self._keys_by_path = dict(_link_utterances(manifests, with_utterances)) if with_utterances else {}

    def choose_split(self, example: RawExample) -> str | None:
        """None if the item has audio from both splits."""
        keys = list(example.split_keys)
        if not example.has_group:
            paths = (os.path.abspath(path) for path in example.recordings if isinstance(path, str))
            keys = [self._keys_by_path[path] for path in paths if path in self._keys_by_path] or keys
        splits = set(map(self._resolve_split, keys))
        return splits.pop() if len(splits) == 1 else None

    def _resolve_split(self, key: SplitKey) -> str:
        if key.split:
            return key.split
        for split, groups in self._given_groups.items():
            if count_occurrences(groups, key.group):
                return split
        rng = make_keyed_rng(self._seed, ascii(key.group).encode())
        return HELD_OUT if rng.random() < self._held_out_fraction else TRAINING


def make_keyed_rng(seed: int, *keys: bytes) -> np.random.Generator:
    return np.random.default_rng([seed, int.from_bytes(hashlib.sha256(b"".join(keys)).digest())])


def _link_utterances(
    manifests: Sequence[ManifestImporter], with_utterances: Sequence[ManifestImporter]
) -> Iterator[tuple[str, SplitKey]]:
    def locate(manifest: ManifestImporter, row: Row, key: str) -> str:
        return os.path.abspath(manifest.file.locate(str(row.fields.get(key, ""))))

    pair_paths = {
        hash_texts(locate(manifest, row, key))
        for manifest in manifests
        for row in (manifest.file.rows() if manifest.has_ungrouped_pairs else ())
        if is_pair_row(row) and "group" not in row.fields
        for key in ("source_audio", "target_audio")
    }
    for manifest in with_utterances:
        for row in manifest.file.rows():
            try:
                if not is_pair_row(row) and hash_texts(path := locate(manifest, row, "audio")) in pair_paths:
                    yield path, get_split_key(row)
            except InputError:  # the row is reported when its shard is written
                continue
