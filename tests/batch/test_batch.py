import errno
import itertools
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
import soundfile

from dotsjax.audio.synthetic import synthesize_test_audio
from dotsjax.batch.output_directory import BatchOutputDirectory
from dotsjax.diagnostics.inference import compute_relative_error
from dotsjax.storage import lock
from tests.support import read_audio_directory, read_results, start_dotsjax, write_manifest

FLAGS = "--subtype", "FLOAT", "--slots", 1
EDIT = {"source_audio": "in.wav", "instruction": "a <del>b</del> c", "use_xvector": "off"}
SPEECH = [{"id": f"s{i}", "text": "Good morning.", "max_generate_length": 3 + i} for i in range(16)]
ROWS = [{"id": "e", "max_generate_length": 12} | EDIT, *SPEECH[:3]]


@pytest.fixture
def manifest(tmp_path, recordings):
    shutil.copy(recordings / "short.wav", tmp_path / "in.wav")
    return lambda rows: write_manifest(tmp_path / "rows.jsonl", rows)


@pytest.fixture
def batch(command, manifest, tmp_path):
    return lambda rows, *flags, to="out": command(
        "batch", manifest(rows), "--output-dir", tmp_path / to, *FLAGS, *flags
    )


@pytest.fixture
def elsewhere(manifest, checkpoints, tmp_path):
    """The arguments for running rows in another process."""
    return lambda rows: (
        "batch",
        manifest(rows),
        "--output-dir",
        tmp_path / "out",
        "--model",
        checkpoints("flow"),
        *FLAGS,
    )


def snapshot_audio(directory):
    return {path.stem: (path.stat().st_ino, path.stat().st_mtime_ns) for path in (directory / "audio").glob("*")}


def assert_as_in_one_process(batch, rows, tmp_path):
    assert batch(rows, to="plain")[0] == 0
    actual, expected = read_audio_directory(tmp_path / "out"), read_audio_directory(tmp_path / "plain")
    assert actual.keys() == expected.keys()
    assert max(compute_relative_error(actual[name], audio) for name, audio in expected.items()) < 2e-5
    assert read_results(tmp_path / "out") == read_results(tmp_path / "plain")


def test_each_row_gets_its_audio_and_its_result(batch, model, tmp_path):
    status, messages = batch(ROWS, "--speaker-scale", 2)
    rows, audio = read_results(tmp_path / "out"), read_audio_directory(tmp_path / "out")
    assert status == 0
    assert "audio s/s" in messages
    outcome = {
        "status": "ok",
        "stop_reason": "length",
        "duration": 0.96,
        "error": None,
        "line": 1,
        "audio": "audio/e.wav",
    }
    assert rows[0] == ROWS[0] | {"seed": rows[0]["seed"], "speaker_scale": 2.0} | outcome
    alone = model.speak("Good morning.", seed=rows[2]["seed"], max_generate_length=4)
    assert compute_relative_error(audio["s1"], alone.audio) < 2e-5


def test_a_bad_row_fails_alone(batch, tmp_path):
    bad = [
        {"id": "missing"} | EDIT | {"source_audio": "absent.wav"},
        {"id": "tag"} | EDIT | {"instruction": "<foo>"},
        {"id": "key", "text": "a", "num_step": 2},
        {"id": "runaway", "text": "a"},
        {"id": "scheme"} | EDIT | {"source_audio": "s3://bucket/in.wav"},
    ]
    status, messages = batch([*bad, {"id": "speaker/good", "text": "a", "max_generate_length": 2}])
    rows = read_results(tmp_path / "out")
    assert status == 1
    assert [row["status"] for row in rows] == ["failed"] * 5 + ["ok"]
    for line, cause in enumerate(["absent.wav", "unknown tag", "num_steps", "did not stop", "gs://"], start=1):
        assert rows[line - 1]["error"].startswith(f"line {line}: ")
        assert cause in rows[line - 1]["error"]
        assert cause in messages
    assert [path.name for path in (tmp_path / "out/audio").rglob("*.wav")] == ["good.wav"]


def test_a_second_run_redoes_only_what_failed_or_changed(batch, checkpoints, tmp_path):
    out, late = tmp_path / "out", {"id": "late", "max_generate_length": 9} | EDIT | {"source_audio": "late.wav"}
    assert batch([*ROWS, late])[0] == 1
    before, old_edit = snapshot_audio(out), (out / "audio/e.wav").read_bytes()
    shutil.copy(tmp_path / "in.wav", tmp_path / "late.wav")
    soundfile.write(tmp_path / "in.wav", synthesize_test_audio(0.4, 16_000, seed=9), 16_000)
    os.truncate(out / "audio/s2.wav", 100)
    rows = [late, ROWS[0], ROWS[1] | {"text": "Other words."}, *ROWS[2:]]
    assert batch(rows)[0] == 0
    assert {name for name, file in snapshot_audio(out).items() if file == before.get(name)} == {"s1"}
    assert next(out.glob("superseded/e.*.wav")).read_bytes() == old_edit
    assert "0 made, 5 kept" in batch(rows)[1]
    assert "1 made, 0 kept" in batch(ROWS[2:3], "--seed", 1)[1]
    assert "1 made, 0 kept" in batch(ROWS[2:3], "--seed", 1, "--model", checkpoints("stops"))[1]


