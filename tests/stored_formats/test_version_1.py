"""What the release at commit 039c83c stored opens and resumes, with nothing regenerated."""

import json

import numpy as np
import pytest

import dotsjax
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.evaluation.job import score_run
from dotsjax.jobs.manifest import ManifestFile
from dotsjax.model.network import Network, flatten_weights
from dotsjax.pairs.job import PairJob
from dotsjax.prepare.config import PrepareConfig
from dotsjax.prepare.job import PrepareJob
from tests import tones
from tests.support import invert_bytes, read_metrics, read_results, snapshot_files, write_manifest

INPUTS = ["utterances.jsonl", "scored/pairs.jsonl"]
CONFIG = PrepareConfig(shard_rows=3, held_out=0.3, noise_variants=1)


def run_prepare(directory, checkpoint):
    (job := PrepareJob(INPUTS, directory, CONFIG, noise="noise")).run(checkpoint)
    return job.summary


def get_file_identities(directory, pattern):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in directory.glob(pattern)}


def read_lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_a_checkpoint_loads_and_exports(stored):
    dotsjax.export("checkpoint", "exported")
    original, converted, exported = map(open_checkpoint, ("pytorch", "checkpoint", "exported"))
    for name in flatten_weights(Network(original.config)):
        np.testing.assert_array_equal(converted.read(name), original.read(name))
        np.testing.assert_allclose(np.float32(exported.read(name)), np.float32(original.read(name)), rtol=1e-5)


def test_batch_output_resumes_and_then_has_checksums(stored, command):
    def run_batch(manifest):
        return command("batch", manifest, "--output-dir", "batch", "--model", "checkpoint", "--slots", 1)[1]

    finished, superseded = get_file_identities(stored, "batch/audio/**/*.wav"), next(stored.glob("batch/superseded/*"))
    superseded_content = superseded.read_bytes()
    assert "2 made, 3 kept" in run_batch("batch.jsonl")
    assert len(finished) == 3
    assert finished.items() <= get_file_identities(stored, "batch/audio/**/*.wav").items()
    assert [row["status"] for row in read_results(stored / "batch")] == ["ok"] * 5
    invert_bytes(stored / "batch/audio/5.wav")
    assert "1 made, 4 kept" in run_batch("batch.jsonl")
    assert "0 made, 1 kept" in run_batch("superseded.jsonl")
    assert (stored / "batch/audio/edit.wav").read_bytes() == superseded_content


def test_pairs_resume(stored):
    finished = get_file_identities(stored, "pairs/audio/*/*.wav")
    PairJob("utterances.jsonl", "pairs", tones.ToneAnalysisModels(), families=["pause"]).run(None, 1)
    assert len(finished) == 4
    assert finished.items() < get_file_identities(stored, "pairs/audio/*/*.wav").items()
    assert read_lines(stored / "pairs/pairs.jsonl") == read_lines(stored / "scored/pairs.jsonl")


def test_prepared_data_resumes_and_a_lost_shard_keeps_its_digest(stored):
    expected, checkpoint = json.loads((stored / "prepared/prepared.json").read_text()), open_checkpoint("checkpoint")
    finished = get_file_identities(stored, "half prepared/shards/*")
    summary = run_prepare("half prepared", checkpoint)
    assert finished
    assert finished.items() < get_file_identities(stored, "half prepared/shards/*").items()
    assert (summary["shards"], summary["target_hours"]) == (expected["shards"], expected["target_hours"])

    (stored / "prepared/shards/000001.array_record").unlink()
    intact = get_file_identities(stored, "prepared/shards/00000[!1].*")
    assert run_prepare("prepared", checkpoint)["digest"] == expected["digest"]
    assert (stored / "prepared/shards/000001.array_record").exists()
    assert intact == get_file_identities(stored, "prepared/shards/00000[!1].*")


@pytest.mark.parametrize(("name", "has_commit_files"), [("lora", True), ("scratch", False)])
def test_a_training_run_resumes_to_the_losses_of_an_uninterrupted_one(
    stored, expected, command, name, has_commit_files
):
    run = stored / f"{name} run"
    for commit_file in () if has_commit_files else list(run.rglob("commit_success.txt")):  # as Orbax 0.12.0 saves
        commit_file.unlink()
    start, step = snapshot_files(run / "start"), snapshot_files(run / "checkpoints/2")
    status, messages = command("train", f"{name}.yaml", "--output-dir", run)
    assert (status, "resuming after step 2" in messages) == (0, True), messages
    assert [line["loss"] for line in read_metrics(run)] == pytest.approx(expected[name]["losses"], rel=1e-4)
    assert (start, step) == (snapshot_files(run / "start"), snapshot_files(run / "checkpoints/2"))


def test_scores_are_replaced_by_the_same_report(stored):
    expected = json.loads((stored / "scored/score.json").read_text())
    actual = score_run("scored", tones.ToneAnalysisModels(), page_cases=1)
    assert actual | {"summary": None, "cases": None} == expected | {"summary": None, "cases": None}
    assert actual["summary"]["all"]["system"].keys() == expected["summary"]["all"]["system"].keys()
    for actual_case, expected_case in zip(actual["cases"], expected["cases"], strict=True):
        assert list(actual_case) == list(expected_case)
        assert actual_case["operations"] == [pytest.approx(operation) for operation in expected_case["operations"]]


def test_a_shard_that_ignored_its_split_column_is_rebuilt(stored, monkeypatch):
    """The stored manifest stands in for one with that column, under its own digest."""
    checkpoint = open_checkpoint("checkpoint")
    digest = ManifestFile(INPUTS[0]).digest()
    rows = [row | {"split": "validation"} for row in read_lines(stored / "utterances.jsonl")]
    write_manifest(stored / "utterances.jsonl", rows)
    original_digest = ManifestFile.digest
    monkeypatch.setattr(ManifestFile, "digest", lambda f: digest if f._path == INPUTS[0] else original_digest(f))
    assert run_prepare("prepared", checkpoint)["examples"]["held_out/tts"] == 4
