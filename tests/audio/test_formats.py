"""Recordings as phones, browsers and pipes write them."""

import io
import socket
import subprocess
import sys

import av
import numpy as np
import pytest
import soundfile

from dotsjax import InputError
from dotsjax.audio import ffmpeg
from dotsjax.audio.excerpts import Segment, read_segment
from dotsjax.audio.io import read_audio
from dotsjax.audio.output import encode_audio, write_audio
from dotsjax.audio.synthetic import synthesize_test_audio
from dotsjax.audio.waveform import TooLongError
from dotsjax.diagnostics.inference import compute_relative_error

RATE = 48_000
VOICE = synthesize_test_audio(3.25, RATE)


class Pipe:
    """Cannot seek, so a muxer cannot complete its header."""

    def __init__(self):
        self.buffer = io.BytesIO()
        self.write, self.getvalue = self.buffer.write, self.buffer.getvalue


def mux_audio(container_format, codec, samples=VOICE, *, is_streamed=False, has_video=False, **stream_options):
    output = Pipe() if is_streamed else io.BytesIO()
    with av.open(output, "w", format=container_format) as container:
        video = container.add_stream("mpeg4", 1, width=16, height=16) if has_video else None
        stream = container.add_stream(codec, RATE, layout="mono", options=stream_options)
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
        for second in range(5) if video else ():
            picture = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), format="rgb24")
            picture.pts = second
            container.mux(video.encode(picture))
    return output.getvalue()


def read_seconds(content):
    samples, sample_rate = read_audio(content)
    return len(samples) / sample_rate


@pytest.mark.parametrize(
    ("container_format", "codec", "options", "max_error"),
    [
        ("ipod", "aac", {}, 0.1),
        ("ipod", "alac", {}, 1e-3),
        ("mp4", "aac", {"has_video": True}, 0.1),
        ("webm", "libopus", {}, 0.3),
        ("webm", "libopus", {"is_streamed": True}, 0.3),
        ("flac", "flac", {"is_streamed": True}, 1e-3),
        ("wav", "pcm_s16le", {"is_streamed": True}, 1e-3),
    ],
)
def test_a_container_gives_the_recording(tmp_path, container_format, codec, options, max_error):
    (path := tmp_path / "any name.raw").write_bytes(mux_audio(container_format, codec, **options))
    samples, sample_rate = read_audio(path)
    assert (sample_rate, len(samples) / RATE) == (RATE, pytest.approx(3.25, abs=0.025))
    assert compute_relative_error(samples[: len(VOICE)], VOICE) < max_error
    np.testing.assert_array_equal(read_segment(str(path), Segment(1, 0.5, True)).samples, samples[RATE:][: RATE // 2])


@pytest.mark.parametrize(
    ("container_format", "codec", "options"), [("adts", "aac", {}), ("mp3", "libmp3lame", {"abr": "1", "b": "32000"})]
)
def test_a_stream_without_a_length_is_read_to_its_end(container_format, codec, options):
    content = mux_audio(container_format, codec, is_streamed=True, **options)
    assert read_seconds(content) == pytest.approx(3.25, abs=0.07)
    assert read_seconds(content * 2) == pytest.approx(6.5, abs=0.14)


@pytest.mark.parametrize("container", ["WAV", "FLAC", "AIFF", "OGG", "MP3", "OPUS"])
def test_what_libsndfile_reads_whole_keeps_its_samples(container):
    content = encode_audio(VOICE, RATE, container, None)
    with soundfile.SoundFile(io.BytesIO(content)) as file:
        np.testing.assert_array_equal(read_audio(content).samples, file.read(file.frames, dtype="float32"))


@pytest.mark.parametrize("container", ["WAV", "FLAC", "OGG", "MP3", "OPUS", "tagged MP3"])
def test_concatenated_files_are_read_whole(container):
    content = mux_audio("mp3", "libmp3lame") if " " in container else encode_audio(VOICE, RATE, container, None)
    assert read_seconds(content * 2) == 6.5
    np.testing.assert_array_equal(read_audio(content * 2).samples, np.tile(read_audio(content).samples, 2))


@pytest.mark.parametrize("container", ["WAV", "AIFF", "RF64", "W64", "AU", "MP3", "webm"])
def test_a_truncated_file_is_refused_with_both_lengths(container):
    content = mux_audio("webm", "libopus") if container == "webm" else encode_audio(VOICE, RATE, container, None)
    with pytest.raises(InputError, match=r"truncated: its header declares 3\.2\d s, and it holds [12]\.\d\d s"):
        read_audio(content[: len(content) * 6 // 10])


@pytest.mark.parametrize("container", ["FLAC", "CAF", "M4A"])
def test_other_truncated_files_are_refused(container):
    content = encode_audio(VOICE, RATE, container, None)
    with pytest.raises(InputError, match=r"truncated|damaged"):
        read_audio(content[: len(content) * 6 // 10])


def test_the_length_limit_stops_the_decoder(monkeypatch):
    blocks, make_block = [], ffmpeg.AudioBlock
    monkeypatch.setattr(ffmpeg, "AudioBlock", lambda *fields: blocks.append(make_block(*fields)) or blocks[-1])
    with pytest.raises(TooLongError, match="the limit is 60 s"):
        read_audio(mux_audio("flac", "flac", np.resize(VOICE, 90 * RATE), is_streamed=True))
    assert sum(len(block.frames) for block in blocks) < 61 * RATE


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile secret.aac\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\nsecret.aac\n#EXT-X-ENDLIST\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\nhttp://127.0.0.1:{port}/a.aac\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_opens_no_other_file_or_url(tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret.aac").write_bytes(mux_audio("adts", "aac"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        (tmp_path / "list.m3u8").write_text(playlist.format(port=server.getsockname()[1]))
        with pytest.raises(InputError, match="format is not supported"):
            read_audio("list.m3u8")
        with pytest.raises(BlockingIOError):
            server.accept()


def test_arrays_and_wav_work_without_pyav(monkeypatch):
    m4a = encode_audio(VOICE, RATE, "M4A", None)
    monkeypatch.setitem(sys.modules, "av", None)
    assert read_seconds(encode_audio(VOICE, RATE, "WAV", None)) == read_seconds((VOICE, RATE)) == 3.25
    with pytest.raises(InputError, match="needs PyAV"):
        read_audio(m4a)


@pytest.mark.parametrize(("name", "codec"), [("a.opus", "opus"), ("a.m4a", "aac")])
def test_opus_and_m4a_are_written(tmp_path, name, codec):
    write_audio(tmp_path / name, VOICE, RATE)
    with av.open(tmp_path / name) as container:
        assert container.streams.audio[0].codec_context.name == codec
    assert compute_relative_error(read_audio(tmp_path / name).samples, VOICE) < 0.3


def test_a_long_ogg_is_written(tmp_path):
    """In a subprocess, since the failure is a segmentation fault."""
    script = (
        "import sys; from dotsjax.audio import output, synthetic;"
        "output.write_audio(sys.argv[1], synthetic.synthesize_test_audio(45, 48_000), 48_000)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.ogg"], check=True)
    assert soundfile.info(tmp_path / "a.ogg").duration == 45
