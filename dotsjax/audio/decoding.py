"""Decodes a file block by block: with libsndfile where it reads all of the file, and otherwise with FFmpeg."""

import contextlib
import io
import re
from collections.abc import Generator, Iterator
from typing import IO, Any

import soundfile

from dotsjax.audio.concatenation import has_mp3_frame_count, is_concatenable, split_files
from dotsjax.audio.ffmpeg import decode_with_ffmpeg, measure_packet_seconds
from dotsjax.audio.sources import read_stream
from dotsjax.audio.waveform import (
    AudioBlock,
    TooLongError,
    check_duration,
    check_stream_format,
    make_truncation_error,
)
from dotsjax.errors import InputError
from dotsjax.storage.paths import as_path

AUDIO_SUFFIXES = frozenset(
    {f".{name.lower()}" for name in soundfile.available_formats()}
    | {".aac", ".ac3", ".aif", ".aifc", ".amr", ".ape", ".m4a", ".m4b", ".mka", ".oga", ".opus", ".sph", ".wma", ".wv"}
    | {".3gp", ".avi", ".mkv", ".mov", ".mp4", ".wave", ".weba", ".webm"}
)
_BLOCK_SAMPLE_COUNT = 1 << 25
_UNKNOWN_FRAME_COUNT = 1 << 62  # libsndfile reports the largest integer
_MAX_HEADER_BYTES = 1024
_TRUNCATION_TOLERANCE_SECONDS = 0.01
_DECODER_TOLERANCE_SECONDS = 0.1  # an MP3 header may count a frame or two that hold no audio
# libsndfile shortens a truncated file to its content, and says so only in its log.
_SIZE_MISMATCH = re.compile(r"^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_CAF_DATA_CHUNK = re.compile(rb"caff.*?data\x00{4}(.{4})", re.DOTALL)
_MIN_PLACEHOLDER_BYTES = 10**9  # a program that writes to a pipe declares a huge size


class _UnnamedReader:
    """Hides a file's name, so that the content alone selects the decoder."""

    def __init__(self, file: Any) -> None:
        self.read, self.seek, self.tell = file.read, file.seek, file.tell


@contextlib.contextmanager
def open_audio_file(source: str | bytes, name: str) -> Iterator[Any]:
    """A seekable binary file. Errors of reading it are raised as `InputError`."""
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else as_path(source).open("rb") as file:
            yield _UnnamedReader(file) if file.seekable() else io.BytesIO(read_stream(file))
    except soundfile.LibsndfileError as error:
        raise InputError(f"cannot read {name} as audio: it is truncated or damaged ({error.error_string})") from error
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


@contextlib.contextmanager
def open_with_libsndfile(file: IO[bytes], name: str) -> Iterator[soundfile.SoundFile | None]:
    """None if libsndfile does not know the format or the length."""
    byte_count = file.seek(0, io.SEEK_END)
    file.seek(0)
    try:
        sound_file = soundfile.SoundFile(file)
    except soundfile.LibsndfileError:
        sound_file = None
    with sound_file or contextlib.nullcontext():
        # A count of zero in a large file means that the header was never updated.
        min_frame_count = 1 if byte_count > _MAX_HEADER_BYTES else 0
        if sound_file is None or not min_frame_count <= sound_file.frames < _UNKNOWN_FRAME_COUNT:
            yield None
        else:
            check_stream_format(name, sound_file.samplerate, sound_file.channels)
            _check_declared_size(sound_file, name)
            yield sound_file


def decode_blocks(file: IO[bytes], name: str, max_seconds: float) -> Generator[AudioBlock, None, None]:
    """All of the file's audio, at one sample rate. Raises `TooLongError` as soon as it exceeds `max_seconds`."""
    frame_count, sample_rate = 0, 0
    for part in _split_concatenation(file, name, max_seconds):
        with contextlib.closing(_decode_part(part, name, max_seconds)) as blocks:
            for block in blocks:
                if block.sample_rate != (sample_rate := sample_rate or block.sample_rate):
                    raise InputError(f"{name} changes its sample rate from {sample_rate} to {block.sample_rate} Hz")
                frame_count += len(block.frames)
                if frame_count > max_seconds * sample_rate:
                    raise TooLongError(f"{name} is over {max_seconds:g} s long; the limit is {max_seconds:g} s")
                yield block


def _split_concatenation(file: IO[bytes], name: str, max_seconds: float) -> list[IO[bytes]]:
    file.seek(0)
    if not is_concatenable(head := file.read(4)):
        return [file]
    if head in (b"RIFF", b"fLaC"):  # these can be gigabytes, so the limit comes before the search
        with open_with_libsndfile(file, name) as sound_file:
            if sound_file is not None:
                check_duration(name, sound_file.frames / sound_file.samplerate, max_seconds)
    file.seek(0)
    return list(map(io.BytesIO, split_files(file.read())))


def _decode_part(file: IO[bytes], name: str, max_seconds: float) -> Generator[AudioBlock, None, None]:
    with open_with_libsndfile(file, name) as sound_file:
        if sound_file is not None:
            seconds, content = sound_file.frames / sound_file.samplerate, b""
            if sound_file.format == "MP3":
                content = _peek_content(file)
            if not content or has_mp3_frame_count(content):
                check_duration(name, seconds, max_seconds)
                yield from _read_blocks(sound_file, name, is_length_exact=True)
                return
            # libsndfile estimates the length from the first frame's bit rate, and reads no further.
            packet_seconds = measure_packet_seconds(io.BytesIO(content), name)
            check_duration(name, packet_seconds, max_seconds)
            if packet_seconds <= seconds + _TRUNCATION_TOLERANCE_SECONDS:
                yield from _read_blocks(sound_file, name, is_length_exact=False)
                return
    _check_caf_size(file, name)
    yield from decode_with_ffmpeg(file, name)


def _check_caf_size(file: IO[bytes], name: str) -> None:
    """libsndfile rejects a truncated CAF file, and FFmpeg would read it as a shorter one."""
    byte_count = file.seek(0, io.SEEK_END)
    file.seek(0)
    if chunk := _CAF_DATA_CHUNK.match(file.read(1 << 16)):
        declared_bytes, actual_bytes = int.from_bytes(chunk[1]), byte_count - chunk.end()
        if declared_bytes > actual_bytes:
            raise InputError(f"{name} is truncated: its header declares {declared_bytes:,} bytes, not {actual_bytes:,}")


def _peek_content(file: IO[bytes]) -> bytes:
    position = file.tell()
    file.seek(0)
    content = file.read()
    file.seek(position)
    return content


def _read_blocks(sound_file: soundfile.SoundFile, name: str, *, is_length_exact: bool) -> Iterator[AudioBlock]:
    sample_rate, remaining = sound_file.samplerate, sound_file.frames
    while remaining > 0:
        requested = min(remaining, _BLOCK_SAMPLE_COUNT // sound_file.channels)
        try:
            frames = sound_file.read(requested, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise InputError(
                f"{name} is truncated or damaged: its header declares {sound_file.frames / sample_rate:.2f} s, and "
                f"decoding failed before that ({error.error_string})"
            ) from error
        remaining -= len(frames)
        yield AudioBlock(frames, sample_rate)
        if len(frames) < requested:
            break
    if is_length_exact and remaining > _DECODER_TOLERANCE_SECONDS * sample_rate:
        raise make_truncation_error(
            name, sound_file.frames / sample_rate, (sound_file.frames - remaining) / sample_rate
        )


def _check_declared_size(sound_file: soundfile.SoundFile, name: str) -> None:
    seconds = sound_file.frames / sound_file.samplerate
    for declared_bytes, actual_bytes in (map(int, sizes) for sizes in _SIZE_MISMATCH.findall(sound_file.extra_info)):
        declared_seconds = seconds * declared_bytes / max(actual_bytes, 1)
        if declared_bytes < _MIN_PLACEHOLDER_BYTES and declared_seconds > seconds + _TRUNCATION_TOLERANCE_SECONDS:
            raise make_truncation_error(name, declared_seconds, seconds)
