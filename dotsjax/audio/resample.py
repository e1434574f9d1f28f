"""Windowed-sinc resampling that gives torchaudio's samples."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float32
from numpy.lib.stride_tricks import sliding_window_view

from dotsjax.audio.waveform import Waveform

_ROLLOFF = 0.95
_KAISER_BETA = np.float32(14.769656459379492)
# Outputs per matrix product. Keeping each product to its own band of inputs bounds memory at rates such as 44,101.
_BLOCK = 256

# The weights of consecutive outputs, and the offset in the period of the first input that they read.
Band = tuple[Float32[np.ndarray, "inputs outputs"], int]


def resample(samples: Waveform, source_rate: int, target_rate: int, zero_crossings: int) -> Waveform:
    """Resample with a Kaiser window that spans `zero_crossings` on each side."""
    if source_rate == target_rate:
        return samples
    divisor = math.gcd(source_rate, target_rate)
    down, up = source_rate // divisor, target_rate // divisor
    return _filter(samples, _kaiser_bands(down, up, zero_crossings), down, up)


def resample_with(samples: Waveform, kernel: Float32[np.ndarray, "up taps"], down: int) -> Waveform:
    """Resample with a stored polyphase kernel, which makes `up` samples of every `down`."""
    up, taps = kernel.shape
    return _filter(samples, [(kernel.T, -((taps - down) // 2))], down, up)


def hann_kernel(source_rate: int, target_rate: int) -> Float32[np.ndarray, "up taps"]:
    """The short kernel that a checkpoint stores for its speaker encoder."""
    divisor = math.gcd(source_rate, target_rate)
    down, up = source_rate // divisor, target_rate // divisor
    cutoff, zero_crossings = 0.99 * min(down, up), 6
    reach = math.ceil(zero_crossings * down / cutoff)
    distance = (np.arange(-reach, reach + down) / down - np.arange(up)[:, None] / up) * cutoff
    window = np.cos(np.clip(distance / zero_crossings, -1, 1) * np.pi / 2) ** 2
    return (np.sinc(distance) * window * cutoff / down).astype(np.float32)


@functools.lru_cache(maxsize=8)
def _kaiser_bands(down: int, up: int, zero_crossings: int) -> list[Band]:
    cutoff = min(down, up) * _ROLLOFF
    reach = math.ceil(zero_crossings * down / cutoff)
    bands = []
    for first in range(0, up, _BLOCK):
        phases = np.arange(first, min(first + _BLOCK, up))
        start = first * down // up - reach
        inputs = np.arange(start, min(int(phases[-1]) * down // up + 2, down) + reach)
        # In float32, as torchaudio does: at 44.1 kHz exact positions would differ from it by 1e-5.
        distance = inputs.astype(np.float32)[:, None] / down - phases.astype(np.float32) / up
        distance = np.clip(distance * np.float32(cutoff), -zero_crossings, zero_crossings)
        window = np.i0(_KAISER_BETA * np.sqrt(1 - (distance / zero_crossings) ** 2)) / np.i0(_KAISER_BETA)
        bands.append(((np.sinc(distance) * window * (cutoff / down)).astype(np.float32), int(start)))
    return bands


def _filter(samples: Waveform, bands: Sequence[Band], down: int, up: int) -> Waveform:
    length = -(-len(samples) * up // down)
    if (repeats := _BLOCK // max(up, down)) > 1:
        # A short period makes thin products; lay several side by side in one banded matrix.
        ((weights, start),) = bands
        wide = np.zeros((len(weights) + (repeats - 1) * down, repeats * up), np.float32)
        for repeat in range(repeats):
            wide[repeat * down : repeat * down + len(weights), repeat * up : (repeat + 1) * up] = weights
        bands, down, up = [(wide, start)], down * repeats, up * repeats
    periods = -(-length // up)
    margin = max(len(weights) for weights, _ in bands)
    padded = np.pad(samples, (margin, margin + 2 * down))
    outputs = [
        np.ascontiguousarray(sliding_window_view(padded[margin + start :], len(weights))[::down][:periods]) @ weights
        for weights, start in bands
    ]
    return np.concatenate(outputs, axis=1).reshape(-1)[:length]