def test_a_slip_on_a_later_run_costs_no_finished_work(batch, tmp_path):
    assert batch(ROWS)[0] == 0
    assert batch(ROWS, "--language", "englsh")[0] == 2
    (tmp_path / "in.wav").rename(tmp_path / "away.wav")
    assert batch([ROWS[0], ROWS[1] | {"num_step": 1}, *ROWS[2:]])[0] == 1
    assert snapshot_audio(tmp_path / "out").keys() == {"s1", "s2"}
    (tmp_path / "away.wav").rename(tmp_path / "in.wav")
    assert "0 made, 4 kept" in batch(ROWS)[1]
    assert len(snapshot_audio(tmp_path / "out")) == 4


def test_a_disk_that_fills_at_any_write_loses_nothing(batch, tmp_path, monkeypatch):
    fsync = os.fsync
    for writes in range(7):
        counter, out = itertools.count(), tmp_path / f"out{writes}"

        def filling(descriptor, counter=counter, writes=writes):
            if next(counter) >= writes:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", filling)
            status, error = batch(SPEECH[:2], to=out.name)
        assert (status, error.count("\n"), "No space left" in error) == (1, 1, True)
        assert not (out / "results.jsonl").exists()
        finished = snapshot_audio(out)
        assert f"{2 - len(finished)} made, {len(finished)} kept" in batch(SPEECH[:2], to=out.name)[1]


@pytest.mark.slow
def test_a_live_job_locks_its_directory_and_a_killed_one_is_resumed(batch, elsewhere, tmp_path):
    rows = [row | {"id": f"{copy}{row['id']}"} for copy in "abc" for row in SPEECH]
    process, out = start_dotsjax(*elsewhere(rows)), tmp_path / "out"
    try:
        while len(snapshot_audio(out)) < 3:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)  # so that it is still alive for the next two calls
        assert "another job is writing" in batch(rows)[1]
        assert "another job is writing" in batch(rows[:1])[1]
    finally:
        process.kill()
        process.communicate()
    finished = snapshot_audio(out)
    assert len(finished) < len(rows)
    assert batch(rows)[0] == 0
    assert finished.items() <= snapshot_audio(out).items()
    assert_as_in_one_process(batch, rows, tmp_path)


@pytest.mark.parametrize(("mesh", "rows"), [("data=8", SPEECH), ("data=1,fsdp=2,tensor=2", ROWS)])
@pytest.mark.slow
def test_eight_devices_give_the_same_audio(batch, elsewhere, tmp_path, mesh, rows):
    process = start_dotsjax(*elsewhere(rows), "--mesh", mesh, devices=8)
    messages = process.communicate()[1]
    assert process.returncode == 0, messages
    assert_as_in_one_process(batch, rows, tmp_path)


@pytest.mark.slow
def test_two_hosts_share_a_manifest_and_the_last_merges(batch, elsewhere, checkpoints, command, tmp_path):
    assert command("convert", checkpoints("flow"), tmp_path / "converted")[0] == 0
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    arguments = (
        *elsewhere(SPEECH[:5]),
        "--model",
        tmp_path / "converted",
        "--coordinator",
        address,
        "--num-processes",
        2,
    )
    host_count = [start_dotsjax(*arguments, "--process-id", host_index) for host_index in range(2)]
    messages = [host_index.communicate()[1] for host_index in host_count]
    assert [host_index.returncode for host_index in host_count] == [0, 0], messages
    assert "3 made" in messages[0]
    assert "2 made" in messages[1]
    assert_as_in_one_process(batch, SPEECH[:5], tmp_path)


def test_a_host_that_finishes_first_does_not_wait(tmp_path):
    first, last = (BatchOutputDirectory(tmp_path, host_index, 2) for host_index in range(2))
    with lock.acquire_lock(first.path, "job", 0), lock.acquire_lock(last.path, "job", 1):
        first.initialize({}, "job")
        assert not first.merge_results([{"line": 1}, {"line": 3}])
        last.initialize({}, "job")
        assert last.merge_results([{"line": 2}])
    assert read_results(tmp_path) == [{"line": 1}, {"line": 2}, {"line": 3}]


def test_foreign_results_are_not_replaced(batch, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.jsonl").write_text("precious")
    assert "was not written by dotsjax" in batch(ROWS)[1]
    assert (tmp_path / "out/results.jsonl").read_text() == "precious"


def test_the_launch_script_hands_arguments_to_the_hosts_as_text(tmp_path):
    # A stand-in for gcloud that runs the command here, and one for dotsjax that prints its arguments.
    for name, body in {"gcloud": 'exec bash -c "${@: -1}"', "dotsjax": "printf '%s\\n' \"$@\""}.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    script, text = Path(__file__).parents[2] / "infer/launch.sh", "it's $(two) words; <ins>"
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    printed = subprocess.check_output(
        [script, "tpu", "pod", "zone", "m.csv", "--text", text], env=environment, text=True
    )
    assert printed.splitlines() == ["batch", "--coordinator", "auto", "m.csv", "--text", text]
