import numpy as np
import pytest
import soundfile

from dotsjax import InputError
from dotsjax.audio.io import read_audio
from dotsjax.audio.output import encode_audio, write_audio
from dotsjax.audio.prepare import prepare_prompt, prepare_source
from dotsjax.audio.resample import resample
from dotsjax.audio.synthetic import synthesize_test_audio
from dotsjax.audio.waveform import Recording
from dotsjax.diagnostics.inference import compute_relative_error

VOICE = synthesize_test_audio(0.5, 16_000)


@pytest.mark.parametrize("rate", [8_000, 11_025, 22_050, 44_100, 44_101, 96_000])
def test_a_tone_survives_resampling_from_any_rate(rate):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate).astype(np.float32)

    found = resample(tone(rate), rate, 48_000, zero_crossings=64)
    assert len(found) == 48_000
    assert compute_relative_error(found[2000:-2000], tone(48_000)[2000:-2000]) < 2e-3


@pytest.mark.parametrize(
    ("name", "bound"), [("a.wav", 1e-3), ("a b.flac", 1e-3), ("a.aiff", 1e-3), ("a.ogg", 0.3), ("a.mp3", 0.3)]
)
def test_formats_round_trip(tmp_path, name, bound):
    write_audio(tmp_path / "new" / name, VOICE, 16_000)
    samples, rate = read_audio(tmp_path / "new" / name)
    assert rate == 16_000
    assert compute_relative_error(samples, VOICE) < bound


def test_arrays_are_read_in_any_usual_form():
    stereo = np.stack([VOICE * 1.5, VOICE * 0.5])
    for form in (VOICE.astype(np.float64), stereo, stereo.T, np.round(VOICE * 32768).astype(np.int16)):
        assert compute_relative_error(read_audio((form, 16_000)).samples, VOICE) < 1e-3


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.zeros(0), "is empty"),
        (np.zeros(100), "is silent"),
        (np.stack([VOICE, -VOICE], axis=1), "channels cancel"),
        (np.append(VOICE, np.float32("nan")), "non-finite"),
        (np.resize(VOICE, 61 * 16_000), "61.0 s long; the limit is 60 s"),
    ],
)
def test_unusable_audio_is_refused(tmp_path, samples, message):
    soundfile.write(tmp_path / "in.wav", samples, 16_000, "FLOAT")
    for source in (tmp_path / "in.wav", (samples, 16_000)):
        with pytest.raises(InputError, match=message):
            read_audio(source)


def test_unreadable_files_are_refused(tmp_path):
    (tmp_path / "text.wav").write_text("not audio")
    for name, message in (("text.wav", "as audio"), ("absent.wav", "No such file"), (".", "directory")):
        with pytest.raises(InputError, match=message):
            read_audio(tmp_path / name)


@pytest.mark.parametrize(
    ("samples", "sample_rate", "message"),
    [
        (VOICE / np.abs(VOICE).max() * 32_767, 16_000, "peak of 32,767, .* range -1 to 1"),
        (np.resize(VOICE, 400_000), 9_999_991, "9,999,991 Hz; the limit is 768,000 Hz"),
        (VOICE, 767_999, "96,000 Hz for a rate that is not a multiple of 100"),
    ],
)
def test_a_wrong_scale_or_rate_is_refused(samples, sample_rate, message):
    for source in ((samples, sample_rate), encode_audio(samples, sample_rate, "WAV", "FLOAT")):
        with pytest.raises(InputError, match=message):
            read_audio(source)


@pytest.mark.parametrize("prepare", [prepare_source, prepare_prompt])
@pytest.mark.parametrize("click_length", [1, 300])
def test_a_click_does_not_trim_quiet_speech(prepare, click_length):
    speech = np.pad(synthesize_test_audio(2.3, 16_000) * np.linspace(0.1, 1, 36_800, dtype="f"), 8000)
    speech *= 0.03 / np.abs(speech).max()
    clicked = speech.copy()
    clicked[30_000 : 30_000 + click_length] = 1
    expected_length = len(prepare(Recording(speech, 16_000), 48_000, 1))
    assert len(prepare(Recording(clicked, 16_000), 48_000, 1)) == pytest.approx(expected_length, abs=4800)
