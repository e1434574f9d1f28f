"""Stretching, shifting and splicing. A piece carries `margin` extra samples at each end, which its joins use up."""

from collections.abc import Sequence

import numpy as np
import parselmouth
from numpy.lib.stride_tricks import sliding_window_view
from parselmouth.praat import call

from dotsjax.analysis.pitch import CEILING_HZ, FLOOR_HZ
from dotsjax.audio.waveform import Recording, Waveform

JOIN_SECONDS = 0.01
_WSOLA_HOP_SECONDS, _WSOLA_REACH_SECONDS = 0.015, 0.01
_PSOLA_CONTEXT_SECONDS = 0.1


def margin(rate: int) -> int:
    return max(1, round(JOIN_SECONDS * rate / 2))


def excerpt(samples: Waveform, start: int, end: int, extra: int) -> Waveform:
    """With `extra` samples on each side, which are zeros beyond the recording."""
    start, end = start - extra, end + extra
    return np.pad(samples[max(0, start) : end], (max(0, -start), max(0, end - len(samples))))


def splice(recording: Recording, changes: Sequence[tuple[int, int, Waveform | None]]) -> Waveform:
    """Replace each stretch from a start to an end by a piece, or by nothing. Away from the joins no bit changes."""
    (samples, rate), pieces, cursor = recording, [], 0
    for start, end, piece in changes:
        pieces += [excerpt(samples, cursor, start, margin(rate)), *([] if piece is None else [piece])]
        cursor = end
    pieces.append(excerpt(samples, cursor, len(samples), margin(rate)))
    join = 2 * margin(rate)
    rising = np.sin(np.pi / 2 * (np.arange(join, dtype=np.float32) + 0.5) / join) ** 2
    out, end = np.zeros(sum(len(piece) - join for piece in pieces) + join, np.float32), join
    out[:join] = pieces[0][:join]
    for piece in pieces:
        out[end - join : end] += (piece[:join] - out[end - join : end]) * rising
        out[end : (end := end + len(piece) - join)] = piece[join:]
    return out[join // 2 : -join // 2]


def stretch(recording: Recording, start: int, end: int, factor: float) -> Waveform:
    """WSOLA: the piece `factor` times as fast, at the same pitch."""
    (samples, rate), length = recording, round((end - start) / factor)
    hop, reach = round(_WSOLA_HOP_SECONDS * rate), round(_WSOLA_REACH_SECONDS * rate)
    # Grains are centred on these places. The first and last are not moved, so that both joins are in phase.
    centres = np.linspace(0, length, max(2, round(length / hop) + 1)).round().astype(int)
    pad = 3 * hop + reach
    source, out = excerpt(samples, start, end, pad), np.zeros(length + 2 * pad, np.float32)
    out[:pad], taken = source[:pad], pad
    for number, (left, right) in enumerate(zip(centres[:-1] + pad, centres[1:] + pad, strict=True), start=2):
        step, expected = right - left, pad + round((right - pad) * (end - start) / length)
        going_on = source[taken : taken + 2 * step]
        if number < len(centres):
            candidates = source[expected - reach - step : expected + reach + step]
            energy = sliding_window_view(np.cumsum(np.append(0, np.square(candidates, dtype=float))), 2 * step + 1)
            likeness = np.correlate(candidates, going_on) / np.sqrt(energy[:, -1] - energy[:, 0] + 1e-9)
            expected += int(likeness.argmax()) - reach if likeness.any() else 0
        rising = np.sin(np.pi / 2 * np.arange(step, dtype=np.float32) / step) ** 2
        out[left:right], taken = going_on[:step] * (1 - rising) + source[expected - step : expected] * rising, expected
    out[-pad:] = source[-pad:]
    return out[pad - margin(rate) : pad + length + margin(rate)]


def shift_pitch(recording: Recording, start: int, end: int, semitones: float, usual_hertz: float) -> Waveform:
    """Praat's PSOLA: the piece higher or lower, and as long as before."""
    (samples, rate), context = recording, round(_PSOLA_CONTEXT_SECONDS * recording.sample_rate)
    sound = parselmouth.Sound(excerpt(samples, start, end, context).astype(np.float64), rate)
    # A range around the speaker's own pitch avoids most octave errors.
    floor, ceiling = max(FLOOR_HZ, usual_hertz / 1.8), min(CEILING_HZ, usual_hertz * 2.5)
    manipulation = call(sound, "To Manipulation", 0.01, floor, ceiling)
    tier = call(manipulation, "Extract pitch tier")
    call(tier, "Multiply frequencies", sound.xmin, sound.xmax, 2 ** (semitones / 12))
    call([tier, manipulation], "Replace pitch tier")
    shifted = call(manipulation, "Get resynthesis (overlap-add)").values[0] + sound.values.mean()  # Praat centres it
    return np.float32(shifted[context - margin(rate) : context + end - start + margin(rate)])  # type: ignore[return-value]
