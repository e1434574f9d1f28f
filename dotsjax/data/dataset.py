"""Prepared data as an endless shuffled stream for each family. Only the shards in use are held in memory."""

import functools
import hashlib
import sys
import warnings
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import grain
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from dotsjax.checkpoint.base import Checkpoint
from dotsjax.checkpoint.fingerprint import are_fingerprints_equal, fingerprint
from dotsjax.codec.encoder import EncodedAudio
from dotsjax.data import records
from dotsjax.data.records import ExampleTexts, ShardFiles
from dotsjax.data.utterance_rows import TRAINING
from dotsjax.errors import InputError, format_error
from dotsjax.storage.json_files import read_json_object
from dotsjax.storage.paths import PathLike, as_path, list_file_sizes
from dotsjax.text.tokenizer import Tokenizer

# An epoch shuffles the shards, then the examples within each group of this many.
SHARDS_PER_GROUP = 64
_OPEN_FILES = 256


@dataclass(frozen=True, eq=False)
class Index:
    """One family's examples in one shard. If the index is damaged, there is no `table` and every length is zero."""

    shard: int
    table: pa.Table | None
    lengths: Int[np.ndarray, "examples 4"]  # source patches, target patches, text tokens, noise variants


class ExampleMetadata(NamedTuple):
    origin: Index
    row: int
    family: str
    epoch: int
    source_patches: int
    target_patches: int
    text_tokens: int
    variants: int

    def get_field(self, name: str) -> Any:
        assert self.origin.table is not None
        return self.origin.table[name][self.row].as_py()


class PreparedDataset:
    def __init__(self, directories: Sequence[PathLike]) -> None:
        if not directories:
            raise InputError("data.sources is empty; name at least one directory made by `dotsjax prepare`")
        self._directories = [as_path(directory) for directory in directories]
        self._summaries = [_read_summary(directory) for directory in directories]
        self._starts = np.cumsum([0, *(len(summary["shards"]) for summary in self._summaries)])
        self.max_patch_count: int = max(summary["longest"] for summary in self._summaries)
        self.digest = hashlib.sha256("".join(summary["digest"] for summary in self._summaries).encode()).hexdigest()
        self.last_error = ""
        self.has_noise = any(summary.get("noise") for summary in self._summaries)
        self._reader = functools.lru_cache(_OPEN_FILES)(
            lambda shard: records.open_reader(self._get_shard_files(shard).records)
        )

    def check_files(self) -> None:
        """Training without a lost shard would silently use other data than the run records."""
        for directory, summary in zip(self._directories, self._summaries, strict=True):
            actual_sizes, shard_count = list_file_sizes(directory / "shards"), len(summary["shards"])
            for index, sizes in enumerate(summary.get("shard_bytes", [None] * shard_count)):
                files = ShardFiles.of(directory, index).get_data_files()
                for file, expected_size in zip(files, sizes or (None, None), strict=True):
                    if not (size := actual_sizes.get(file.name)) or expected_size not in (None, size):
                        raise InputError(f"{file} is missing or truncated; run `dotsjax prepare` again to rebuild it")

    def _report_damage(self, file: PathLike, message: str) -> None:
        self.last_error = message
        # The same text for all of a file's records, so that it is shown once.
        warnings.warn(f"{file} is damaged, so examples are skipped; `dotsjax prepare` rebuilds it", stacklevel=1)

    def check_encoders(self, checkpoint: Checkpoint, *, speaker: bool) -> None:
        """Latents mean nothing to a model with another VAE."""
        parts = {"vae": "encoder"} | ({"speaker_encoder": "speaker"} if speaker else {})
        for key, part in parts.items():
            expected = fingerprint(checkpoint, part)
            for directory, summary in zip(self._directories, self._summaries, strict=True):
                if (
                    not are_fingerprints_equal(summary[key], expected)
                    or summary["patch_samples"] != checkpoint.config.patch_samples
                ):
                    name = "VAE" if key == "vae" else "speaker encoder"
                    raise InputError(f"{directory} was prepared with another {name} than the model's; prepare it again")

    def list_families(self, split: str) -> list[str]:
        keys = (key.partition("/") for summary in self._summaries for key in summary["examples"])
        return sorted({family for key_split, _, family in keys if key_split == split})

    def count_examples(self, split: str, family: str) -> Int[np.ndarray, "shards"]:
        key = f"{split}/{family}"
        return np.array([shard.get(key, 0) for summary in self._summaries for shard in summary["shards"]])

    def read_index(self, shard: int, split: str, family: str, count: int, tokenizer: Tokenizer) -> Index:
        table = records.read_index(self._get_shard_files(shard).index)
        if table is not None:
            table = table.filter(pc.and_(pc.equal(table["split"], split), pc.equal(table["family"], family)))
        if table is None or len(table) != count:
            self._report_damage(
                self._get_shard_files(shard).index, f"{self._get_shard_files(shard).index} is missing or damaged"
            )
            return Index(shard, None, np.zeros((count, 4), int))
        tokens = table["text_tokens"]
        if self._summaries[self._get_directory_index(shard)]["tokenizer"] != tokenizer.digest:
            tokens = [len(texts.prefix(tokenizer)) for texts in _iterate_table_texts(table)]
        variants = np.asarray(pc.list_value_length(table["target_records"])) - 1
        return Index(shard, table, np.stack([table["source_patches"], table["target_patches"], tokens, variants], 1))

    def iterate_texts(self, max_example_count: int) -> Iterator[str]:
        """The training texts of about `max_example_count` examples, from shards all over the corpus."""
        for shard in np.random.default_rng(0).permutation(self._starts[-1]):
            if max_example_count <= 0:
                return
            if (table := records.read_index(self._get_shard_files(shard).index)) is not None:
                max_example_count -= len(table)
                training_rows = table.filter(pc.equal(table["split"], TRAINING))
                yield from (text for texts in _iterate_table_texts(training_rows) for text in texts if text)

    def read_recording(self, entry: ExampleMetadata, side: str, version: int) -> EncodedAudio:
        """Version 0 is the clean one. Raises `RuntimeError` if the record cannot be read."""
        shard, record_index = entry.origin.shard, entry.get_field(f"{side}_records")[version]
        # One bad record, or a transient error, fails a reader permanently, so the retry opens a new one.
        for open_reader in (self._reader, self._reader.__wrapped__):
            try:
                return records.read_record(open_reader(shard), record_index)
            except RuntimeError as error:
                message = f"cannot read {self._get_shard_files(shard).records}: {format_error(error)[:200]}"
        self._report_damage(self._get_shard_files(shard).records, message)
        raise RuntimeError(message)

    def _get_directory_index(self, shard: int) -> int:
        return int(np.searchsorted(self._starts, shard, side="right")) - 1

    def _get_shard_files(self, shard: int) -> ShardFiles:
        directory = self._get_directory_index(shard)
        return ShardFiles.of(self._directories[directory], shard - self._starts[directory])


