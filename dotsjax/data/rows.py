"""A packed row: the arrays that the training step reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Int32

from dotsjax.data.mixture import PackedLengths
from dotsjax.model.config import ModelConfig

PADDING = -1  # the segment of unused places


class ExampleFeatures(NamedTuple):
    """One example with all its random draws made."""

    tokens: Int32[np.ndarray, "tokens"]  # the last ones stand for the target's patches
    is_audio: Bool[np.ndarray, "tokens"]
    labels: Int32[np.ndarray, "tokens"]  # the next token, or -1 where the cross-entropy is masked
    patches: Float32[np.ndarray, "patches frames latent"]  # raw; the source's, then the target's
    noise: Float32[np.ndarray, "targets frames latent"]
    time: float
    speaker: Float32[np.ndarray, "speaker"] | None
    conditioned: bool

    @property
    def size(self) -> PackedLengths:
        return PackedLengths(len(self.tokens), len(self.patches), len(self.noise), int((self.labels >= 0).sum()), 1)


class PackedRow(NamedTuple):
    """Each network has its own axis, on which the examples lie end to end. A segment is an example's place in the row.

    In a batch every array has leading axes, and is on the devices.
    """

    tokens: Int32[Any, "tokens"]
    token_segments: Int32[Any, "tokens"]
    token_positions: Int32[Any, "tokens"]
    token_patches: Int32[Any, "tokens"]  # the input patch that stands in for the token, or -1
    patches: Float32[Any, "patches frames latent"]
    patch_segments: Int32[Any, "patches"]
    target_patches: Int32[Any, "targets"]  # which input patch it is
    target_tokens: Int32[Any, "targets"]  # whose LM state it is made from
    target_segments: Int32[Any, "targets"]
    target_positions: Int32[Any, "targets"]
    noise: Float32[Any, "targets frames latent"]
    is_last: Bool[Any, "targets"]
    stop_weights: Float32[Any, "targets"]
    label_tokens: Int32[Any, "labels"]
    labels: Int32[Any, "labels"]  # -1 where unused
    times: Float32[Any, "examples"]
    speakers: Float32[Any, "examples speaker"]
    has_speaker: Bool[Any, "examples"]
    conditioned: Bool[Any, "examples"]


def pack_row(samples: Sequence[ExampleFeatures], size: PackedLengths, config: ModelConfig) -> PackedRow:
    """The samples must fit."""
    patch = config.patch_size, config.latent_dim

    def whole(length: int, fill: int = 0) -> np.ndarray:
        return np.full(length, fill, np.int32)

    row = PackedRow(
        tokens=whole(size.tokens),
        token_segments=whole(size.tokens, PADDING),
        token_positions=whole(size.tokens),
        token_patches=whole(size.tokens, -1),
        patches=np.zeros((size.input_patch_count, *patch), np.float32),
        patch_segments=whole(size.input_patch_count, PADDING),
        target_patches=whole(size.target_patch_count),
        target_tokens=whole(size.target_patch_count),
        target_segments=whole(size.target_patch_count, PADDING),
        target_positions=whole(size.target_patch_count),
        noise=np.zeros((size.target_patch_count, *patch), np.float32),
        is_last=np.zeros(size.target_patch_count, bool),
        stop_weights=np.zeros(size.target_patch_count, np.float32),
        label_tokens=whole(size.labels),
        labels=whole(size.labels, -1),
        times=np.zeros(size.examples, np.float32),
        speakers=np.zeros((size.examples, config.speaker_dim), np.float32),
        has_speaker=np.zeros(size.examples, bool),
        conditioned=np.zeros(size.examples, bool),
    )
    used = np.zeros(len(size), int)
    for segment, sample in enumerate(samples):
        tokens, input_patches, targets, labels, _ = map(np.arange, used, used := used + sample.size)
        row.token_segments[tokens] = row.patch_segments[input_patches] = row.target_segments[targets] = segment
        row.tokens[tokens], row.token_positions[tokens] = sample.tokens, np.arange(len(tokens))
        row.token_patches[tokens[sample.is_audio]], row.patches[input_patches] = input_patches, sample.patches
        row.target_patches[targets], row.target_tokens[targets] = (
            input_patches[-len(targets) :],
            tokens[-len(targets) :] - 1,
        )
        row.target_positions[targets], row.noise[targets] = np.arange(len(targets)), sample.noise
        # The one patch that stops weighs as much as all those that go on.
        row.stop_weights[targets] = 0.5 / max(1, len(targets) - 1)
        row.is_last[targets[-1]], row.stop_weights[targets[-1]] = True, 0.5 if len(targets) > 1 else 1
        row.label_tokens[labels], row.labels[labels] = tokens[sample.labels >= 0], sample.labels[sample.labels >= 0]
        row.times[segment], row.conditioned[segment] = sample.time, sample.conditioned
        if sample.speaker is not None:
            row.speakers[segment], row.has_speaker[segment] = sample.speaker, True
    return row
