"""Packs examples into rows that are full in the LM, the semantic encoder and the DiT at once."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from dotsjax.data.mixture import PackedLengths

_MULTIPLE = 8
_BEYOND_THE_SAMPLE = 1.1
_BALANCE = 0.98  # at 1 only the proportions of the room count, at 0 mostly its size
_FORM_SCALE = 1 << 16


def row_size(sample: Sequence[PackedLengths], targets: int, longest: int) -> PackedLengths:
    """A row in the proportions of `sample`, with room for the largest example of its kind."""
    sizes = np.array(sample)
    tokens, input_patches, _, labels, examples = sizes.sum(axis=0) * targets / sizes[:, 2].sum()
    max_tokens, max_input_patches, _, max_labels, _ = sizes.max(axis=0) * _BEYOND_THE_SAMPLE
    max_input_patches = min(max_input_patches, longest * (2 if (sizes[:, 1] > sizes[:, 2]).any() else 1))
    examples = min(targets / sizes[:, 2].min(), 3 * examples + 2)

    def rounded(*needs: float) -> int:
        return math.ceil(max(needs) / _MULTIPLE) * _MULTIPLE

    tokens, input_patches = rounded(tokens, max_tokens), rounded(input_patches, max_input_patches)
    return PackedLengths(tokens, input_patches, targets, rounded(1.25 * labels, max_labels), rounded(examples))


def pack(sizes: Int[np.ndarray, "examples 5"], row: PackedLengths, costs: Float[np.ndarray, "5"]) -> list[list[int]]:
    """The examples of each row; each must fit a row alone. `costs` says what an empty place of each kind wastes.

    A row starts with the largest example left. It then takes, again and again, the one that leaves its room most nearly
    in the row's own proportions, and smallest. So an edit, which is heavy on the LM, is followed by utterances.
    """
    capacity = np.array(row)
    # The quadratic form that scores the room which is left. It is made of whole numbers, whose products below are
    # exact, so that hosts with different processors cannot plan differently.
    form = np.diag(costs / np.maximum(capacity, 1)) - _BALANCE * np.outer(costs, costs) / (costs * capacity).sum()
    form = np.round(form * _FORM_SCALE / np.abs(form).max())
    waiting, rows = np.argsort(-(sizes * costs).sum(axis=1), kind="stable"), []
    while len(waiting):
        own = np.ascontiguousarray(sizes[waiting].T, float)
        constant = (own * (form @ own)).sum(axis=0)
        room, members, best = capacity.astype(float), [], 0
        while True:
            members.append(best)
            room -= own[:, best]
            constant[best] = np.inf
            scores = np.where((own <= room[:, None]).all(axis=0), constant - (2 * form @ room) @ own, np.inf)
            if scores[best := int(scores.argmin())] == np.inf:
                break
        rows.append(waiting[members].tolist())
        waiting = np.delete(waiting, members)
    return rows