def _iterate_table_texts(table: pa.Table) -> Iterator[ExampleTexts]:
    return map(ExampleTexts, *(table[name].to_pylist() for name in records.TEXT_COLUMNS))


def _read_summary(directory: PathLike) -> dict[str, Any]:
    path = as_path(directory) / records.SUMMARY
    try:
        summary = read_json_object(path)
    except InputError as error:
        raise InputError(f"{error}; run `dotsjax prepare` again") from error
    if summary is None:
        raise InputError(f"{directory} has no {records.SUMMARY}: run `dotsjax prepare` into it, to the end")
    if (version := summary.get("format_version")) != records.FORMAT_VERSION:
        raise InputError(
            f"{directory} has format version {version}; this dotsjax reads version {records.FORMAT_VERSION}"
        )
    return summary


class FamilyDataset(grain.MapDataset[ExampleMetadata]):
    """Every example of a family once in each epoch, without end, and with random access."""

    def __init__(self, dataset: PreparedDataset, split: str, family: str, tokenizer: Tokenizer, seed: int) -> None:
        super().__init__()
        self._family, self._seed = family, [seed, zlib.crc32(family.encode())]
        self._counts = counts = dataset.count_examples(split, family)
        self.examples = int(counts.sum())
        self._index = functools.lru_cache(SHARDS_PER_GROUP)(
            lambda shard: dataset.read_index(shard, split, family, counts[shard], tokenizer)
        )
        self._epoch = functools.lru_cache(2)(self._shuffle_shards)
        self._group = functools.lru_cache(2)(self._shuffle_group)

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, position: Any) -> Any:
        epoch, position = divmod(position, self.examples)
        starts = self._epoch(epoch)[1]
        group = int(starts.searchsorted(position, side="right")) - 1
        indices, order = self._group(epoch, group)
        member, row = order[position - starts[group]].tolist()
        return ExampleMetadata(indices[member], row, self._family, epoch, *indices[member].lengths[row].tolist())

    def _shuffle_shards(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The shards in this epoch's order, and where each group of them starts."""
        shards = np.random.default_rng([*self._seed, epoch]).permutation(np.flatnonzero(self._counts))
        return shards, (np.cumsum(self._counts[shards]) - self._counts[shards])[::SHARDS_PER_GROUP].copy()

    def _shuffle_group(self, epoch: int, group: int) -> tuple[list[Index], Int[np.ndarray, "examples 2"]]:
        shards = self._epoch(epoch)[0][group * SHARDS_PER_GROUP :][:SHARDS_PER_GROUP]
        with ThreadPoolExecutor(16) as executor:
            indices = list(executor.map(self._index, shards.tolist()))
        counts = self._counts[shards]
        positions = np.stack(
            [np.repeat(np.arange(len(shards)), counts), np.concatenate(list(map(np.arange, counts)))], 1
        )
        return indices, positions[np.random.default_rng([*self._seed, epoch, group + 1]).permutation(len(positions))]
