import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import dotsjax
from dotsjax import CheckpointError, InputError
from dotsjax.checkpoint.latent_stats import read_stats
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.checkpoint.torch_checkpoint import TENSOR_FILES
from dotsjax.diagnostics.inference import compute_relative_error
from dotsjax.model.network import flatten_weights


def change_tensors(path, change):
    tensors = load_file(path)
    change(tensors)
    save_file(tensors, path)


@pytest.fixture
def source(checkpoints, tmp_path):
    return shutil.copytree(checkpoints("meanflow"), tmp_path / "source")


@pytest.fixture(scope="module")
def converted(checkpoints, tmp_path_factory):
    root = tmp_path_factory.mktemp("with a space")
    source = shutil.copytree(checkpoints("meanflow"), root / "source")
    change_tensors(
        source / "model.safetensors", lambda t: t.update(input_mask_embedding=t["llm.model.norm.weight"] * 3)
    )
    dotsjax.convert(source, root / "converted")
    return source, root / "converted"


def test_a_round_trip_is_bit_exact_where_nothing_was_folded(converted, tmp_path):
    source, directory = converted
    dotsjax.export(directory, tmp_path / "back")
    for file in TENSOR_FILES:
        before, after = load_file(source / file), load_file(tmp_path / "back" / file)
        assert before.keys() == after.keys()
        for name, tensor in before.items():
            assert (tensor.dtype, tensor.shape) == (after[name].dtype, after[name].shape)
            if name.endswith("weight_v"):
                directions = [v / np.linalg.norm(v, axis=(1, 2), keepdims=True) for v in (after[name], tensor)]
                assert compute_relative_error(*directions) < 2e-7
            elif name.endswith("weight_g"):
                assert compute_relative_error(after[name], tensor) < 2e-7
            else:
                assert tensor.tobytes() == after[name].tobytes(), name
    for file in ("config.json", "llm_config.json", "tokenizer.json", "tokenizer_config.json", "latent_stats.pt"):
        assert (source / file).read_bytes() == (tmp_path / "back" / file).read_bytes()


def test_both_kinds_of_directory_load_the_same_weights(converted, models):
    ours, theirs = dotsjax.load(converted[1]), models("meanflow")
    found, expected = (flatten_weights(model.get_replica().network) for model in (ours, theirs))
    assert all(np.array_equal(found[name], weight) for name, weight in expected.items())
    assert (
        ours.checkpoint.get_model_digest()
        == open_checkpoint(converted[0]).get_model_digest()
        != models("flow").checkpoint.get_model_digest()
    )


def test_a_converted_directory_restores_onto_any_mesh_without_torch(converted):
    script = """
import sys, jax, numpy as np
from dotsjax.checkpoint.restore import restore
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.runtime.sharding import make_mesh
checkpoint, name = open_checkpoint(sys.argv[1]), "core.dit.transformer.layers.up.weight"
for shape, shard in (("fsdp=4,tensor=2", (2, 24, 8)), ("data=2,fsdp=3", (2, 48, 32))):
    up = restore(checkpoint, make_mesh(jax.devices(), shape), "float32", unrolled=False).core.dit.transformer.layers.up
    assert up.weight[...].addressable_shards[0].data.shape == shard
    assert np.array_equal(up.weight[...], checkpoint.read(name).astype("float32"))
assert "torch" not in sys.modules
"""
    subprocess.run(
        [sys.executable, "-c", script, converted[1]], env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"}, check=True
    )


def test_all_wrong_tensors_are_named_at_once(source):
    def spoil(tensors):
        del tensors["dec_mi_layer.1.lstm.bias_hh_l1"]
        tensors["stray"] = tensors["post_proj.bias"] = np.zeros(3, np.float32)

    change_tensors(source / "vocoder.safetensors", spoil)
    change_tensors(source / "model.safetensors", lambda tensors: tensors.pop("hidden_proj.bias"))
    with pytest.raises(CheckpointError) as raised:
        open_checkpoint(source)
    for part in (
        "missing (2)",
        "bias_hh_l1",
        "hidden_proj.bias",
        "unexpected (1)",
        "stray",
        "post_proj.bias is [3], not [8]",
    ):
        assert part in str(raised.value)


