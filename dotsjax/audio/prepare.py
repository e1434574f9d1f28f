"""Brings a recording to the model's rate, edges and length."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dotsjax.audio.resample import resample
from dotsjax.audio.waveform import Recording, Waveform

_SILENCE_BELOW_PEAK = 10 ** (-30 / 20)
EDGE_SECONDS = 0.25
# The reference resamples an edit's source more finely than prompts and training audio.
SOURCE_ZERO_CROSSINGS, ZERO_CROSSINGS = 128, 64
_TRIM_HOP = 512
_HOPS_PER_FRAME = 4
# A vowel outlasts half of this window, and speech peaks within 12 dB of its loudest vowel.
_PEAK_FRAME_SECONDS, _PEAK_WINDOW_FRAMES, _MIN_TRANSIENT_RATIO = 0.01, 11, 4


def prepare_source(
    recording: Recording, sample_rate: int, patch_samples: int, zero_crossings: int = SOURCE_ZERO_CROSSINGS
) -> Waveform:
    """An edit's source: a quarter second of silence at each edge, in whole patches."""
    samples = resample(recording.samples, recording.sample_rate, sample_rate, zero_crossings)
    level = np.abs(_clip_transients(samples, sample_rate))
    loud = np.flatnonzero(level > float(level.max()) * _SILENCE_BELOW_PEAK)
    edge = round(EDGE_SECONDS * sample_rate)
    return pad_to_multiple(np.pad(samples, edge)[loud[0] : loud[-1] + 1 + 2 * edge], patch_samples)


def prepare_prompt(recording: Recording, sample_rate: int, patch_samples: int) -> Waveform:
    """A voice prompt: quiet frames cut from both ends, in whole patches."""
    samples = resample(_trim(*recording), recording.sample_rate, sample_rate, ZERO_CROSSINGS)
    return pad_to_multiple(samples, patch_samples)


def pad_to_multiple(array: np.ndarray, multiple: int) -> np.ndarray:
    """Append zeros along the first axis."""
    return np.concatenate([array, np.zeros((-len(array) % multiple, *array.shape[1:]), array.dtype)])


def _clip_transients(samples: Waveform, sample_rate: int) -> Waveform:
    """The samples that silence is measured on. A click far above the speech must not set the threshold."""
    frame_length = max(1, round(_PEAK_FRAME_SECONDS * sample_rate))
    frame_peaks = np.abs(pad_to_multiple(samples, frame_length)).reshape(-1, frame_length).max(axis=1)
    if len(frame_peaks) < _PEAK_WINDOW_FRAMES:
        return samples
    sustained_peak = np.median(sliding_window_view(frame_peaks, _PEAK_WINDOW_FRAMES), axis=1).max()
    has_transient = 0 < _MIN_TRANSIENT_RATIO * sustained_peak < frame_peaks.max()
    return samples.clip(-sustained_peak, sustained_peak) if has_transient else samples


def _trim(samples: Waveform, sample_rate: int) -> Waveform:
    centred = pad_to_multiple(
        np.pad(_clip_transients(samples, sample_rate), _TRIM_HOP * _HOPS_PER_FRAME // 2), _TRIM_HOP
    )
    hop_power = np.square(centred, dtype=np.float64).reshape(-1, _TRIM_HOP).mean(axis=1)
    power = np.convolve(hop_power, np.full(_HOPS_PER_FRAME, 1 / _HOPS_PER_FRAME), "valid")
    level = np.sqrt(power[: len(samples) // _TRIM_HOP + 1]).clip(min=1e-5)
    loud = np.flatnonzero(level > level.max() * _SILENCE_BELOW_PEAK)
    return samples[loud[0] * _TRIM_HOP : (loud[-1] + 1) * _TRIM_HOP]
