"""Pitch, by Praat with doteBench's settings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import parselmouth
from jaxtyping import Float

from dotsjax.audio.waveform import Recording

FLOOR_HZ, CEILING_HZ = 50, 600


class Track(NamedTuple):
    """The voiced frames."""

    times: Float[np.ndarray, "frames"]
    hertz: Float[np.ndarray, "frames"]

    def get_interval(self, start: float, end: float) -> Float[np.ndarray, "frames"]:
        return self.hertz[self.times.searchsorted(start) : self.times.searchsorted(end)]


UNVOICED = Track(np.zeros(0), np.zeros(0))


def track_pitch(recording: Recording) -> Track:
    if len(recording.samples) <= 3 * recording.sample_rate / FLOOR_HZ:  # shorter than Praat's window
        return UNVOICED
    sound = parselmouth.Sound(recording.samples.astype(np.float64), recording.sample_rate)
    # The protocol's other settings are Praat's defaults.
    pitch = sound.to_pitch_ac(pitch_floor=FLOOR_HZ, pitch_ceiling=CEILING_HZ)
    hertz = pitch.selected_array["frequency"]
    return Track(pitch.xs()[hertz > 0], hertz[hertz > 0])


def to_semitones(hertz: Float[np.ndarray, "*shape"] | float, base: Float[np.ndarray, "*shape"] | float) -> np.ndarray:
    return 12 * np.log2(np.divide(hertz, base))


def compute_word_shifts(pitches: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[float | None]:
    """For each word that is voiced in the source, the shift of its median; None if the output has not voiced it."""
    return [
        float(to_semitones(np.median(new), np.median(old))) if len(new) else None for old, new in pitches if len(old)
    ]
