"""Word timestamps: from a CTC model's scores, or from a manifest."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from dotsjax.audio.waveform import Recording
from dotsjax.errors import InputError
from dotsjax.text.transcripts import HAN
from dotsjax.text.words import split_normalized_words

WordTimestamps = Float[np.ndarray, "words 2"]  # start and end in seconds; a missing word has zero duration

LEVEL_SECONDS = 0.005
# Quiet is a little above the background, but between 30 and 18 dB under the speech.
_BACKGROUND_FACTOR, _QUIET_RANGE = 2.5, (10 ** (-30 / 20), 10 ** (-18 / 20))
_WILDCARD_COST = 0.1  # for each frame, so that a wildcard takes no more than it must
_MISSING_WORD_COST = 8.0  # for each letter
_LETTERS_PER_HAN = 3
_SEARCH_MARGIN_SECONDS, _MAX_TAIL_SECONDS = 0.02, 0.25


class Alignment(NamedTuple):
    times: WordTimestamps
    alignment_cost: (
        float  # in nats for each letter: how much worse the transcript explains the audio than the best text does
    )


def force_align(
    scores: Float[np.ndarray, "frames symbols"], words: Sequence[str], symbols: Mapping[str, int], blank: int
) -> Alignment:
    """Timestamps in frames. Characters that the model lacks, such as digits, match any interval."""
    scores = scores - scores.max(axis=1, keepdims=True)
    scores[:, blank] = scores[:, [blank, *(symbols[mark] for mark in "|'-" if mark in symbols)]].max(axis=1)
    scores, wildcard = np.column_stack([scores, np.full(len(scores), -_WILDCARD_COST)]), scores.shape[1]
    word_labels = [[symbols.get(letter, symbols.get(letter.upper(), wildcard)) for letter in word] for word in words]
    word_labels = [
        [b for a, b in zip([None, *sequence], sequence, strict=False) if not a == b == wildcard]
        for sequence in word_labels
    ]
    labels, label_words = np.concatenate(word_labels), np.repeat(np.arange(len(words)), list(map(len, word_labels)))
    letters = [_LETTERS_PER_HAN if HAN.match(word) else len(word) for word in words]
    states, state_words = np.full(2 * len(labels) + 1, blank), np.full(2 * len(labels) + 1, -1)
    states[1::2], state_words[1::2] = labels, label_words
    if (path := _find_best_path(scores[:, states], states, blank)) is None:
        return Alignment(np.zeros((len(words), 2)), np.inf)
    costs = np.where(states[path] == wildcard, 0, -scores[np.arange(len(path)), states[path]])
    frame_words = state_words[path]
    times = np.zeros((len(words), 2))
    for index, count in enumerate(letters):
        frames = np.flatnonzero(frame_words == index)
        is_missing = costs[frames].sum() > _MISSING_WORD_COST * count
        times[index] = frames[0], frames[0] if is_missing else frames[-1] + 1
    return Alignment(times, float(costs.sum() / sum(letters)))


def _find_best_path(scores: Float[np.ndarray, "frames states"], states: np.ndarray, blank: int) -> np.ndarray | None:
    """Viterbi over labels with blanks between them. None if there are too few frames."""
    skip = np.where((states[2:] != blank) & (states[2:] != states[:-2]), 0, -np.inf)
    moves, options = np.zeros(scores.shape, np.int8), np.full((3, len(states)), -np.inf)
    best = np.where(np.arange(len(states)) == 0, 0, -np.inf)
    for frame, frame_scores in enumerate(scores):
        options[0], options[1, 1:], options[2, 2:] = best, best[:-1], best[:-2] + skip
        moves[frame], best = options.argmax(axis=0), options.max(axis=0) + frame_scores
    state, path = len(states) - 1 - int(best[-2] > best[-1]), np.zeros(len(scores), int)
    if best[state] == -np.inf:
        return None
    for frame in reversed(range(len(scores))):
        path[frame], state = state, state - int(moves[frame, state])
    return path


def compute_levels(recording: Recording) -> tuple[Float[np.ndarray, "steps"], float]:
    """The level about every `LEVEL_SECONDS`, and the level under which the recording counts as quiet."""
    step = LEVEL_SECONDS * recording.sample_rate
    starts = (np.arange(max(1, int(len(recording.samples) / step))) * step).astype(int)
    level = np.sqrt(np.add.reduceat(np.square(recording.samples, dtype=np.float64), starts) / step)
    background, loud = np.percentile(level[level > 0], [5, 97]) if level.any() else (0, 0)
    return level, float(np.clip(_BACKGROUND_FACTOR * background, *np.multiply(_QUIET_RANGE, loud)))


def find_longest_run(mask: np.ndarray) -> tuple[int, int]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    start, end = edges[np.diff(edges).argmax()].tolist() if len(edges) else (0, 0)
    return start, end


def refine_word_boundaries(times: WordTimestamps, recording: Recording) -> WordTimestamps:
    """CTC marks a word only from its first letter to its last. Stretch each to the silence or the dip beside it."""
    (level, quiet), refined = compute_levels(recording), times.copy()
    present = np.flatnonzero(times[:, 1] > times[:, 0]).tolist()
    for left, right in zip([None, *present], [*present, None], strict=True):
        low = 0 if left is None else times[left, 1] - min(_SEARCH_MARGIN_SECONDS, np.ptp(times[left]) / 4)
        high = np.inf if right is None else times[right, 0] + min(_SEARCH_MARGIN_SECONDS, np.ptp(times[right]) / 4)
        first = min(round(low / LEVEL_SECONDS), len(level) - 1)
        between = level[first : max(first + 1, round(min(high / LEVEL_SECONDS, len(level))))]
        silence = find_longest_run(between < quiet)
        if silence[0] == silence[1]:
            dip = 0 if left is None else len(between) if right is None else int(between.argmin())
            silence = dip, dip
        end, start = (first + np.array(silence)) * LEVEL_SECONDS
        if left is not None:
            refined[left, 1] = min(end, times[left, 1] + _MAX_TAIL_SECONDS)
        if right is not None:
            refined[right, 0] = max(start, times[right, 0] - _MAX_TAIL_SECONDS)
    return refined


def parse_word_timestamps(entries: Any, words: Sequence[str]) -> WordTimestamps:
    """A manifest's `[{word, start, end}, ...]`, as they are. The parts of a word such as "it's" share its times."""
    try:
        entries = json.loads(entries) if isinstance(entries, str) else entries
        entries_by_part = [
            (part, float(e["start"]), float(e["end"]))
            for e in entries
            for part in split_normalized_words(str(e["word"]))
        ]
    except (LookupError, TypeError, ValueError) as error:
        raise InputError("words must be a list of objects with word, start and end") from error
    if [part for part, _, _ in entries_by_part] != list(words):
        raise InputError("the timed words are not those of the transcript")
    times = np.array([entry[1:] for entry in entries_by_part]).reshape(-1, 2)
    in_order = (np.diff(times, axis=0) >= 0).all() and (times[:, 1] >= times[:, 0]).all() and (times >= 0).all()
    if not (in_order and np.isfinite(times).all()):
        raise InputError("the words' times must be in seconds, and in order")
    return times
