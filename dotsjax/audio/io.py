"""Reads a whole recording, and checks that a model can use it."""

import os
from collections.abc import Sequence

import numpy as np

from dotsjax.audio.decoding import decode_blocks, open_audio_file
from dotsjax.audio.sources import AudioSource, take_snapshot
from dotsjax.audio.waveform import MAX_SECONDS, AudioBlock, Recording, check_duration, check_stream_format
from dotsjax.errors import InputError
from dotsjax.storage.paths import PathLike

# One step of 16-bit audio: dithered digital silence stays at or under it.
_SILENT_PEAK = 2.0**-15
# Float audio may overshoot full scale, but not by 24 dB.
_MAX_PEAK = 16.0


def read_audio(source: AudioSource) -> Recording:
    """A mono float32 recording that is finite, audible, at a normal scale and at most `MAX_SECONDS` long."""
    snapshot = take_snapshot(source)
    if isinstance(snapshot, tuple):
        name = "the audio array"
        return make_recording([_convert_array(*snapshot, name)], name)
    name = snapshot if isinstance(snapshot, str) else "the audio data"
    with open_audio_file(snapshot, name) as file:
        return make_recording(list(decode_blocks(file, name, MAX_SECONDS)), name)


def read_any_level(path: PathLike, max_seconds: float) -> Recording:
    """A file that may be silent or overloaded."""
    with open_audio_file(name := os.fspath(path), name) as file:
        return mix_blocks(list(decode_blocks(file, name, max_seconds)), name)


def mix_blocks(blocks: Sequence[AudioBlock], name: str) -> Recording:
    if not any(block.frames.size for block in blocks):
        raise InputError(f"{name} is empty: it holds no samples")
    if not all(np.isfinite(block.frames).all() for block in blocks):
        raise InputError(f"{name} holds non-finite samples (NaN or infinity)")
    return Recording(np.concatenate([block.mix_to_mono() for block in blocks]), blocks[0].sample_rate)


def make_recording(blocks: Sequence[AudioBlock], name: str) -> Recording:
    recording = mix_blocks(blocks, name)
    peak = max(float(np.abs(block.frames).max(initial=0)) for block in blocks)
    if peak > _MAX_PEAK:
        raise InputError(
            f"{name} has a peak of {peak:,.0f}, and float samples must be in the range -1 to 1; "
            "divide 16-bit values by 32768"
        )
    if np.abs(recording.samples).max() <= _SILENT_PEAK:
        cause = " in mono: its channels cancel each other" if peak > _SILENT_PEAK else ""
        raise InputError(f"{name} is silent{cause}")
    return recording


def _convert_array(array: np.ndarray, sample_rate: int, name: str) -> AudioBlock:
    if array.ndim not in (1, 2) or not (array.dtype.kind == "f" or array.dtype in (np.int16, np.int32)):
        raise InputError(f"{name} must be 1-D or 2-D, of floats, int16 or int32: {array.dtype}{array.shape}")
    if array.ndim == 1:
        array = array[:, None]
    elif array.shape[0] < array.shape[1]:  # the longer axis is time
        array = array.T
    check_stream_format(name, sample_rate, array.shape[1])
    check_duration(name, len(array) / sample_rate, MAX_SECONDS)
    if array.dtype.kind == "i":
        array = array / -float(np.iinfo(array.dtype).min)
    return AudioBlock(array.astype(np.float32), sample_rate)
