"""Whole runs, in this process."""

import json
import shutil

import numpy as np
import pytest
import soundfile

import dotsjax
from dotsjax.checkpoint.base import DerivedCheckpoint
from dotsjax.checkpoint.orbax_checkpoint import Tree
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.data import features, records
from dotsjax.data.dataset import PreparedDataset
from dotsjax.model.network import Network, flatten_weights
from dotsjax.training.config import OptimizerSettings, read_config
from dotsjax.training.initial_checkpoint import create_initial_checkpoint
from dotsjax.training.train_step import TrainStep
from dotsjax.training.trainer import train
from dotsjax.training.weights import shape_only_core, trained_names
from tests.support import find_largest_file, invert_bytes, read_metrics, saved_bytes


@pytest.fixture(scope="module", autouse=True)
def share_compiled_steps():
    """Runs whose configs differ only in keys that the host reads would compile the same step."""
    host_keys = {"steps", "keep_every", "keep_checkpoints", "checkpoint_every", "max_skipped_in_a_row"}
    executables, compile_step = {}, TrainStep.compile

    def get_executable(step, family_count):
        key = step.model.model_dump_json(), step.config.model_dump_json(exclude=host_keys), step.row_size, family_count
        if key not in executables:
            executables[key] = compile_step(step, family_count)
        return executables[key]

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(TrainStep, "compile", get_executable)
        yield


@pytest.fixture(scope="module")
def finished(training_config, tmp_path_factory):
    train(read_config(training_config), directory := tmp_path_factory.mktemp("run"))
    return directory


@pytest.fixture
def run(command, training_config, tmp_path):
    return lambda *more, directory=tmp_path / "run": command("train", training_config, "--output-dir", directory, *more)


def steps_in(directory):
    return sorted(int(path.name) for path in (directory / "checkpoints").iterdir())


def test_a_run_learns_logs_each_step_and_keeps_its_last_checkpoints(finished):
    metrics = read_metrics(finished)
    assert [line["step"] for line in metrics] == list(range(1, 9))
    assert metrics[-1]["flow_loss"] < 0.8 * metrics[0]["flow_loss"]
    for line in metrics:
        assert line["loss"] == pytest.approx(line["flow_loss"] + line["stop_loss"] + line["cross_entropy_loss"])
        assert min(line[key] for key in ("gradient_norm", "audio_hours_per_second", "mfu", "padding")) > 0
        assert line["input_wait_seconds"] <= line["seconds"]
    assert steps_in(finished) == [4, 6, 8]
    assert b"flow_loss" in next((finished / "tensorboard").iterdir()).read_bytes()


def test_a_resumed_run_ends_bit_identical(run, finished, tmp_path):
    assert run("--steps", 3, "keep_every=3")[0] == 0
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": 0}\n{"step": 5, "lo')  # as a kill leaves it
    status, said = run("keep_checkpoints=1", "keep_every=3")
    assert (status, "resuming after step 3" in said) == (0, True)
    assert saved_bytes(tmp_path / "run", 8) == saved_bytes(finished, 8)
    assert [m["loss"] for m in read_metrics(tmp_path / "run")] == [m["loss"] for m in read_metrics(finished)]
    assert steps_in(tmp_path / "run") == [3, 6, 8]
    assert run()[0] == 0
    assert len(read_metrics(tmp_path / "run")) == 8


def test_the_model_flag_names_the_checkpoint_and_an_unknown_flag_is_named_alone(run):
    status, said = run("--model", "nano")
    assert (status, "prepared with another VAE" in said) == (2, True)
    assert "unrecognized arguments: --modle (" in run("seed=1", "--modle")[1]


def test_a_run_directory_loads_and_exports(finished, tmp_path):
    trained, name = Tree(finished / "checkpoints/8/weights"), "core.dit.output.weight"
    dotsjax.export(finished, tmp_path / "exported")
    latest, earlier, exported = map(open_checkpoint, (finished, finished / "checkpoints/6", tmp_path / "exported"))
    np.testing.assert_array_equal(exported.read(name), trained.read([name])[name])
    assert not np.array_equal(earlier.read(name), latest.read(name))
    assert (
        len(
            {
                latest.get_model_digest(),
                earlier.get_model_digest(),
                open_checkpoint(finished / "start").get_model_digest(),
            }
        )
        == 3
    )
    assert (tmp_path / "exported/speaker_encoder.safetensors").stat().st_size > 20e6  # a placeholder
    with pytest.raises(dotsjax.InputError, match="no speaker encoder"):
        dotsjax.load(finished).speak("red", prompt_audio=(np.sin(np.arange(8000.0)), 16_000))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.learning_rat=1", "optimizer: unknown key 'learning_rat'; did you mean 'learning_rate'"),
        ("rows", "write key=value"),
        ("rows=3", "multiple of accumulation"),
        ("mesh.fsdp=2", "does not divide the 1 devices"),
        ("data.sources=[]", "data.sources is empty"),
        ("data.sources=[nowhere]", "run `dotsjax prepare`"),
        ("attention=splash", "needs a TPU"),
        ("freeze=[lm.layers]", "matches nothing"),
        ("freeze=['*']", "no weight to train"),
        ("samples=[{txt: a}]", "samples.0: speak has no option 'txt'"),
    ],
)
def test_a_bad_config_is_refused_before_anything_is_written(run, tmp_path, override, message):
    status, said = run("sample_every=1", override)
    assert (status, said.count("\n")) == (2, 1)
    assert message in said
    assert {path.name for path in tmp_path.glob("run/*")} <= {"locks"}


