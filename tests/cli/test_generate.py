import os
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from dotsjax.audio.io import read_audio
from dotsjax.audio.output import encode_audio
from dotsjax.audio.synthetic import synthesize_test_audio
from dotsjax.cli import flags
from dotsjax.diagnostics import inference
from dotsjax.diagnostics.inference import compute_relative_error
from tests.support import golden, start_dotsjax


def test_edit_writes_the_references_waveform(prepared, checkpoints, tmp_path):
    request, output = prepared("edit")[1], tmp_path / "new directory/out.wav"
    process = start_dotsjax(
        *("edit", "--model", checkpoints("flow"), "--source-audio", request.source_audio, "--output", output),
        *("--instruction", request.instruction, "--max-generate-length", 10, "--noise", request.noise),
        *("--subtype", "FLOAT", "--precision", "float32", "--use-xvector"),
    )
    lines = process.communicate()[1].splitlines()
    assert process.returncode == 0
    assert "stopped at --max-generate-length 10" in lines[-2]
    assert all(word in lines[-1] for word in ("stop_reason length", "compile", "run"))
    assert compute_relative_error(soundfile.read(output)[0], golden("edit")["waveform"]) < 2e-5


def test_speak_equals_the_python_call_on_an_array(command, model, recordings, tmp_path):
    options = "--prompt-audio", recordings / "stereo.wav", "--seed", 5, "--max-generate-length", 4
    assert command("speak", "--text", "Hi", *options, "--output", tmp_path / "out.flac")[0] == 0
    expected = model.speak("Hi", prompt_audio=soundfile.read(recordings / "stereo.wav"), seed=5, max_generate_length=4)
    assert np.abs(soundfile.read(tmp_path / "out.flac")[0] - expected.audio).max() < 1e-4


def test_reaching_the_default_length_limit_is_a_failure_and_writes_nothing(command, tmp_path):
    status, error = command("speak", "--text", "Hi", "--output", tmp_path / "out.wav")
    assert (status, error.count("\n"), list(tmp_path.iterdir())) == (1, 1, [])
    assert "did not stop" in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--instruction", "a <foo>b</foo>"], "character 3: unknown tag <foo>"),
        (["--instruction", "<ins>a</ins>"], "source transcript is empty"),
        (["--source-audio", "absent\n.wav"], "cannot read absent"),
        (["--source-audio", "silent.wav"], "is silent"),
        (["--num-steps", "many"], "num_steps"),
        (["--num-step", "4"], "unrecognized arguments"),
        (["--precision", "float16"], "invalid choice"),
        (["--subtype", "FLOAT8"], "no subtype"),
        (["--output", "out.txt"], "audio format"),
        (["--output", "in.wav/out.wav"], "not a writable directory"),
        (["--output", "./in.wav"], "would overwrite the recording"),
    ],
)
def test_bad_input_gets_one_line_before_the_model_is_opened(
    command, recordings, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(flags, "open_model", lambda _: pytest.fail("the model was opened"))
    (tmp_path / "in.wav").write_bytes((recordings / "short.wav").read_bytes())
    soundfile.write("silent.wav", np.zeros(8000), 8000)
    status, error = command("edit", "--source-audio", "in.wav", "--instruction", "a b", *arguments)
    assert (status, error.count("\n")) == (2, 1)
    assert message in error
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.wav", "silent.wav"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "/no/such/folder"], "no checkpoint at"),
        (["--model", "someone/unreachable"], "cannot be fetched from the Hub"),
        (["--noise", "absent.npz"], "absent.npz"),
    ],
)
def test_other_errors_get_one_line(command, arguments, message):
    status, error = command("speak", "--text", "Hi", *arguments)
    assert (status > 0, error.count("\n")) == (True, 1)
    assert message in error


@pytest.mark.slow
def test_doctor_passes_here():
    checks = list(inference.run_checks())
    assert [check.name for check in checks if not check.passed] == []
    assert any(check.error > 1e-5 for check in checks)  # bfloat16 really ran


def test_doctor_fails_when_a_check_does(command, monkeypatch):
    monkeypatch.setattr(inference, "run_checks", lambda *_: [inference.Check("edit", float("nan"), 1e-4)])
    status, error = command("doctor")
    assert status == 1
    assert "--attention plain" in error


def test_m4a_from_stdin_is_edited_to_stdout(model, checkpoints):
    content = encode_audio(synthesize_test_audio(0.5, 16_000), 16_000, "M4A", None)
    arguments = "--source-audio", "-", "--instruction", "a b", "--max-generate-length", "10", "--output", "-"
    command = [sys.executable, "-m", "dotsjax", "edit", "--model", checkpoints("flow"), *arguments, "--format", "flac"]
    output = subprocess.run(command, input=content, capture_output=True, check=True).stdout
    expected = model.edit(content, "a b", max_generate_length=10).audio
    assert (output[:4], np.abs(read_audio(output).samples - expected).max() < 1e-4) == (b"fLaC", True)


@pytest.mark.parametrize(("given", "expected"), [({}, "2"), ({"TF_CPP_MIN_LOG_LEVEL": "0"}, "0")])
def test_xlas_warnings_are_hidden_unless_the_user_sets_its_log_level(given, expected):
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"} | given
    script = "import os, dotsjax.cli.main, jax; print(os.environ['TF_CPP_MIN_LOG_LEVEL'])"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == expected
