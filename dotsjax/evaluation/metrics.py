"""doteBench's measures of one case (protocol v1_2), as sums that can be pooled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dotsjax.analysis.alignment import WordTimestamps
from dotsjax.analysis.pitch import UNVOICED, Track, compute_word_shifts, to_semitones
from dotsjax.analysis.word_errors import count_word_errors, make_span_mask
from dotsjax.analysis.word_mapping import Operation, UnchangedWord, WordMapping
from dotsjax.text.instruction import FAMILIES
from dotsjax.text.tags import TEXT_TAGS, emotion_named
from dotsjax.text.words import split_normalized_words

_EDIT_MARGIN = 3
_MISMATCH_SECONDS, _UNVOICED_SEMITONES = 1.0, 8.0
_PAUSE_SECONDS = 0.16 - 1e-6
_LEAST_SHARE, _MOST_SHARE = 0.6, 1.6  # of the change that was asked for
_AUDIBLE = {"pitch": 1.0, "rate": 0.1}  # semitones, and a share of the duration
_WORST_QUALITY = 1.0


@dataclass(frozen=True)
class RecordingAnalysis:
    """What the analysis models measured in a recording. `emotions` are by the number of the operation."""

    transcript: str
    times: WordTimestamps
    pitch: Track
    seconds: float
    similarity: float | None = None
    quality: float | None = None
    emotions: Mapping[int, str] = field(default_factory=dict)


def silence(word_mapping: WordMapping, *, similarity: bool, quality: bool, emotions: bool) -> RecordingAnalysis:
    """A failed generation: the protocol's penalties are what each measure gives when no word is there."""
    judged = (0.0 if similarity else None), (_WORST_QUALITY if quality else None)
    labels = dict.fromkeys(range(len(word_mapping.operations)), "") if emotions else {}
    return RecordingAnalysis("", np.zeros((len(word_mapping.target), 2)), UNVOICED, 0.0, *judged, labels)


class OperationResult(NamedTuple):
    """Of one operation. `success` is None without the model that it needs."""

    tag: str
    success: bool | None
    executed: bool | None
    achieved: float | str | None = None  # semitones, a rate factor, seconds of pause, or an emotion
    error: float | None = None  # in semitones or seconds


class CaseMetrics(NamedTuple):
    sums: dict[str, tuple[float, float]]  # each measure's numerator and denominator
    operation_results: list[OperationResult]


def measure(
    word_mapping: WordMapping,
    source: RecordingAnalysis | None,
    output: RecordingAnalysis,
    *,
    by_character: bool = False,
) -> CaseMetrics:
    """Speech has no `source`. With `by_character`, the overall error rate counts Latin letters one by one too."""
    hypothesis = split_normalized_words(output.transcript)
    errors = count_word_errors(word_mapping.target, hypothesis)
    overall = (
        count_word_errors(list("".join(word_mapping.target)), list("".join(hypothesis))) if by_character else errors
    )
    sums: dict[str, tuple[Any, Any]] = {"wer": (overall.sum(), len(overall))}
    sums |= {name: (value, 1) for name in ("similarity", "quality") if (value := getattr(output, name)) is not None}
    operation_results = []
    if source is not None:
        edited = np.zeros(len(errors), bool)
        for operation in (own for own in word_mapping.operations if own.tag.name in TEXT_TAGS):
            edited |= make_span_mask(operation.target, len(errors), _EDIT_MARGIN)
        sums["edit_wer"] = errors[edited].sum(), edited.sum()
        sums["non_edit_wer"] = errors[~edited].sum(), (~edited).sum()
        operation_results = [
            _evaluate_operation(n, word_mapping, source, output, errors) for n in range(len(word_mapping.operations))
        ]
        sums |= _preservation(word_mapping, source, output) | _execution(operation_results)
    return CaseMetrics(
        {name: (float(top), float(bottom)) for name, (top, bottom) in sums.items() if bottom}, operation_results
    )


def _preservation(
    word_mapping: WordMapping, source: RecordingAnalysis, output: RecordingAnalysis
) -> dict[str, tuple[float, float]]:
    def unchanged_words(*changed: str) -> list[UnchangedWord]:
        return [
            word
            for word in word_mapping.unchanged_words
            if word.tags.isdisjoint(changed) and np.ptp(source.times[word.source])
        ]

    timed, pitched = unchanged_words("emo", "rate"), unchanged_words("emo", "pitch")
    before = np.ptp(source.times[[word.source for word in timed]], axis=1)
    after = np.ptp(output.times[[word.target for word in timed]], axis=1)
    voiced = [pair for pair in _pitches(pitched, source, output) if len(pair[0])]
    drift = [
        np.abs(to_semitones(_range(new), _range(old))).mean() if len(new) else _UNVOICED_SEMITONES
        for old, new in voiced
    ]
    return {
        "wdtw_dur": (
            compute_dtw_distance([word_mapping.source[w.source] for w in timed], before, after),
            before.sum() + after.sum(),
        ),
        "wdtw_f0": (sum(drift), len(drift)),
        "f0_skipped": (len(pitched) - len(voiced), len(pitched)),
        "f0_unvoiced": (sum(not len(new) for _, new in voiced), len(voiced)),
    }


