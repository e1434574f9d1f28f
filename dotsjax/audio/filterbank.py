"""Kaldi's log-mel filterbank, as the speaker encoder expects it."""

import functools
from typing import Any

import numpy as np
from jaxtyping import Float, Float32
from numpy.lib.stride_tricks import sliding_window_view

from dotsjax.audio.waveform import Waveform

SAMPLE_RATE = 16_000
MEL_BINS = 80
HOP = 160
_WINDOW = 400
_FFT = 512
_LOWEST_HZ = 20.0
_PRE_EMPHASIS = 0.97


def filterbank(samples: Waveform) -> Float32[np.ndarray, "frames mel"]:
    """Mean-normalised features of 16 kHz audio, one frame every 10 ms."""
    frames = sliding_window_view(samples.astype(np.float64), _WINDOW)[::HOP]
    frames = frames - frames.mean(axis=1, keepdims=True)
    frames = frames - _PRE_EMPHASIS * np.pad(frames[:, :-1], ((0, 0), (1, 0)), mode="edge")
    power = np.abs(np.fft.rfft(frames * np.hanning(_WINDOW) ** 0.85, _FFT)) ** 2
    features = np.log(np.maximum(power @ _mel_triangles(), np.finfo(np.float32).eps))
    return (features - features.mean(axis=0)).astype(np.float32)


@functools.cache
def _mel_triangles() -> Float[np.ndarray, "frequencies mel"]:
    def mel(hertz: Any) -> Any:
        return 1127 * np.log1p(hertz / 700)

    edges, spacing = np.linspace(mel(_LOWEST_HZ), mel(SAMPLE_RATE / 2), MEL_BINS + 2, retstep=True)
    distance = mel(np.fft.rfftfreq(_FFT, 1 / SAMPLE_RATE))[:, None] - edges[1:-1]
    return np.maximum(0, 1 - np.abs(distance) / spacing)
