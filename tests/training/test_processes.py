"""Runs in processes of their own: on simulated devices, on loopback, and killed."""

import signal
import socket
import time

import pytest

from tests.support import read_metrics, saved_bytes, start_dotsjax

pytestmark = pytest.mark.slow


def finish(*processes):
    for process in processes:
        said = process.communicate(timeout=400)[1]
        assert process.returncode == 0, said


@pytest.fixture
def start(training_config, tmp_path):
    def start(*more, devices=1):
        return start_dotsjax("train", training_config, "--output-dir", tmp_path, *more, devices=devices)

    return start


def hosts(start, *more):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return [start(*more, "--coordinator", address, "--num-processes", 2, "--process-id", n, devices=2) for n in (0, 1)]


@pytest.fixture(scope="module")
def unbroken(training_config, tmp_path_factory):
    finish(start_dotsjax("train", training_config, "--output-dir", directory := tmp_path_factory.mktemp("unbroken")))
    return directory


def assert_same_curve(directory, unbroken):
    found, expected = read_metrics(directory), read_metrics(unbroken)
    for key in ("step", "examples", "examples_checksum"):
        assert [line[key] for line in found] == [line[key] for line in expected]
    for key in ("flow_loss", "stop_loss", "gradient_norm"):
        assert [line[key] for line in found] == pytest.approx([line[key] for line in expected], rel=1e-4)


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def has_logged(directory, steps):
    return lambda: (path := directory / "metrics.jsonl").exists() and path.read_bytes().count(b"\n") >= steps


@pytest.mark.parametrize("mesh", ["{data: 8}", "{fsdp: 8}", "{data: 2, fsdp: 2, tensor: 2}"])
def test_eight_devices_follow_one(start, unbroken, tmp_path, mesh):
    finish(start(f"mesh={mesh}", "remat=full" if "fsdp" in mesh else "accumulation=1", devices=8))
    assert_same_curve(tmp_path, unbroken)


def test_two_hosts_follow_one_stop_together_and_resume_on_another_count(start, unbroken, tmp_path):
    first, second = hosts(start, "mesh.fsdp=4", "checkpoint_every=100", "--steps", 99)
    wait_for(has_logged(tmp_path, 1), first)
    second.send_signal(signal.SIGTERM)  # one host's preemption
    said = [process.communicate(timeout=300)[1] for process in (first, second)]
    assert [first.returncode, second.returncode] == [143, 143], said
    saved = len(read_metrics(tmp_path))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [str(saved)]
    finish(start("--steps", saved + 1))
    finish(*hosts(start, "mesh.fsdp=4", "validate_every=8", "sample_every=8"))
    assert_same_curve(tmp_path, unbroken)
    assert "validation_loss" in read_metrics(tmp_path)[-1]
    assert (tmp_path / "samples/8-0.wav").exists()


def test_hosts_with_different_configs_refuse_together(start):
    seeds = iter(("seed=0", "seed=1"))
    for process in hosts(lambda *more, **named: start(next(seeds), *more, **named)):
        assert "the hosts differ" in process.communicate(timeout=300)[1]


def test_a_run_that_is_killed_again_and_again_ends_bit_identical(start, unbroken, tmp_path):
    def is_saving():
        return (tmp_path / "checkpoints/2").exists() and any(tmp_path.glob("checkpoints/*tmp*/weights*"))

    for moment, number in (
        ((tmp_path / "train.json").exists, signal.SIGKILL),
        (has_logged(tmp_path, 1), signal.SIGKILL),
        (is_saving, signal.SIGKILL),
        (has_logged(tmp_path, 6), signal.SIGTERM),
    ):
        process = start()
        while True:  # halted first, so that the moment cannot pass before the signal lands
            wait_for(moment, process)
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.05)
            if moment():
                break
            process.send_signal(signal.SIGCONT)
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        process.communicate(timeout=300)
    finish(start())
    assert saved_bytes(tmp_path, 8) == saved_bytes(unbroken, 8)
    assert [line["loss"] for line in read_metrics(tmp_path)] == [line["loss"] for line in read_metrics(unbroken)]
    assert not any(tmp_path.glob("checkpoints/*tmp*"))


def test_the_smoke_config_trains_from_scratch_and_resumes(request, tmp_path):
    arguments = "train", request.config.rootpath / "configs/smoke.yaml", "--output-dir", tmp_path
    finish(start_dotsjax(*arguments, "--steps", 5))
    finish(start_dotsjax(*arguments, "sample_every=20"))
    metrics = read_metrics(tmp_path)
    assert [line["step"] for line in metrics] == list(range(1, 21))
    assert metrics[19]["validation_loss"] < metrics[9]["validation_loss"] < metrics[0]["loss"]
    assert (tmp_path / "start/sentencepiece.model").exists()
    assert (tmp_path / "samples/20-0.wav").exists()
