"""Encodes audio, and writes it to a path or a file object."""

import io
import os
from typing import IO

import numpy as np
import soundfile

from dotsjax.audio.ffmpeg import encode_m4a
from dotsjax.audio.waveform import Waveform
from dotsjax.errors import InputError
from dotsjax.storage.atomic import write_atomically
from dotsjax.storage.paths import PathLike, as_path, is_remote, make_directory

type Destination = PathLike | IO[bytes]

_FORMAT_ALIASES = {"AIF": "AIFF", "OGA": "OGG", "MP4": "M4A"}
_FIXED_SUBTYPES = {"OPUS": "OPUS", "M4A": "AAC"}
# libvorbis puts a whole write on the stack.
_FRAMES_PER_WRITE = 1 << 14


def choose_output_format(destination: Destination, subtype: str | None, audio_format: str | None = None) -> str:
    """`audio_format`, or else that of the destination's suffix, after checking that it can be written there.

    A file object whose name has no audio suffix gets WAV.
    """
    is_path = isinstance(destination, str | os.PathLike)
    file_name = os.fspath(destination) if is_path else str(getattr(destination, "name", ""))  # type: ignore[arg-type]
    chosen = (audio_format or os.path.splitext(file_name)[1]).removeprefix(".").upper()
    chosen = _FORMAT_ALIASES.get(chosen, chosen)
    if chosen not in soundfile.available_formats() | _FIXED_SUBTYPES:
        if audio_format:
            raise InputError(f"unknown format {audio_format!r}; expected wav, flac, mp3, ogg, opus or m4a")
        if is_path:
            raise InputError(f"{file_name} does not end in an audio format such as .wav, .flac, .mp3, .opus or .m4a")
        chosen = "WAV"
    subtypes = [_FIXED_SUBTYPES[chosen]] if chosen in _FIXED_SUBTYPES else soundfile.available_subtypes(chosen)
    if subtype is not None and subtype.upper() not in subtypes:
        raise InputError(f"{chosen} has no subtype {subtype!r}; expected one of {', '.join(subtypes)}")
    if is_path and not is_remote(file_name):
        _check_writable(file_name)
    return chosen


def _check_writable(path: str) -> None:
    target = as_path(path).resolve()
    directory = next(parent for parent in target.parents if parent.exists())
    if target.is_dir():
        raise InputError(f"cannot write {path}: it is a directory")
    if target.exists() and not os.access(target, os.W_OK):
        raise InputError(f"cannot write {path}: it is read-only")
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise InputError(f"cannot write {path}: {directory} is not a writable directory")


def encode_audio(
    samples: Waveform, sample_rate: int, container: str, subtype: str | None, software: str | None = None
) -> bytes:
    if container == "M4A":
        return encode_m4a(samples, sample_rate)
    if container == "OPUS":
        container, subtype = "OGG", "OPUS"
    buffer = io.BytesIO()
    try:
        with soundfile.SoundFile(buffer, "w", sample_rate, 1, subtype, format=container) as file:
            if software:
                file.software = software
            for block in np.split(samples, range(_FRAMES_PER_WRITE, len(samples), _FRAMES_PER_WRITE)):
                file.write(block)
    except (soundfile.LibsndfileError, TypeError, ValueError) as error:
        raise InputError(f"cannot write {container} at {sample_rate} Hz as {subtype}: {error}") from error
    return buffer.getvalue()


def write_audio(
    destination: Destination,
    samples: Waveform,
    sample_rate: int,
    subtype: str | None = None,
    audio_format: str | None = None,
) -> None:
    content = encode_audio(samples, sample_rate, choose_output_format(destination, subtype, audio_format), subtype)
    if isinstance(destination, str | os.PathLike):
        make_directory(as_path(destination).parent)
        write_atomically(destination, content)
    else:
        destination.write(content)
        destination.flush()
