"""Speech as harmonics and bands of noise: what the VAE's decoder synthesises, and so what it is taught."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float32
from numpy.lib.stride_tricks import sliding_window_view

from dotsjax.analysis.pitch import track_pitch
from dotsjax.audio.waveform import Recording, Waveform
from nano.takes import RATE

STEP, STEPS_PER_FRAME = 160, 4  # in samples: 10 ms
HOP = STEP * STEPS_PER_FRAME
HARMONICS = np.arange(1, 35)
BAND_EDGES = np.array([100, 400, 700, 1000, 1350, 1750, 2200, 2700, 3250, 3850, 4500, 5250, 6050, 6950, 7900])
# About the largest amplitude of each partial.
FULL_SCALE = np.concatenate([0.3 / np.sqrt(HARMONICS), np.full(len(BAND_EDGES) - 1, 0.09)])
PARTIALS = len(FULL_SCALE)
CENTRE_HZ, UNIT_HZ = 150, 50  # of the pitch latents
_WINDOW, _FFT = np.hanning(352), 512
_ALL_HARMONIC_HZ, _ALL_NOISE_HZ = 2500, 4500
_VOICED_SECONDS = 0.012  # from a frame that Praat finds voiced


class Analysis(NamedTuple):
    roots: Float32[np.ndarray, "frames steps partials"]  # square roots of the amplitudes at each step's end
    pitch: Float32[np.ndarray, "frames"]
    voiced: Float32[np.ndarray, "frames"]


def analyse(samples: Waveform) -> Analysis:
    """`samples` is a whole number of frames."""
    track, times = track_pitch(Recording(samples, RATE)), np.arange(1, len(samples) // STEP + 1) * STEP / RATE
    hertz = np.interp(times, *track)
    voiced = np.abs(times[:, None] - track.times).min(axis=1) < _VOICED_SECONDS
    voiced = np.convolve(voiced, [0.25, 0.5, 0.25], "same")
    windows = sliding_window_view(np.pad(samples, len(_WINDOW) // 2), len(_WINDOW))[STEP::STEP]
    power = np.abs(np.fft.rfft(windows * _WINDOW, _FFT)) ** 2 * 2 / (_FFT * np.square(_WINDOW).sum())
    bins = np.fft.rfftfreq(_FFT, 1 / RATE)
    share = voiced[:, None] * np.interp(bins, [_ALL_HARMONIC_HZ, _ALL_NOISE_HZ], [1, 0])
    share *= bins < (HARMONICS[-1] + 0.5) * hertz[:, None]
    powers = (
        _between(power * share, hertz[:, None] * (np.append(0, HARMONICS) + 0.5)),
        _between(power * (1 - share), np.tile(BAND_EDGES, (len(power), 1))),
    )
    roots = np.sqrt(np.sqrt(2 * np.concatenate(powers, axis=1)) / FULL_SCALE)
    pitch = (hertz.reshape(-1, STEPS_PER_FRAME)[:, :-1].mean(axis=1) - CENTRE_HZ) / UNIT_HZ
    parts = roots.reshape(-1, STEPS_PER_FRAME, PARTIALS), pitch, voiced.reshape(-1, STEPS_PER_FRAME).max(axis=1)
    return Analysis(*(part.astype(np.float32) for part in parts))


def _between(power: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """For each row, the power between neighbouring edges in hertz."""
    below = np.pad(power.cumsum(axis=1), [(0, 0), (1, 0)])
    place = (edges * _FFT / RATE + 0.5).clip(max=power.shape[1] - 1)
    whole = place.astype(int)
    reached = np.take_along_axis(below, whole, 1) + (place - whole) * np.take_along_axis(power, whole, 1)
    return np.diff(reached).clip(0)