@pytest.mark.parametrize("file", ["model.safetensors", "latent_stats.pt", "config.json", "tokenizer.json"])
def test_a_truncated_or_missing_file_is_named_and_nothing_is_written(source, tmp_path, file):
    os.truncate(source / file, (source / file).stat().st_size - 30)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=file):
            dotsjax.convert(source, tmp_path / "out")
        (source / file).unlink(missing_ok=True)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_damaged_or_newer_dotsjax_directory_is_refused(converted, tmp_path):
    directory = shutil.copytree(converted[1], tmp_path / "copy")
    largest = max(
        (path for path in (directory / "core").rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )
    os.truncate(largest, 100)
    with pytest.raises(CheckpointError, match="truncated or damaged"):
        dotsjax.load(directory)
    (directory / "dotsjax.json").write_text('{"format_version": 99}')
    with pytest.raises(CheckpointError, match="format version 99"):
        dotsjax.load(directory)


def test_files_as_other_writers_leave_them_are_read(source, models):
    # A header that is not padded, float32 tensors, a tied head written out, and transformers 5's rotary settings.
    def as_fine_tune(tensors):
        tensors.update({name: tensor.astype(np.float32) for name, tensor in tensors.items()})
        tensors["llm.lm_head.weight"] = tensors["llm.model.embed_tokens.weight"]

    change_tensors(path := source / "model.safetensors", as_fine_tune)
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    path.write_bytes((end - 7).to_bytes(8, "little") + content[8:end] + b" " + content[end:])
    lm = json.loads((source / "llm_config.json").read_text())
    lm["rope_parameters"] = {"rope_theta": lm.pop("rope_theta"), "rope_type": "default"}
    (source / "llm_config.json").write_text(json.dumps(lm))

    found, expected = open_checkpoint(source), models("meanflow").checkpoint
    assert found.config == expected.config
    name = "core.lm.transformer.layers.qkv.weight"
    assert np.array_equal(found.read(name), expected.read(name).astype(np.float32))


def write_pickle(path, content):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("stats/data.pkl", content)
    return path


def test_latent_statistics_from_numpy_1_are_read(tmp_path):
    stats = {"mean": np.float32([[1, 2]]), "var": np.float64([[3, 170]]), "frames": np.int64(9)}
    old = pickle.dumps(stats, 2).replace(b"numpy._core", b"numpy.core")
    assert {k: v.tolist() for k, v in read_stats(write_pickle(tmp_path / "s.pt", old)).items()} == {
        "mean": [1, 2],
        "var": [3, 170],
    }


def test_a_pickle_cannot_run_code(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(CheckpointError, match="mkdir, which is not allowed"):
        read_stats(write_pickle(tmp_path / "s.pt", pickle.dumps({"mean": Call()}, 2)))
    assert not (tmp_path / "ran").exists()


def test_a_directory_is_replaced_only_when_asked_and_only_if_it_is_a_checkpoint(source, checkpoints, tmp_path):
    with pytest.raises(InputError, match="--overwrite"):
        dotsjax.export(checkpoints("flow"), source)
    for overwrite in (False, True):
        with pytest.raises(InputError, match="is not a checkpoint"):
            dotsjax.export(checkpoints("flow"), tmp_path, overwrite=overwrite)
    with pytest.raises(InputError, match="holds the source"):
        dotsjax.export(source, source, overwrite=True)
    assert open_checkpoint(source).config.meanflow.enabled
    dotsjax.export(checkpoints("flow"), source, overwrite=True)
    assert not open_checkpoint(source).config.meanflow.enabled
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_hub_id_is_resolved_with_its_revision(checkpoints, tmp_path, monkeypatch):
    from huggingface_hub import constants

    commit, repository = "a" * 40, tmp_path / "models--someone--editor"
    shutil.copytree(checkpoints("meanflow"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert open_checkpoint("someone/editor", "v2").config.meanflow.enabled
    with pytest.raises(CheckpointError, match="cannot be fetched from the Hub"):
        open_checkpoint("someone/editor", "v3")
