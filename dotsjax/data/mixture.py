"""Draws training examples from the families and decides their augmentation, from lengths alone."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import grain
import numpy as np

from dotsjax.data.dataset import ExampleMetadata, FamilyDataset, PreparedDataset
from dotsjax.data.settings import DEFAULT_WEIGHTS, DataSettings
from dotsjax.data.utterance_rows import TRAINING
from dotsjax.errors import InputError, format_suggestion
from dotsjax.text.joining import SPEAKER_TRANSFER_TAG
from dotsjax.text.sequence import edit_prefix
from dotsjax.text.tokenizer import Tokenizer

WINDOW = 2048  # examples that are drawn and packed together
ENHANCE = "<enhance>{}</enhance>"
# Joined texts can take a few more tokens than their parts.
_SLACK_TOKENS = 6
Noise = Literal["clean", "enhance", "background"]


class PackedLengths(NamedTuple):
    """What an example takes of a row, or what a row holds."""

    tokens: int  # of the LM
    input_patch_count: int  # patches through the semantic encoder
    target_patch_count: int  # patches through the DiT
    labels: int  # tokens under the cross-entropy
    examples: int


class Example(NamedTuple):
    example_index: int  # in the whole run: all its randomness follows from this
    entries: Sequence[ExampleMetadata]
    noise: Noise
    size: PackedLengths


def family_weights(dataset: PreparedDataset, given: Mapping[str, float]) -> dict[str, float]:
    """A default weight applies if the data has the family; a given one needs it."""
    present, weights = dataset.list_families(TRAINING), DEFAULT_WEIGHTS | dict(given)
    if not present:
        raise InputError("data.sources holds no training examples: all are held out")
    for family in given:
        if given[family] and family not in present:
            raise InputError(
                f"data.weights.{family}: the data has no such examples; {format_suggestion(family, present)}"
            )
    for family in present:
        if family not in weights:
            raise InputError(f"the data has a family {family!r}; give data.weights.{family}, or 0 to leave it out")
    if not any(weights[family] for family in present):
        raise InputError("data.weights gives every family in the data a weight of 0")
    return {family: weights[family] for family in present if weights[family]}


class Mixture:
    def __init__(
        self,
        dataset: PreparedDataset,
        settings: DataSettings,
        tokenizer: Tokenizer,
        patch_seconds: float,
        seed: int,
        split: str,
    ) -> None:
        """Held-out examples come once each, as they are; the training stream has no end."""
        self._settings, self._seed, self._training = settings, seed, split == TRAINING
        weights = family_weights(dataset, settings.weights)
        self.families = list(weights)
        present = [family for family in weights if family in dataset.list_families(split)]
        streams = [FamilyDataset(dataset, split, family, tokenizer, seed) for family in present]
        self._draws: Sequence[ExampleMetadata] | grain.MapDataset[ExampleMetadata]
        if self._training:
            self._draws = grain.MapDataset.mix(streams, list(weights.values()))
        else:
            self._draws = [s[i] for s in streams for i in range(min(s.examples, WINDOW // len(streams)))]
        self._max_patch_count = settings.get_max_patch_count(patch_seconds)
        self._max_joined_patch_count = math.floor(settings.max_seconds / patch_seconds + 1e-9)
        labels = len(edit_prefix(tokenizer, "", 0, "", ""))  # joined edits have one set of these
        self._seam_tokens = len(tokenizer.encode(SPEAKER_TRANSFER_TAG)) + _SLACK_TOKENS - labels
        self._enhance_tokens = len(tokenizer.encode(ENHANCE.format(""))) + _SLACK_TOKENS

    def window(self, window_index: int) -> tuple[list[Example], list[tuple[ExampleMetadata, str]]]:
        """The window's examples, and the entries that it skips, with the cause."""
        positions = range(len(self._draws))[window_index * WINDOW : (window_index + 1) * WINDOW]
        usable, skipped = {}, []
        for position in positions:
            entry = self._draws[position]
            assert entry is not None
            if entry.origin.table is None:
                skipped.append((entry, "corrupt"))
            elif max(entry.source_patches, entry.target_patches) > self._max_patch_count or (
                entry.text_tokens > self._settings.max_text_tokens
            ):
                skipped.append((entry, "over_long"))
            else:
                usable[position] = entry
        edits = [entry for entry in usable.values() if entry.source_patches and self._training]
        lengths = np.array([(e.source_patches, e.target_patches, e.text_tokens) for e in edits]).T
        rng, examples = np.random.default_rng([self._seed, window_index]), []
        for position, entry in usable.items():
            entries = [entry]
            noise: Noise = "clean"
            if entry.source_patches and self._training:
                if rng.random() < self._settings.concatenate:
                    entries = self._with_partners(entry, edits, lengths, rng)
                noise = self._noise(rng.random()) if all(entry.variants for entry in entries) else "clean"
            examples.append(self._example(position, entries, noise))
        return examples, skipped

    def _with_partners(
        self, entry: ExampleMetadata, edits: Sequence[ExampleMetadata], lengths: np.ndarray, rng: np.random.Generator
    ) -> list[ExampleMetadata]:
        """One or two more of the window's edits, from those that still fit."""
        entries = [entry]
        capacity = np.array(
            [self._max_joined_patch_count, self._max_joined_patch_count, self._settings.max_text_tokens]
        )
        for _ in range(rng.integers(1, 3)):
            capacity -= entries[-1].source_patches, entries[-1].target_patches, entries[-1].text_tokens
            if not len(fitting := np.flatnonzero((lengths <= capacity[:, None]).all(axis=0))):
                break
            entries.append(edits[int(fitting[rng.integers(len(fitting))])])
        return entries

    def _noise(self, draw: float) -> Noise:
        if draw < self._settings.enhance:
            return "enhance"
        return "background" if draw < self._settings.enhance + self._settings.background else "clean"

    def _example(self, example_index: int, entries: Sequence[ExampleMetadata], noise: Noise) -> Example:
        text = sum(entry.text_tokens for entry in entries) + (len(entries) - 1) * self._seam_tokens
        text += self._enhance_tokens if noise == "enhance" else 0
        targets = sum(entry.target_patches for entry in entries)
        input_patches = targets + sum(entry.source_patches for entry in entries)
        labels = {"none": 0, "end": 1, "text": text}[self._settings.cross_entropy]
        return Example(
            example_index, entries, noise, PackedLengths(text + input_patches, input_patches, targets, labels, 1)
        )
