"""The digests in users' files have the values of commit 039c83c, whatever fields are added or renamed."""

import json

import numpy as np
import pytest
from flax import nnx
from pydantic import Field, create_model

from dotsjax import Edit, Speak
from dotsjax.batch.fingerprint import compute_item_digests
from dotsjax.checkpoint.base import read_json
from dotsjax.checkpoint.config_digest import serialize_config
from dotsjax.checkpoint.fingerprint import fingerprint
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.data.dataset import PreparedDataset
from dotsjax.model import network
from dotsjax.model.config import DiTConfig, ModelConfig
from dotsjax.model.layers import make_abstract_param
from dotsjax.prepare.config import PrepareConfig
from dotsjax.training.config import Scratch, read_config
from dotsjax.training.initial_checkpoint import create_initial_checkpoint, read_stored_config, serialize_scratch
from dotsjax.training.weights import initialize_weight

SETTINGS = {"model": "a", "precision": "float32", "subtype": "PCM_16"}


def compute_fingerprint(request):
    return compute_item_digests(request, SETTINGS, "", lambda path: f"digest of {path}").fingerprint


def extend_model(model_class, **fields):
    return create_model(f"Extended{model_class.__name__}", __base__=model_class, **fields)


def rename_field(model_class, old_name, new_name):
    """The class after a refactoring that renames an attribute, moves it to the front and keeps its key as the alias."""
    fields = {name: (field.annotation, field) for name, field in model_class.model_fields.items()}
    annotation, field = fields.pop(old_name)
    renamed = annotation, Field(field.default, alias=field.alias or old_name)
    return create_model("Renamed", **{new_name: renamed}, **fields)


def test_model_identities_and_fingerprints(stored, expected, tmp_path):
    assert (
        open_checkpoint("pytorch").get_model_digest()
        == open_checkpoint("checkpoint").get_model_digest()
        == expected["identity"]
    )
    assert fingerprint(open_checkpoint("pytorch"), "encoder") == pytest.approx(expected["vae"], abs=1e-6)
    for name in ("lora", "scratch"):
        assert open_checkpoint(f"{name} run").get_model_digest() == expected[name]["identity"]
    corpus = PreparedDataset(["prepared"])
    assert corpus.digest == read_json(stored / "lora run/train.json")["data"]
    (start_directory := tmp_path / "new start").mkdir()
    start = create_initial_checkpoint(
        open_checkpoint("checkpoint"), read_config("scratch.yaml"), corpus, start_directory
    )
    assert start.get_model_digest() == expected["scratch"]["start_identity"]
    name = "core.dit.input.weight"
    np.testing.assert_array_equal(initialize_weight(name, (8, 8), 0), open_checkpoint("scratch run/start").read(name))


@pytest.mark.parametrize(
    ("name", "expected_identity"),
    [("flow", "7037d2fd4c1925d6"), ("scm", "31aa3a2b7ff99fe9"), ("other", "e25bb07417e6f91b")],
)
def test_identities_of_other_configs(checkpoints, name, expected_identity):
    assert open_checkpoint(checkpoints(name)).get_model_digest()[:16] == expected_identity


def test_the_speaker_encoders_fingerprint(checkpoints):
    assert fingerprint(open_checkpoint(checkpoints("flow")), "speaker")[:2] == pytest.approx(
        [-5.429545901, 31.032697914], abs=1e-6
    )


def test_a_new_or_renamed_config_field_changes_no_identity(stored):
    checkpoint = open_checkpoint("pytorch")
    values, expected = read_stored_config(checkpoint), serialize_config(checkpoint.config)
    values["llm"]["rope_type"] = "default"
    extended_dit = extend_model(DiTConfig, window=(int, 0))
    extended = extend_model(ModelConfig, can_infill=(bool, False), dit=(extended_dit, Field(alias="DiT")))
    assert serialize_config(extended(**values)) == expected
    assert serialize_config(rename_field(ModelConfig, "most_words", "max_word_count")(**values)) == expected
    assert serialize_config(rename_field(ModelConfig, "vae", "codec")(**values)) == expected
    assert serialize_config(extended(**values, can_infill=True)) != expected
    assert serialize_config(extended(**values | {"DiT": values["DiT"] | {"window": 8}})) != expected


def test_a_new_or_renamed_request_option_changes_no_fingerprint():
    edit, speech = {"source_audio": "in.wav", "instruction": "a <del>你</del>"}, {"text": "a", "seed": 3}
    assert compute_fingerprint(Edit(**edit))[:16] == "74f7a477c1ebca75"
    assert compute_fingerprint(Speak(**speech))[:16] == "1e3f4711ad59472a"
    extended = extend_model(Edit, method=(str, "auto"))
    assert compute_fingerprint(extended(**edit)) == compute_fingerprint(Edit(**edit))
    assert compute_fingerprint(extended(**edit, method="infill")) != compute_fingerprint(Edit(**edit))
    assert compute_fingerprint(rename_field(Speak, "seed", "random_seed")(**speech)) == compute_fingerprint(
        Speak(**speech)
    )


def test_a_new_or_renamed_setting_changes_no_prepared_data_or_new_model(stored):
    recorded = read_json(stored / "prepared/preparing.json")
    recipe = extend_model(PrepareConfig, normalize=(bool, False))(shard_rows=3, held_out=0.3, noise_variants=1)
    assert json.dumps(recorded).endswith(json.dumps(recipe.to_json())[1:])
    expected = "Scratch(vocabulary=9, speaker_encoder=True, lm=None, semantic_encoder=None, dit=None)"
    assert serialize_scratch(extend_model(Scratch, tied=(bool, True))(vocabulary=9)) == expected
    assert serialize_scratch(rename_field(Scratch, "vocabulary", "vocabulary_size")(vocabulary=9)) == expected


def test_a_renamed_module_attribute_keeps_its_stored_name(monkeypatch):
    module = nnx.Dict({"residual_lstm": nnx.List([nnx.Dict({"bias": make_abstract_param(2)})])})
    monkeypatch.setitem(network.STORED_NAMES, "residual_lstm", "recurrence")
    assert list(network.flatten_weights(module)) == ["recurrence.0.bias"]
