"""Live comparisons. Run with `pytest -m reference`, and DOTS_REFERENCE_PYTHON naming the reference's interpreter."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

import dotsjax
from convert.make_golden import reference_outputs
from convert.reference import default_python, run_reference, write_noise
from dotsjax.constants import BUNDLED
from dotsjax.diagnostics.inference import compute_relative_error
from dotsjax.text.closed_vocabulary import plain_instruction
from tests import cases
from tests.support import golden

pytestmark = pytest.mark.reference


@pytest.mark.parametrize("checkpoint", cases.CHECKPOINTS)
def test_the_live_reference_equals_dotsjax_and_the_golden_files(prepared, tmp_path, checkpoint):
    traces, _ = reference_outputs(default_python(), checkpoint, tmp_path)
    assert traces
    for name, trace in traces.items():
        model, request = prepared(name)
        assert compute_relative_error(model.run(request).audio, trace["waveform"]) < 2e-5, name
        assert compute_relative_error(golden(name)["waveform"], trace["waveform"]) < 2e-5, name


def test_a_checkpoint_survives_convert_export_and_the_references_own_saving(prepared, checkpoints, tmp_path):
    request, expected = prepared("meanflow")[1], golden("meanflow")["waveform"]
    dotsjax.convert(checkpoints("meanflow"), tmp_path / "converted")
    dotsjax.export(tmp_path / "converted", tmp_path / "exported")
    case = {"request": request.model_dump(exclude_unset=True)}
    traces, _ = run_reference(default_python(), tmp_path / "exported", {"case": case}, save_as=tmp_path / "saved")
    assert compute_relative_error(traces["case"]["waveform"], expected) < 2e-5
    assert compute_relative_error(dotsjax.load(tmp_path / "saved").run(request).audio, expected) < 2e-5


def test_the_reference_speaks_alike_with_a_model_trained_from_scratch(synthetic, recordings, tmp_path):
    """Which has a SentencePiece vocabulary and no speaker encoder."""
    from dotsjax.training.config import read_config
    from dotsjax.training.trainer import train

    data = "synthetic=0", f"model.checkpoint={synthetic / 'model'}", f"data.sources=[{synthetic / 'prepared'}]"
    train(read_config(Path(__file__).parents[1] / "configs/smoke.yaml", data), tmp_path / "run", steps=5)
    dotsjax.export(tmp_path / "run", tmp_path / "exported")
    model = dotsjax.load(tmp_path / "run")
    request = cases.Case("", cases.edit("short", 10, "red <del>go</del> Zoë")).request(
        recordings, write_noise(tmp_path / "noise.npz", model.config)
    )
    traces, _ = run_reference(default_python(), tmp_path / "exported", {"case": {"request": request}})
    assert compute_relative_error(model.run(dotsjax.Edit(**request)).audio, traces["case"]["waveform"]) < 2e-5


def test_the_reference_makes_the_demos_edits_with_the_trained_weights(tmp_path):
    """The bound is wide because this decoder adds the pitch up to a phase, and so every rounding error with it."""
    dotsjax.export("nano", tmp_path / "exported")
    model, requests = dotsjax.load("nano"), {}
    noise = write_noise(tmp_path / "noise.npz", model.config)
    for row in map(json.loads, (BUNDLED / "demo.jsonl").read_text().splitlines()):
        instruction = plain_instruction(dotsjax.Instruction.parse(row["instruction"]), model.config.words, None)
        requests[row["id"]] = {
            "source_audio": BUNDLED / row["source_audio"],
            "instruction": instruction,
            "noise": noise,
        }
    traces, _ = run_reference(default_python(), tmp_path / "exported", {n: {"request": r} for n, r in requests.items()})
    errors = {
        n: compute_relative_error(model.run(dotsjax.Edit(**r)).audio, traces[n]["waveform"])
        for n, r in requests.items()
    }
    print(errors)
    assert statistics.median(errors.values()) < 2e-3, errors
    assert max(errors.values()) < 3e-2, errors


def test_transcripts_of_many_instructions(checkpoints):
    instructions = cases.random_instructions(20_000, seed=1)
    _, summary = run_reference(default_python(), checkpoints("flow"), {}, instructions=instructions)
    for text, expected in zip(instructions, summary["transcripts"], strict=True):
        found = dotsjax.Instruction.parse(text)
        assert [found.source_text, found.target_text, found.uses_speaker_vector] == expected, text


def test_verify_reports_every_stage(checkpoints, recordings):
    script = Path(__file__).parents[1] / "convert/verify.py"
    request = "--source-audio", recordings / "medium.wav", "--instruction", 'a <pitch semitones="3">b</pitch>'
    done = subprocess.run(
        [sys.executable, script, "--model", checkpoints("flow"), *request], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(stage in done.stdout for stage in ("VAE encoder", "DiT", "stop head", "whole generation"))
