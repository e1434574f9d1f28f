"""Reads parts of files of any length: a manifest's segments, and stretches of noise."""

import contextlib
import functools
import math
import os
import tempfile
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import soundfile

from dotsjax.audio.decoding import decode_blocks, open_audio_file, open_with_libsndfile
from dotsjax.audio.io import make_recording, mix_blocks, read_audio
from dotsjax.audio.waveform import MAX_SECONDS, AudioBlock, Recording, check_duration
from dotsjax.errors import InputError
from dotsjax.storage.paths import PathLike, as_path

MAX_FILE_SECONDS = 24 * 3600
_LOSSY_FORMATS = "MP3", "OGG"  # seeking in these is not sample-exact
_DECODED_FILE_COUNT = 8
_ROUNDING_SECONDS = 0.1
_MIN_EXCLUDED_SECONDS = 0.5


class Segment(NamedTuple):
    """A time range in seconds; without a `duration` it runs to the end of the file.

    If it is not `is_explicit`, the range may only describe a clip that has been cut already. It then applies only
    if it lies within the file and excludes some of it.
    """

    offset: float
    duration: float | None
    is_explicit: bool


class _DecodedFile:
    """A file's mono samples in a temporary file, so that all of its segments cost one decoding."""

    def __init__(self, path: str) -> None:
        self._path, self._lock = path, threading.Lock()
        self._recording: Recording | None = None

    def load_recording(self) -> Recording:
        with self._lock:
            self._recording = self._recording or self._decode()
            return self._recording

    def _decode(self) -> Recording:
        with open_audio_file(self._path, self._path) as file, tempfile.TemporaryFile() as spool:
            sample_rate = 0
            for block in decode_blocks(file, self._path, MAX_FILE_SECONDS):
                spool.write(block.mix_to_mono().data)
                sample_rate = block.sample_rate
            if not spool.tell():
                raise InputError(f"{self._path} is empty: it holds no samples")
            spool.flush()
            return Recording(np.memmap(spool, np.float32, "r"), sample_rate)


@functools.lru_cache(_DECODED_FILE_COUNT)
def _get_decoded_file(path: str, version: object) -> _DecodedFile:
    return _DecodedFile(path)


class _SeekableAudio:
    def __init__(self, source: soundfile.SoundFile | Recording) -> None:
        self._source = source
        is_decoded = isinstance(source, Recording)
        self.frame_count = len(source.samples) if is_decoded else source.frames  # type: ignore[union-attr]
        self.sample_rate = source.sample_rate if is_decoded else source.samplerate  # type: ignore[union-attr]

    def read_block(self, start: int, frame_count: int) -> AudioBlock:
        if isinstance(self._source, Recording):
            return AudioBlock(np.array(self._source.samples[start : start + frame_count, None]), self.sample_rate)
        self._source.seek(start)
        return AudioBlock(self._source.read(frame_count, dtype="float32", always_2d=True), self.sample_rate)


@contextlib.contextmanager
def _open_seekable(path: str, *, is_exact: bool) -> Iterator[_SeekableAudio]:
    with open_audio_file(path, path) as file, open_with_libsndfile(file, path) as sound_file:
        if sound_file is not None and not (is_exact and sound_file.format in _LOSSY_FORMATS):
            yield _SeekableAudio(sound_file)
            return
        status = as_path(path).stat()
    yield _SeekableAudio(_get_decoded_file(path, (status.length, status.mtime)).load_recording())


def read_excerpt(path: PathLike, seconds: float, start: float) -> Recording:
    """At most `seconds` of a file, from `start`, a fraction of the possible starts."""
    with _open_seekable(name := os.fspath(path), is_exact=False) as audio:
        frame_count = min(audio.frame_count, math.ceil(seconds * audio.sample_rate))
        return mix_blocks([audio.read_block(int(start * (audio.frame_count - frame_count)), frame_count)], name)


def read_segment(source: str | bytes, segment: Segment | None) -> Recording:
    """Like `read_audio`, for the part of the file that `segment` selects."""
    if segment is None or isinstance(source, bytes):
        return read_audio(source)
    with _open_seekable(source, is_exact=True) as audio:
        file_seconds = audio.frame_count / audio.sample_rate
        duration = file_seconds - segment.offset if segment.duration is None else segment.duration
        is_within = segment.offset < file_seconds and segment.offset + duration <= file_seconds + _ROUNDING_SECONDS
        name = f"the segment at {segment.offset:g} s of {source}"
        if segment.is_explicit and not is_within:
            raise InputError(f"{name} lasts {max(duration, 0):g} s, and the file ends at {file_seconds:.2f} s")
        if not segment.is_explicit and not (is_within and file_seconds - duration > _MIN_EXCLUDED_SECONDS):
            return read_audio(source)
        check_duration(name, duration, MAX_SECONDS)
        start, frame_count = (round(seconds * audio.sample_rate) for seconds in (segment.offset, duration))
        return make_recording([audio.read_block(start, frame_count)], name)