def _pitches(
    words: Sequence[UnchangedWord], source: RecordingAnalysis, output: RecordingAnalysis
) -> list[tuple[np.ndarray, np.ndarray]]:
    return [
        (source.pitch.get_interval(*source.times[w.source]), output.pitch.get_interval(*output.times[w.target]))
        for w in words
    ]


def _range(hertz: np.ndarray) -> np.ndarray:
    return np.array([hertz.min(), hertz.max(), hertz.mean()])


def compute_dtw_distance(words: Sequence[str], before: np.ndarray, after: np.ndarray) -> float:
    """The distance of two series of durations of `words`, under dynamic time warping."""
    above = np.append(0, np.full(len(words), np.inf))
    for word, duration in zip(words, before, strict=True):
        costs = np.where(np.equal(words, word), np.abs(duration - after), duration + after + _MISMATCH_SECONDS)
        # The best way in from the row above, followed by any number of steps along this row.
        entered, along = costs + np.minimum(above[:-1], above[1:]), np.cumsum(costs)
        above = np.append(np.inf, np.minimum.accumulate(entered - along) + along)
    return max(0.0, float(above[-1]))


def _evaluate_operation(
    number: int, word_mapping: WordMapping, source: RecordingAnalysis, output: RecordingAnalysis, errors: np.ndarray
) -> OperationResult:
    operation = word_mapping.operations[number]
    name, attributes = operation.tag.name, operation.tag.attributes
    if name in TEXT_TAGS:
        success = not errors[make_span_mask(operation.target, len(errors), _EDIT_MARGIN)].any()
        return OperationResult(name, success, success)
    if name == "emo":
        if number not in output.emotions or "type" not in attributes:
            return OperationResult(name, None, None)
        success = _calm_if_neutral(label := output.emotions[number]) == _calm_if_neutral(attributes["type"])
        return OperationResult(name, success, success, label)
    if name == "pause":
        change = _gap(output, operation.target.start) - _gap(source, operation.source.start)
        beside = output.times[max(0, operation.target.start - 1) : operation.target.start + 1]
        success = bool(change * (1 if attributes["act"] == "ins" else -1) >= _PAUSE_SECONDS and np.ptp(beside, 1).all())
        return OperationResult(name, success, success, change)
    return (_pitch if name == "pitch" else _rate)(operation, word_mapping, source, output)


def _calm_if_neutral(label: str) -> str | None:
    return "calm" if emotion_named(label) == "none" else emotion_named(label)


def _gap(analysis: RecordingAnalysis, before_word: int) -> float:
    left = analysis.times[before_word - 1, 1] if before_word else 0
    return float(
        max(0, (analysis.times[before_word, 0] if before_word < len(analysis.times) else analysis.seconds) - left)
    )


def _pitch(
    operation: Operation, word_mapping: WordMapping, source: RecordingAnalysis, output: RecordingAnalysis
) -> OperationResult:
    asked = float(operation.tag.attributes["semitones"])
    shifts = compute_word_shifts(
        _pitches([word for word in word_mapping.unchanged_words if word.source in operation.source], source, output)
    )
    shift = float(np.mean([own or 0 for own in shifts] or [0]))
    passed = _graded(shift, asked, abs(shift) >= _AUDIBLE["pitch"], is_whole=bool(shifts) and None not in shifts)
    return OperationResult("pitch", *passed, shift, abs(shift - asked))


def _rate(
    operation: Operation, word_mapping: WordMapping, source: RecordingAnalysis, output: RecordingAnalysis
) -> OperationResult:
    asked, words = float(operation.tag.attributes["factor"]), output.times[operation.target]
    old, new = (float(x[-1, 1] - x[0, 0]) if len(x) else 0.0 for x in (source.times[operation.source], words))
    factor, is_audible = old / new if new else 1.0, abs(new - old) >= _AUDIBLE["rate"] * old
    passed = _graded(factor - 1, asked - 1, is_audible, is_whole=bool(old and new and np.ptp(words, 1).all()))
    return OperationResult("rate", *passed, factor, abs(new - old / asked))


def _graded(achieved: float, asked: float, is_audible: bool, *, is_whole: bool) -> tuple[bool, bool]:
    """Success, and whether it was executed at all."""
    share = achieved / asked if asked else float(not is_audible)
    executed = share >= _LEAST_SHARE or (is_audible and share > 0)
    return is_whole and _LEAST_SHARE <= share <= _MOST_SHARE, is_whole and executed


def _execution(operation_results: Sequence[OperationResult]) -> dict[str, tuple[float, float]]:
    def total(values: Sequence[Any]) -> tuple[float, float]:
        return sum(value for value in values if value is not None), sum(value is not None for value in values)

    sums = {
        "pitch_l1": total([v.error for v in operation_results if v.tag == "pitch"]),
        "duration_l1": total([v.error for v in operation_results if v.tag == "rate"]),
    }
    for family in set(FAMILIES.values()):
        sums[f"{family}_success"] = total([v.success for v in operation_results if FAMILIES[v.tag] == family])
    for name, values in (
        ("success", [v.success for v in operation_results]),
        ("executed", [v.executed for v in operation_results]),
    ):
        sums[f"component_{name}"] = total(values)
        sums[f"all_{name}"] = total([all(values)] if values and None not in values else [])
    return sums
