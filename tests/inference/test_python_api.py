"""The forms of input and output that Python callers use."""

import base64
import contextlib
import importlib.metadata
import io
import re
import sqlite3
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

import dotsjax
from dotsjax import Edit, GenerationError, InputError, Instruction, Result, Speak
from dotsjax.audio.io import read_audio
from dotsjax.audio.synthetic import synthesize_test_audio
from dotsjax.cli.main import main

INSTRUCTION = 'a <pitch semitones="3">b</pitch>'
REQUEST = Speak(text="Hi", max_generate_length=2)
RESULT = Result(synthesize_test_audio(0.5, 16_000), 16_000, "stop", REQUEST)


def test_every_form_of_a_recording_gives_the_same_samples(recordings):
    path = recordings / "short.wav"
    content, (samples, sample_rate) = path.read_bytes(), read_audio(path)
    decoded = SimpleNamespace(data=samples[None], sample_rate=sample_rate)
    with path.open("rb") as file:
        sources = [
            *(content, bytearray(content), io.BytesIO(content), file),
            {"array": samples.tolist(), "sampling_rate": sample_rate, "path": "elsewhere.wav"},
            {"bytes": content, "path": "elsewhere.wav"},
            {"bytes": None, "path": str(path)},
            SimpleNamespace(get_all_samples=lambda: decoded),
            Result(samples, sample_rate, "stop", REQUEST),
        ]
        requests = [Edit(source_audio=source, instruction="a") for source in sources]
    for request in requests:
        np.testing.assert_equal(read_audio(request.source_audio), (samples, sample_rate))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros(10), r"the pair \(samples, sample_rate\).*not ndarray"),
        (io.StringIO("RIFF"), "text mode"),
        (Result(np.zeros(0, "f"), 1, "error", REQUEST, error=GenerationError("why")), "request failed: why"),
    ],
)
def test_other_objects_are_refused(source, message):
    with pytest.raises(InputError, match=message):
        Edit(source_audio=source, instruction="a")


def test_a_result_is_edited_with_a_parsed_instruction(model):
    actual = model.edit(RESULT, Instruction.parse(INSTRUCTION), max_generate_length=9)
    expected = model.edit((RESULT.audio, RESULT.sample_rate), INSTRUCTION, max_generate_length=9)
    np.testing.assert_array_equal(actual.audio, expected.audio)


def test_a_request_keeps_the_samples_that_it_was_built_with():
    buffer = synthesize_test_audio(0.5, 16_000)
    request = Edit(source_audio=(buffer, 16_000), instruction="a", noise={"flow": buffer})
    buffer[:] = synthesize_test_audio(0.5, 16_000, seed=1)
    np.testing.assert_equal([request.source_audio[0], request.noise["flow"]], [RESULT.audio] * 2)


@pytest.mark.parametrize(("last", "error_type"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: "text", InputError)])
def test_the_requests_before_an_iterators_error_get_their_results(model, last, error_type):
    results = model.generate((REQUEST if index < 20 else last() for index in range(30)), slots=1)
    assert [(result.index, result.status) for result in map(next, [results] * 20)] == [(i, "ok") for i in range(20)]
    with pytest.raises(error_type):
        next(results)


def test_an_iterator_that_is_bound_to_its_thread_needs_read_ahead(model):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        assert next(model.generate((REQUEST for _ in database.execute("select 1")), read_ahead=True)).status == "ok"
        with pytest.raises(sqlite3.ProgrammingError, match="read_ahead=True"):
            next(model.generate(REQUEST for _ in database.execute("select 1")))


def test_a_result_is_saved_to_a_file_object(tmp_path):
    RESULT.save(wav := io.BytesIO(), "FLOAT")
    RESULT.save(flac := io.BytesIO(), format="flac")
    with (tmp_path / "named.ogg").open("wb") as file:
        RESULT.save(file)
    np.testing.assert_array_equal(read_audio(wav.getvalue()).samples, RESULT.audio)
    assert (flac.getvalue()[:4], soundfile.info(tmp_path / "named.ogg").format) == (b"fLaC", "OGG")


def test_a_notebook_shows_a_player_or_the_error_as_text():
    (encoded,) = re.fullmatch(
        r'<audio controls src="data:audio/wav;base64,(.*)"></audio>', RESULT._repr_html_()
    ).groups()
    np.testing.assert_allclose(read_audio(base64.b64decode(encoded)).samples, RESULT.audio, atol=1e-4)
    failed = Result(np.zeros(0, "f"), 1, "error", REQUEST, error=InputError("unknown tag <b>"))
    assert failed._repr_html_() == "<pre>Failed: unknown tag &lt;b&gt;</pre>"


def test_the_version_is_that_of_the_package(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"dotsjax {dotsjax.__version__}\n"
    assert dotsjax.__version__ == importlib.metadata.version("dotsjax")
