"""The formats that libsndfile lacks, through PyAV. It is imported on first use, so that WAV works without it."""

import contextlib
import io
from collections.abc import Iterator
from typing import IO, Any

from dotsjax.audio.waveform import AudioBlock, Waveform, check_stream_format, make_truncation_error
from dotsjax.errors import InputError

# No playlist or script format is listed, and no protocol is allowed, so a recording cannot name another file or a URL.
_DEMUXER_OPTIONS = {
    "format_whitelist": "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,wv",
    "protocol_whitelist": "none",
}
_DURATION_TOLERANCE_SECONDS = 0.25  # codec delay and padding
_AAC_BITS_PER_SAMPLE = 3


def _import_av(purpose: str) -> Any:
    try:
        import av
    except ImportError:
        raise InputError(f"cannot {purpose}: its format is unknown or needs PyAV (pip install av)") from None
    return av


@contextlib.contextmanager
def _open_audio_stream(file: IO[bytes], name: str) -> Iterator[Any]:
    av = _import_av(f"read {name} as audio")
    file.seek(0)
    try:
        with av.open(file, "r", container_options=_DEMUXER_OPTIONS) as container:
            if (stream := container.streams.best("audio")) is None:
                raise InputError(f"cannot read {name} as audio: it has no audio stream")
            yield stream
    except av.FFmpegError as error:
        raise InputError(f"cannot read {name} as audio: its format is not supported, or it is damaged") from error


def decode_with_ffmpeg(file: IO[bytes], name: str) -> Iterator[AudioBlock]:
    with _open_audio_stream(file, name) as stream:
        import av

        converter, end_seconds, is_damaged = av.AudioResampler(format="fltp"), 0.0, False
        for packet in stream.container.demux(stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                # A captured stream may end inside a packet, and joined MP3 files have tags between their packets.
                is_damaged = stream.container.format.name != "mp3"
                continue
            for frame in frames:
                if is_damaged and packet.size:
                    raise InputError(f"{name} is damaged at {end_seconds:.2f} s")
                check_stream_format(name, frame.sample_rate, frame.layout.nb_channels)
                end_seconds = max(end_seconds, frame.time or 0) + frame.samples / frame.sample_rate
                for converted in [frame] if frame.format.name == "fltp" else converter.resample(frame):
                    yield AudioBlock(converted.to_ndarray().T, frame.sample_rate)
        if (declared_seconds := _get_declared_seconds(stream)) > end_seconds + _DURATION_TOLERANCE_SECONDS:
            raise make_truncation_error(name, declared_seconds, end_seconds)


def _get_declared_seconds(stream: Any) -> float:
    """Zero where FFmpeg only estimates the duration."""
    container = stream.container
    if container.format.name.startswith("matroska") and len(container.streams) == 1:
        return (container.duration or 0) / 1e6
    if container.format.name.startswith(("mov", "flac")):
        return float((stream.duration or 0) * stream.time_base)
    return 0.0


def measure_packet_seconds(file: IO[bytes], name: str) -> float:
    """The duration by the packets' own headers, without decoding."""
    with _open_audio_stream(file, name) as stream:
        return float(sum(packet.duration or 0 for packet in stream.container.demux(stream)) * stream.time_base)


def encode_m4a(samples: Waveform, sample_rate: int) -> bytes:
    av, buffer = _import_av("write M4A"), io.BytesIO()
    frame = av.AudioFrame.from_ndarray(samples.astype("float32")[None], format="fltp", layout="mono")
    frame.sample_rate, frame.pts = sample_rate, 0
    try:
        with av.open(buffer, "w", format="ipod") as container:
            stream = container.add_stream(
                "aac", sample_rate, layout="mono", bit_rate=_AAC_BITS_PER_SAMPLE * sample_rate
            )
            container.mux([*stream.encode(frame), *stream.encode(None)])
    except av.FFmpegError as error:
        raise InputError(f"cannot write M4A at {sample_rate} Hz: {error}") from error
    return buffer.getvalue()
