"""A spectrogram with its pitch, as a small image."""

import io
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageDraw

from dotsjax.audio.waveform import Recording

if TYPE_CHECKING:
    from dotsjax.analysis.pitch import Track

LOWEST_HZ, HIGHEST_HZ = 50, 8000
_HEIGHT, _COLUMNS_PER_SECOND, _WIDEST = 144, 100, 1200
_WINDOW_SECONDS, _RANGE_DB = 0.04, 70
_PITCH_COLOUR = (230, 80, 0)


def spectrogram(recording: Recording, pitch: "Track | None") -> bytes:
    """A JPEG. Frequency is logarithmic, so the pitch lies on the first harmonic and a semitone has one height."""
    samples, rate = recording
    size, seconds = round(_WINDOW_SECONDS * rate), len(samples) / rate
    width = int(np.clip(seconds * _COLUMNS_PER_SECOND, 1, _WIDEST))
    frames = sliding_window_view(np.pad(samples, (size // 2, size)), size)[np.arange(width) * len(samples) // width]
    points = 1 << (2 * size - 1).bit_length()
    bins = (np.geomspace(HIGHEST_HZ, LOWEST_HZ, _HEIGHT) * points / rate).round().astype(int).clip(max=points // 2)
    magnitude = np.abs(np.fft.rfft(frames * np.hanning(size).astype(np.float32), points)[:, bins]).T
    decibels = 20 * np.log10(magnitude.clip(1e-6) / max(magnitude.max(), 1e-2))
    image = Image.fromarray(np.uint8(255 * (-decibels / _RANGE_DB).clip(0, 1))).convert("RGB")
    draw = ImageDraw.Draw(image)
    for time, hertz in zip(*pitch or (), strict=True):
        x, y = time * width / seconds, (_HEIGHT - 1) * np.log(HIGHEST_HZ / hertz) / np.log(HIGHEST_HZ / LOWEST_HZ)
        draw.rectangle((x - 1, y - 1, x + 1, y + 1), _PITCH_COLOUR)
    image.save(buffer := io.BytesIO(), "JPEG", quality=70, subsampling=0)
    return buffer.getvalue()
