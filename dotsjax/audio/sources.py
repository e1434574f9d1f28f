"""The forms in which Python callers pass a recording."""

import io
import numbers
import os
from collections.abc import Mapping
from typing import IO, Any, Protocol, runtime_checkable

import numpy as np

from dotsjax.errors import DotsError, InputError
from dotsjax.storage.paths import PathLike

MAX_ENCODED_BYTES = 1 << 30


@runtime_checkable
class HasAudio(Protocol):
    """A `Result`."""

    @property
    def audio(self) -> Any: ...

    @property
    def sample_rate(self) -> int: ...


type AudioSource = (
    PathLike | bytes | bytearray | memoryview | IO[bytes] | tuple[Any, int] | Mapping[str, Any] | HasAudio
)
# A path, the content of a file, or samples with their rate.
type AudioSnapshot = str | bytes | tuple[np.ndarray, int]


def take_snapshot(source: Any) -> AudioSnapshot:
    """A form of `source` that shares no mutable state with it. A file object is read from its current position."""
    match source:
        case str() | os.PathLike():
            return os.fspath(source)
        case bytes() | bytearray() | memoryview():
            return bytes(source)
        case tuple((samples, sample_rate)) if _is_sample_rate(sample_rate):
            return np.asarray(samples).copy(), int(sample_rate)
        case {"array": samples, "sampling_rate": sample_rate} | {"raw": samples, "sampling_rate": sample_rate}:
            return take_snapshot((samples, sample_rate))
        case {"bytes": bytes() as content}:
            return content
        case {"path": str() as path}:
            return path
        case HasAudio():
            if isinstance(error := getattr(source, "error", None), DotsError):
                raise InputError(f"the result has no audio, because its request failed: {error}")
            return take_snapshot((source.audio, source.sample_rate))
    if hasattr(source, "get_all_samples"):  # what an audio column gives since version 4 of Hugging Face Datasets
        decoded = source.get_all_samples()
        return take_snapshot((decoded.data, decoded.sample_rate))
    if hasattr(source, "read"):
        return read_stream(source)
    raise InputError(
        "must be a path, bytes, a binary file object, the pair (samples, sample_rate), a Hugging Face audio dict or "
        f"a Result, not {type(source).__name__}"
    )


def read_stream(stream: Any) -> bytes:
    if isinstance(stream, io.TextIOBase):
        raise InputError('the audio file object is in text mode; open it with mode "rb"')
    content = bytearray()
    while block := stream.read(1 << 20):
        content += block
        if len(content) > MAX_ENCODED_BYTES:
            raise InputError(f"the audio stream is longer than the limit of {MAX_ENCODED_BYTES:,} bytes")
    return bytes(content)


def _is_sample_rate(value: Any) -> bool:
    return isinstance(value, numbers.Real) and float(value) > 0 and float(value).is_integer()