def test_data_of_another_vae_is_refused_and_an_exported_vae_is_the_same(run, checkpoints, synthetic, tmp_path):
    assert "prepared with another VAE" in run(f"model.checkpoint={checkpoints('stops')}")[1]
    dotsjax.export(synthetic / "model", tmp_path / "exported")
    PreparedDataset([synthetic / "prepared"]).check_encoders(open_checkpoint(tmp_path / "exported"), speaker=False)


def test_a_resume_under_another_model_or_data_is_refused(run, finished, synthetic, checkpoints, tmp_path):
    data = shutil.copytree(synthetic / "prepared", tmp_path / "moved")
    before = saved_bytes(finished, 8), (finished / "train.json").read_text()
    for override, message in {
        "seed=1": "has seed=0, not 1",
        "data.weights.tts=3": "data.weights.tts",
        "lora.rank=2": "lora",
        "optimizer.kind=muon": "optimizer.kind=adamw, not muon",
        f"data.sources=[{data}, {data}]": "other data",
        f"model.checkpoint={checkpoints('flow')}": "another model",
    }.items():
        status, said = run(override, "steps=9", directory=finished)
        assert (status, message in said) == (2, True), said
    assert before == (saved_bytes(finished, 8), (finished / "train.json").read_text())
    assert run(f"data.sources=[{data}]", directory=shutil.copytree(finished, tmp_path / "copy"))[0] == 0


def test_a_damaged_checkpoint_is_named_and_not_deleted(run, finished, tmp_path):
    directory = shutil.copytree(finished, tmp_path / "run")
    for file in (directory / "checkpoints/8/weights").glob("**/d/*"):
        file.write_bytes(b"")
    assert "move it away" in run("--steps", 9)[1]
    assert steps_in(directory) == [4, 6, 8]


def test_a_non_finite_step_is_skipped_and_a_run_of_them_stops_training(run, finished, tmp_path, monkeypatch):
    directory, make = shutil.copytree(finished, tmp_path / "run"), features.make_features
    monkeypatch.setattr(features, "make_features", lambda *given, **named: make(*given, **named | {"time": np.inf}))
    status, said = run("--steps", 20, "max_skipped_in_a_row=3")
    assert (status, "not finite, in 3 steps in a row" in said) == (1, True)
    assert [(line["loss"], line["skipped_steps"]) for line in read_metrics(directory)[8:]] == [
        (None, n) for n in (1, 2, 3)
    ]
    assert saved_bytes(directory, 10) == saved_bytes(finished, 8)


def test_data_that_goes_out_of_reach_stops_the_run_before_it_harms_it(run, finished, tmp_path, monkeypatch):
    def out_of_reach(*_):
        raise RuntimeError("gone")

    directory = shutil.copytree(finished, tmp_path / "run")
    monkeypatch.setattr(records, "read_record", out_of_reach)
    status, said = run("--steps", 99)
    assert (status, "mostly bad" in said, ".array_record: RuntimeError: gone" in said) == (2, True, True)
    assert len(read_metrics(directory)) < 16
    assert saved_bytes(directory, steps_in(directory)[-1]) == saved_bytes(finished, 8)


@pytest.mark.slow
def test_lora_trains_only_its_adapters_and_loads_as_one_model(run, tmp_path, synthetic):
    samples = [{"source_audio": str(synthetic / "audio/0.wav"), "instruction": "red <del>go</del>"}]
    lora = "lora.rank=2", "lora.targets=[lm.*.qkv, lm.*.up, dit.*.layers.down]", "unfreeze=[stop_head]"
    assert run(*lora, "validate_every=4", "sample_every=8", f"samples={json.dumps(samples)}")[0] == 0
    directory, metrics = tmp_path / "run", read_metrics(tmp_path / "run")
    start, trained = open_checkpoint(synthetic / "model"), open_checkpoint(directory)
    changed = {
        name for name in flatten_weights(Network(start.config)) if (start.read(name) != trained.read(name)).any()
    }
    adapted = {f"core.{name}.weight" for name in ("lm.transformer.layers.qkv", "lm.transformer.layers.up")}
    assert {name for name in changed if "stop_head" not in name} == {
        *adapted,
        "core.dit.transformer.layers.down.weight",
    }
    assert [line["step"] for line in metrics if "validation_stop_accuracy" in line] == [4, 8]
    assert len(soundfile.read(directory / "samples/8-0.wav")[0]) > 0

    # Merged into the weights, the adapters give the loss that they gave beside them.
    merged = f"model.checkpoint={directory}", "optimizer.learning_rate=0", "validate_every=1", "--steps", 1
    assert run(*merged, directory=tmp_path / "merged")[0] == 0
    (found,) = read_metrics(tmp_path / "merged")
    assert found["validation_loss"] == pytest.approx(metrics[-1]["validation_loss"], rel=1e-5)
    assert metrics[-1]["validation_flow_loss"] < 0.99 * metrics[3]["validation_flow_loss"]


