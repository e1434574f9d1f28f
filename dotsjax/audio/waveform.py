"""The types of decoded audio, and the limits on a recording."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from dotsjax.errors import InputError

Waveform = Float32[np.ndarray, "samples"]

MAX_SECONDS = 60
MAX_CHANNEL_COUNT = 64
MAX_SAMPLE_RATE = 768_000
# The resampler's kernel grows with the rate over its common divisor with the model's rate.
_MAX_IRREGULAR_SAMPLE_RATE, _REGULAR_RATE_MULTIPLE = 96_000, 100


class Recording(NamedTuple):
    samples: Waveform
    sample_rate: int


class AudioBlock(NamedTuple):
    """Consecutive frames of a recording, before the channels are mixed."""

    frames: Float32[np.ndarray, "frames channels"]
    sample_rate: int

    def mix_to_mono(self) -> Waveform:
        return self.frames.mean(axis=1, dtype=np.float32)


class TooLongError(InputError):
    """A recording is longer than the limit."""


def check_stream_format(name: str, sample_rate: int, channel_count: int) -> None:
    is_irregular = sample_rate > _MAX_IRREGULAR_SAMPLE_RATE and sample_rate % _REGULAR_RATE_MULTIPLE
    if not 0 < sample_rate <= MAX_SAMPLE_RATE or is_irregular:
        raise InputError(
            f"{name} has a sample rate of {sample_rate:,} Hz; the limit is {MAX_SAMPLE_RATE:,} Hz, and "
            f"{_MAX_IRREGULAR_SAMPLE_RATE:,} Hz for a rate that is not a multiple of {_REGULAR_RATE_MULTIPLE}"
        )
    if channel_count > MAX_CHANNEL_COUNT:
        raise InputError(f"{name} has {channel_count:,} channels; the limit is {MAX_CHANNEL_COUNT}")


def check_duration(name: str, seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise TooLongError(f"{name} is {seconds:.1f} s long; the limit is {max_seconds:g} s")


def make_truncation_error(name: str, declared_seconds: float, actual_seconds: float) -> InputError:
    return InputError(
        f"{name} is truncated: its header declares {declared_seconds:.2f} s, and it holds {actual_seconds:.2f} s"
    )
