"""The Grain pipeline. Every host plans the same rows from lengths alone, and reads only its own."""

import bisect
import threading
import zlib
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import grain
import jax
import numpy as np
from jaxtyping import Int32

from dotsjax.data.dataset import PreparedDataset
from dotsjax.data.features import FeatureReader
from dotsjax.data.mixture import Example, Mixture, PackedLengths
from dotsjax.data.packing import pack, row_size
from dotsjax.data.rows import PackedRow, pack_row
from dotsjax.data.settings import DataSettings
from dotsjax.data.utterance_rows import TRAINING
from dotsjax.errors import InputError
from dotsjax.model.config import ModelConfig
from dotsjax.model.flops import product_weights
from dotsjax.text.tokenizer import Tokenizer

EXAMPLE_STATUSES = ("used", "corrupt", "over_long")
_SAMPLED_WINDOWS = 4
_BAD_BY_CHANCE = 32
_SHUFFLE = 2  # tells these seeds from a window's


class LoaderPosition(NamedTuple):
    """The whole state of the pipeline: the next row. It does not depend on hosts, devices or the batch size."""

    window: int = 0
    row: int = 0


class RowPlan(NamedTuple):
    examples: Sequence[Example]
    example_status_counts: Int32[np.ndarray, "families outcomes"]  # of entries that the window skipped


class Batch(NamedTuple):
    rows: PackedRow
    example_status_counts: Int32[Any, "*rows families outcomes"]
    checksums: Int32[Any, "*rows"]  # of the examples in each row, to compare runs by


