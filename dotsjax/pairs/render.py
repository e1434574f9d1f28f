"""Applies operations to a recording, and measures whether they happened. Worker processes run this."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dotsjax.analysis.alignment import LEVEL_SECONDS, compute_levels, find_longest_run
from dotsjax.analysis.pitch import UNVOICED, Track, compute_word_shifts, track_pitch
from dotsjax.audio.prepare import ZERO_CROSSINGS
from dotsjax.audio.resample import resample
from dotsjax.audio.waveform import Recording, Waveform
from dotsjax.pairs import signal
from dotsjax.pairs.aligned_utterance import AlignedUtterance, PairRejectedError
from dotsjax.pairs.operations import Operation, SpliceSource
from dotsjax.text.tags import PAUSE_SECONDS

_PAUSE_TOLERANCE_SECONDS = 0.02
_RATE_TOLERANCE = 0.05
_PITCH_TOLERANCE = 0.3  # semitones, for the span; any one word may be off by up to the next
_WORD_PITCH_TOLERANCE = 1.5
_LOUDEST = 32_767 / 32_768


class Rendered(NamedTuple):
    samples: Waveform
    checks: list[dict[str, Any]]


def render_all(speech: AlignedUtterance, plans: Sequence[Sequence[Operation]]) -> list[Rendered | PairRejectedError]:
    needs_pitch = any(operation.tag in ("pitch", "rate") for plan in plans for operation in plan)
    pitch, results = track_pitch(speech.recording) if needs_pitch else UNVOICED, []
    for plan in plans:
        try:
            results.append(render(speech, plan, pitch))
        except PairRejectedError as rejection:
            results.append(rejection)  # type: ignore[arg-type]
    return list(results)


def render(speech: AlignedUtterance, operations: Sequence[Operation], pitch: Track) -> Rendered:
    rate, changes, moved = speech.recording.sample_rate, [], 0
    regions = []  # each operation's samples before and after
    for operation in operations:
        start, end = speech.get_sample_range(operation.span)
        changes.append((start, end, piece := _piece(speech, operation, start, end, pitch)))
        length = 0 if piece is None else len(piece) - 2 * signal.margin(rate)
        regions.append(np.array([[start, end], [start + moved, start + moved + length]]) / rate)
        moved += length - (end - start)
    result = Recording(signal.splice(speech.recording, changes), rate)
    new_pitch = track_pitch(result) if any(own.tag in ("pitch", "rate") for own in operations) else UNVOICED
    checks = []
    for operation, region in zip(operations, regions, strict=True):
        check: dict[str, Any] = {"tag": operation.tag, "original": region[0].tolist(), "changed": region[1].tolist()}
        if operation.tag == "pause":
            check["seconds"] = _check_pause(speech.recording, result, region, PAUSE_SECONDS[str(operation.value)])
        elif operation.tag in ("pitch", "rate"):
            check |= _check_prosody(speech, operation, region, pitch, new_pitch)
        checks.append(check)
    return Rendered(result.samples, checks)


def _piece(speech: AlignedUtterance, operation: Operation, start: int, end: int, pitch: Track) -> Waveform | None:
    rate = speech.recording.sample_rate
    if operation.tag == "del":
        return None
    if operation.tag == "pause":
        return np.zeros(round(PAUSE_SECONDS[str(operation.value)] * rate) + 2 * signal.margin(rate), np.float32)
    if operation.tag == "rate":
        return signal.stretch(speech.recording, start, end, float(operation.value))
    if operation.donor:
        piece = _borrowed(speech, operation.donor, match_level=operation.tag == "sub")
    elif len(pitch.get_interval(start / rate, end / rate)):
        piece = signal.shift_pitch(speech.recording, start, end, float(operation.value), float(np.median(pitch.hertz)))
    else:
        raise PairRejectedError("unvoiced", "the span has no pitch to shift")
    loudest = max(_LOUDEST, float(np.abs(speech.samples).max()))
    return piece * np.float32(min(1, loudest / max(float(np.abs(piece).max()), 1e-9)))


def _borrowed(speech: AlignedUtterance, donor: SpliceSource, *, match_level: bool) -> Waveform:
    rate, (samples, own_rate) = speech.recording.sample_rate, donor.speech.recording
    start, end = (cut * rate // own_rate for cut in donor.speech.get_sample_range(donor.span))
    piece = signal.excerpt(resample(samples, own_rate, rate, ZERO_CROSSINGS), start, end, signal.margin(rate))
    # Loudness is part of an emotion, but not of a word.
    gain = _loudness(speech) / _loudness(donor.speech) if match_level else 1
    return piece * np.float32(gain)


def _loudness(speech: AlignedUtterance) -> float:
    level, quiet = compute_levels(speech.recording)
    return float(np.sqrt(np.mean(level[level > quiet] ** 2)))


def _check_pause(original: Recording, result: Recording, region: np.ndarray, asked: float) -> float:
    """By how much the silence at the cut has grown."""
    (before, quiet), (after, _) = compute_levels(original), compute_levels(result)
    lengths, reach = [], round(_PAUSE_TOLERANCE_SECONDS / 2 / LEVEL_SECONDS)
    for level, (start, end) in zip((before, after), (region / LEVEL_SECONDS).round().astype(int), strict=True):
        first, last = find_longest_run(level[max(0, start - reach) : end + reach] < quiet)
        lengths.append((last - first) * LEVEL_SECONDS)
    if abs((grown := lengths[1] - lengths[0]) - asked) > _PAUSE_TOLERANCE_SECONDS:
        raise PairRejectedError("pause_missed", f"the silence grew by {grown:.3f} s, not {asked} s")
    return round(grown, 3)


def _check_prosody(
    speech: AlignedUtterance, operation: Operation, region: np.ndarray, old: Track, new: Track
) -> dict[str, float]:
    """Word by word, the pitch must have moved as asked, and under a change of rate not at all."""
    times = [speech.words[index][2:] for index in operation.span]
    pitches = [(old.get_interval(*own), new.get_interval(*np.interp(own, *region))) for own in times]
    asked = (float(operation.value), 1.0) if operation.tag == "pitch" else (0.0, float(operation.value))
    shifts, undone = compute_word_shifts(pitches), compute_word_shifts([pair[::-1] for pair in pitches])
    if operation.tag == "pitch" and (not shifts or None in shifts or None in undone):
        raise PairRejectedError("unvoiced", "a word of the span has a pitch on one side only")
    errors = np.array([shift - asked[0] for shift in shifts if shift is not None] or [0])
    tolerance = _PITCH_TOLERANCE if operation.tag == "pitch" else _WORD_PITCH_TOLERANCE
    shift, factor = float(asked[0] + errors.mean()), float(np.ptp(region[0]) / np.ptp(region[1]))
    if abs(errors.mean()) > tolerance or (operation.tag == "pitch" and np.abs(errors).max() > _WORD_PITCH_TOLERANCE):
        raise PairRejectedError(
            "pitch_missed", f"the pitch moved by {shift:+.2f} semitones, or unevenly, for {asked[0]:+g}"
        )
    if abs(factor / asked[1] - 1) > _RATE_TOLERANCE:
        raise PairRejectedError("rate_missed", f"the span is {factor:.2f} times as fast, not {asked[1]:g}")
    return {"semitones": round(shift, 3), "factor": round(factor, 3)}
