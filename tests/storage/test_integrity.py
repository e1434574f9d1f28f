"""Damaged or stale data is rebuilt or refused, and never used."""

import json
import re
import shutil

import pytest

import dotsjax
from dotsjax import CheckpointError, InputError
from dotsjax.evaluation.job import score_run
from dotsjax.pairs.job import PairJob
from dotsjax.storage.checksums import CHECKSUMS_FILE, compute_file_checksum
from tests import tones
from tests.support import find_largest_file, invert_bytes, read_results, write_manifest

EDIT_ROW = {"id": "a", "source_audio": "a.wav", "instruction": "red <del>go</del>", "max_generate_length": 12}


@pytest.mark.parametrize("rewrite", [dotsjax.convert, dotsjax.export])
def test_a_damaged_tensor_is_named_and_a_checkpoint_without_checksums_loads(rewrite, synthetic, tmp_path):
    rewrite(synthetic / "model", directory := tmp_path / "model")
    path = find_largest_file(directory / "core") if rewrite is dotsjax.convert else directory / "model.safetensors"
    content = path.read_bytes()
    invert_bytes(path, 65_536)
    with pytest.raises(CheckpointError, match=f"{re.escape(str(path))} .* checksum"):
        dotsjax.load(directory)
    path.write_bytes(content)
    (directory / CHECKSUMS_FILE).unlink()
    assert dotsjax.load(directory).sample_rate == 16_000


def test_a_local_copy_of_a_buckets_object_is_verified_by_crc32c(tmp_path):
    (tmp_path / "a").write_bytes(b"123456789")
    assert compute_file_checksum(tmp_path / "a", like="crc32c:") == "crc32c:4waSgw=="  # the standard check value


def test_batch_regenerates_after_a_config_edit_or_damage_and_loses_no_audio(command, synthetic, tmp_path):
    dotsjax.convert(synthetic / "model", model := tmp_path / "model")
    manifest = write_manifest(tmp_path / "rows.jsonl", [{"id": "a", "text": "red", "max_generate_length": 2}])
    audio, config = tmp_path / "out/audio/a.wav", json.loads((model / "llm_config.json").read_text())

    def run_batch():
        return command("batch", manifest, "--output-dir", tmp_path / "out", "--model", model, "--subtype", "FLOAT")[1]

    assert "1 made" in run_batch()
    original = audio.read_bytes()
    (model / "llm_config.json").write_text(json.dumps(config | {"rope_theta": 100.0}))
    assert ("1 made, 0 kept" in run_batch(), audio.read_bytes() == original) == (True, False)
    (model / "llm_config.json").write_text(json.dumps(config, indent=4))
    assert ("0 made, 1 kept" in run_batch(), audio.read_bytes() == original) == (True, True)
    damaged = invert_bytes(audio).read_bytes()
    assert "1 made, 0 kept" in run_batch()
    assert damaged in [path.read_bytes() for path in tmp_path.glob("out/superseded/*")]


def test_score_notices_a_replaced_source_and_a_damaged_output(command, tmp_path):
    for name in "ab":
        tones.write_row(tmp_path, name, "red go")
    metadata = {"speaker": "ann", "remarks": "clear", "category": ["a list"], "language": "en"}
    rows = [EDIT_ROW | metadata, EDIT_ROW | {"id": "b", "source_audio": "b.wav"}]
    status, messages = command("batch", write_manifest(tmp_path / "rows.jsonl", rows), "--output-dir", tmp_path / "out")
    assert (status, "no effect on the audio: category, language, remarks, speaker" in messages) == (0, True)
    assert metadata.items() <= read_results(tmp_path / "out")[0].items()

    tones.write_row(tmp_path, "b", "red stop")
    report = score_run(tmp_path / "out", tones.ToneAnalysisModels())
    assert [(case["id"], case["category"]) for case in report["cases"]] == [("a", "text")]
    assert [(row["id"], "b.wav has changed" in row["reason"]) for row in report["unscored"]] == [("b", True)]
    invert_bytes(tmp_path / "out/audio/a.wav")
    with pytest.raises(InputError, match=r"a\.wav does not match its checksum"):
        score_run(tmp_path / "out", tones.ToneAnalysisModels())


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("audio/*/pause0.wav", invert_bytes),
        ("audio/*/original.wav", lambda path: path.unlink()),
        ("records/*", invert_bytes),
    ],
)
def test_pairs_rebuilds_a_damaged_row(tmp_path, pattern, damage):
    manifest = write_manifest(tmp_path / "rows.jsonl", [tones.write_row(tmp_path, "a", "red green blue")])
    PairJob(manifest, tmp_path / "out", tones.ToneAnalysisModels(), families=["pause"]).run(None, 1)
    content = (path := next((tmp_path / "out").glob(pattern))).read_bytes()
    damage(path)
    PairJob(manifest, tmp_path / "out", tones.ToneAnalysisModels(), families=["pause"]).run(None, 1)
    assert path.read_bytes() == content


@pytest.mark.parametrize("content", [None, b"truncated"])
def test_train_refuses_data_with_a_lost_shard(command, training_config, synthetic, tmp_path, content):
    shard = shutil.copytree(synthetic / "prepared", tmp_path / "data") / "shards/000001.array_record"
    shard.write_bytes(content) if content else shard.unlink()
    sources = f"data.sources=[{tmp_path / 'data'}]"
    status, message = command("train", training_config, "--output-dir", tmp_path / "run", sources)
    assert (status, f"{shard} is missing or truncated" in message, (tmp_path / "run").exists()) == (2, True, False)
