import functools
import json
import os
import shutil
import tempfile

os.environ["JAX_PLATFORMS"] = "cpu"
if "DOTS_TEST_SPEECH" not in os.environ:  # only the tests of the judges download
    os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
from hypothesis import settings

import dotsjax
from convert.reference import write_noise
from tests import cases

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # One compilation cache for all workers and subprocesses, and not the user's own.
    if "DOTSJAX_CACHE" not in os.environ:
        os.environ["DOTSJAX_CACHE"] = directory = tempfile.mkdtemp(prefix="dotsjax-tests-")
        config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Executables and fixtures are shared within a process, so tests that need the same ones go to one worker."""
    for item in items:
        if not any(map(item.get_closest_marker, ("slow", "reference"))):
            item.add_marker(pytest.mark.xdist_group(choose_worker_group(item)))


def choose_worker_group(item):
    case = cases.CASES.get(getattr(item, "callspec", None) and item.callspec.params.get("name"))
    if case and case.checkpoint != "flow" and not case.checkpoint.startswith("stops"):
        return case.checkpoint
    if "synthetic" in item.fixturenames:
        return "training"
    uses_model = item.path.parent.name in ("inference", "model") or "model" in item.fixturenames
    return (
        "generation"
        if uses_model and item.path.parent.name not in ("engine", "nano", "stored_formats")
        else item.path.stem
    )


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return functools.cache(lambda name: cases.write_checkpoint(name, tmp_path_factory.mktemp(name) / "model"))


@pytest.fixture(scope="session")
def models(checkpoints):
    return functools.cache(lambda name, **options: dotsjax.load(checkpoints(name), **options))


@pytest.fixture(scope="session")
def model(models):
    return models("flow")


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    return cases.write_recordings(tmp_path_factory.mktemp("recordings"))


@pytest.fixture(scope="session")
def prepared(models, recordings, tmp_path_factory):
    """The model and the request of a named case."""

    def prepare(name):
        case = cases.CASES[name]
        model = models(case.checkpoint)
        fields = case.request(recordings, write_noise(tmp_path_factory.mktemp("noise") / "noise.npz", model.config))
        return model, (dotsjax.Speak if "text" in fields else dotsjax.Edit)(**fields)

    return prepare


@pytest.fixture(scope="session")
def synthetic(tmp_path_factory):
    """A directory with a tiny `model` that has no speaker encoder, `audio`, and `prepared` data of every family."""
    from dotsjax.training.synthetic import make_synthetic

    make_synthetic(directory := tmp_path_factory.mktemp("synthetic") / "made", 40)
    return directory


@pytest.fixture(scope="session")
def training_config(synthetic):
    """A small run on that data, with no validation or samples unless a test asks."""
    settings = {
        "model": {"checkpoint": str(synthetic / "model")},
        "data": {"sources": [str(synthetic / "prepared")], "row_patches": 48, "max_seconds": 6},
        "rows": 16,
        "steps": 8,
        "optimizer": {"learning_rate": 3e-3, "warmup_steps": 2, "decay_steps": 3},
        "checkpoint_every": 2,
        "validate_every": 0,
        "sample_every": 0,
        "remat": "none",
    }
    (path := synthetic / "config.yaml").write_text(json.dumps(settings))
    return path


@pytest.fixture
def command(capsys, monkeypatch, model):
    """Runs `dotsjax ...` in this process, on the loaded model unless another is named. Gives the status and stderr."""
    from dotsjax.cli import flags
    from dotsjax.cli.main import main

    open_model = flags.open_model
    monkeypatch.setattr(
        flags, "open_model", lambda o: open_model(o) if o.model_name_or_path != flags.DEFAULT_MODEL else model
    )

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, capsys.readouterr().err

    return run