def test_freezing_by_pattern(training_config, synthetic):
    config = read_config(training_config, ["freeze=[lm, '*.norm.weight']", "unfreeze=[lm.embedding]"])
    names = trained_names(shape_only_core(open_checkpoint(synthetic / "model").config, config, "float32"), config)
    assert [name for name in names if name.startswith("core.lm.")] == ["core.lm.embedding"]
    assert "core.dit.output.weight" in names
    assert "core.latent_mean" not in names
    config = read_config(training_config, ["lora.rank=2", "freeze=['*.adapter.down']"])
    with pytest.raises(dotsjax.InputError, match="one half"):
        trained_names(shape_only_core(open_checkpoint(synthetic / "model").config, config, "float32"), config)


def test_a_meanflow_checkpoint_starts_as_the_flow_model_that_it_holds(
    training_config, synthetic, checkpoints, tmp_path
):
    source, dataset = open_checkpoint(checkpoints("meanflow")), PreparedDataset([synthetic / "prepared"])
    start = create_initial_checkpoint(source, read_config(training_config), dataset, tmp_path)
    assert isinstance(start, DerivedCheckpoint)
    assert not start.config.meanflow.enabled
    time, no_speaker = np.float32([[0.3]]), (np.zeros((1, 1, 512), "f"), np.zeros((1, 1), bool))
    plain, distilled = (dotsjax.Model(own).get_replica().network.core.dit for own in (start, source))
    expected = distilled.modulations(time, *no_speaker, duration=0 * time).output
    np.testing.assert_allclose(plain.modulations(time, *no_speaker).output, expected, atol=1e-5)


def test_the_schedule_and_the_papers_preset(request):
    config = read_config(request.config.rootpath / "configs/v5e-256.yaml")
    assert (config.optimizer, config.accumulation) == (OptimizerSettings(), 2)
    rates = [config.optimizer.rate(step, 100_000) / 2e-5 for step in (1, 500, 1000, 85_000, 92_500, 100_000, 100_500)]
    assert rates == pytest.approx([0.001, 0.5, 1, 1, 0.575, 0.15, 0.15])
    assert [config.optimizer.rate(step, 5000) / 2e-5 for step in (1000, 5000)] == pytest.approx([1, 0.15])


@pytest.mark.parametrize("frozen", ["[lm, semantic_encoder]", pytest.param("[]", marks=pytest.mark.slow)])
def test_muon_learns_and_resumes_bit_identical(run, tmp_path, frozen):
    overrides = "optimizer.kind=muon", "steps=4", f"freeze={frozen}"
    assert run(*overrides)[0] == 0
    assert run(*overrides, "--steps", 2, directory=tmp_path / "broken")[0] == 0
    assert run(*overrides, directory=tmp_path / "broken")[0] == 0
    assert saved_bytes(tmp_path / "broken", 4) == saved_bytes(tmp_path / "run", 4)
    first, *_, last = read_metrics(tmp_path / "run")
    assert last["flow_loss"] < first["flow_loss"]


@pytest.mark.parametrize("tree", ["weights", "optimizer"])
def test_overwritten_bytes_in_a_checkpoint_fail_its_checksum(run, finished, tmp_path, tree):
    directory = shutil.copytree(finished, tmp_path / "run")
    damaged = invert_bytes(find_largest_file(directory / "checkpoints/8" / tree))
    status, message = run("--steps", 9)
    assert (status, f"{damaged} is missing, truncated or damaged" in message, "checksum" in message) == (1, True, True)
    assert len(read_metrics(directory)) == 8


def test_an_interrupted_save_is_removed_and_a_users_directory_is_not(run, finished, tmp_path):
    steps = shutil.copytree(finished, tmp_path / "run") / "checkpoints"
    for name in ("9/weights/d", "best/weights", "2026/photos"):
        (steps / name).mkdir(parents=True)
    assert "2026 was not written by dotsjax train" in run("--steps", 9)[1]
    (steps / "2026").rename(steps / "photos")
    assert run("--steps", 9)[0] == 0
    assert {path.name for path in steps.iterdir()} == {"6", "8", "9", "best", "photos"}


def test_presets_are_found_by_name_outside_the_checkout(request, tmp_path, monkeypatch):
    expected = read_config(request.config.rootpath / "configs/lora.yaml")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lora").mkdir()  # an output directory of that name
    (tmp_path / "mine.yaml").write_text("base: lora")
    assert read_config("lora") == read_config("configs/lora.yaml") == read_config("mine.yaml") == expected
    with pytest.raises(dotsjax.InputError, match="neither a file nor a preset; did you mean 'lora'"):
        read_config("lorra")