class Loader:
    def __init__(
        self,
        dataset: PreparedDataset,
        settings: DataSettings,
        config: ModelConfig,
        tokenizer: Tokenizer,
        seed: int,
        *,
        split: str = TRAINING,
        size: PackedLengths | None = None,
    ) -> None:
        self._dataset, self._config, self._seed = dataset, config, seed
        self._mixture = Mixture(dataset, settings, tokenizer, config.patch_seconds, seed, split)
        self._read = FeatureReader(dataset, settings, config, tokenizer, seed, dropout=split == TRAINING)
        self._costs = np.array([*product_weights(config), 0, 0], float)
        self.families = self._mixture.families
        sample = self._sample() if split == TRAINING else []
        joins = settings.concatenate > 0 and any(example.entries[0].source_patches for example in sample)
        # The most patches that one recording, or one side of a joined edit, can have.
        self.max_patch_count = min(
            settings.get_max_patch_count(config.patch_seconds), dataset.max_patch_count * (3 if joins else 1)
        )
        if settings.row_patches < self.max_patch_count:
            raise InputError(
                f"data.row_patches={settings.row_patches} cannot hold an example of {self.max_patch_count} patches; "
                "raise it, or lower data.max_seconds"
            )
        self.size = size or row_size([example.size for example in sample], settings.row_patches, self.max_patch_count)

    def _sample(self) -> list[Example]:
        examples, example_status_counts = [], self._make_status_counts()
        for used, skipped in map(self._mixture.window, range(_SAMPLED_WINDOWS)):
            examples += used
            for entry, status in [*skipped, *((example.entries[0], "used") for example in used)]:
                example_status_counts[self.families.index(entry.family), EXAMPLE_STATUSES.index(status)] += 1
        self.check(example_status_counts)
        return examples

    def check(self, example_status_counts: Int32[np.ndarray, "families outcomes"]) -> None:
        """Raises if a family is mostly bad."""
        for family, (used, corrupt, over_long) in zip(self.families, example_status_counts, strict=True):
            if corrupt + over_long > used + _BAD_BY_CHANCE:
                cause = self._dataset.last_error if corrupt > over_long else "see data.max_seconds and max_text_tokens"
                raise InputError(
                    f"the {family} examples are mostly bad: {corrupt} corrupt and {over_long} over-long against "
                    f"{used} used; {cause or 'another host could not read them'}"
                )

    def _make_status_counts(self) -> np.ndarray:
        return np.zeros((len(self.families), len(EXAMPLE_STATUSES)), np.int32)

    def window(self, window_index: int) -> list[RowPlan]:
        """At least one row, so that what was skipped gets counted."""
        drawn, skipped = self._mixture.window(window_index)
        sizes = np.array([example.size for example in drawn]).reshape(-1, len(self.size))
        fits = (sizes <= self.size).all(axis=1)
        skipped += [(drawn[index].entries[0], "over_long") for index in np.flatnonzero(~fits)]
        examples = [drawn[index] for index in np.flatnonzero(fits)]
        rows = pack(sizes[fits], self.size, self._costs) or [[]]
        order = np.random.default_rng([self._seed, window_index, _SHUFFLE]).permutation(len(rows))
        row_plan = [RowPlan([examples[index] for index in rows[row]], self._make_status_counts()) for row in order]
        for index, (entry, cause) in enumerate(skipped):
            row_plan[index % len(row_plan)].example_status_counts[
                self.families.index(entry.family), EXAMPLE_STATUSES.index(cause)
            ] += 1
        return row_plan

    def read_row(self, row_plan: RowPlan) -> Batch:
        """A bad example leaves its positions empty, so no host ever waits for a replacement."""
        samples, example_indices, example_status_counts, capacity = (
            [],
            [],
            row_plan.example_status_counts.copy(),
            np.array(self.size),
        )
        for example in row_plan.examples:
            sample = self._read(example)
            status = "corrupt" if sample is None else "over_long" if (capacity < sample.size).any() else "used"
            example_status_counts[self.families.index(example.entries[0].family), EXAMPLE_STATUSES.index(status)] += 1
            if sample is not None and status == "used":
                samples.append(sample)
                example_indices.append(example.example_index)
                capacity -= sample.size
        checksum = np.int32(zlib.crc32(np.array(example_indices, np.int64).tobytes()) >> 16)
        return Batch(pack_row(samples, self.size, self._config), example_status_counts, checksum)

    def empty_row(self) -> RowPlan:
        return RowPlan((), self._make_status_counts())

    def batches(
        self, start: LoaderPosition, rows: int, own: Sequence[int], threads: int = 8
    ) -> Generator[tuple[Batch, LoaderPosition], None, None]:
        """For each step of `rows` rows from `start` on, those numbered in `own`, and the position after the step."""
        plan = _RowIndex(self, start)
        dataset = grain.MapDataset.range(1 << 60).map(
            lambda index: self.read_row(plan.row(index // len(own) * rows + own[index % len(own)]))
        )
        iterator = dataset.to_iter_dataset(grain.ReadOptions(threads, 3 * len(own) if threads else 0)).__iter__()
        try:
            for step in range(1, 1 << 60):
                yield stack([next(iterator) for _ in own]), plan.advance(step * rows)
        finally:
            iterator.close()


def stack(rows: Sequence[Batch]) -> Batch:
    return jax.tree.map(lambda *parts: np.stack(parts), *rows)


class _RowIndex:
    """Numbers the rows from a position on. Windows differ in their number of rows, so they are counted in turn."""

    def __init__(self, loader: Loader, start: LoaderPosition) -> None:
        self._loader, self._first, self._starts = loader, start.window, [-start.row]
        self._windows: dict[int, list[RowPlan]] = {}
        self._lock = threading.Lock()

    def row(self, index: int) -> RowPlan:
        with self._lock:
            window, row = self._position(index)
            return self._windows[window][row]

    def advance(self, index: int) -> LoaderPosition:
        """Where this row is. Those before it have been used, and their windows are forgotten."""
        with self._lock:
            position = self._position(index)
            self._windows = {own: rows for own, rows in self._windows.items() if own >= position.window}
            return position

    def _position(self, index: int) -> LoaderPosition:
        while self._starts[-1] <= index:
            window = self._first + len(self._starts) - 1
            self._windows[window] = self._loader.window(window)
            self._starts.append(self._starts[-1] + len(self._windows[window]))
        offset = bisect.bisect_right(self._starts, index) - 1
        return LoaderPosition(self._first + offset, index - self._starts[offset])
