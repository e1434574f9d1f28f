"""No command overwrites, moves or deletes a file that it did not create."""

import os
import shutil
import stat
import threading

import pytest
import soundfile

import dotsjax
from dotsjax import InputError
from dotsjax.audio.output import write_audio
from dotsjax.audio.synthetic import synthesize_test_audio
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.evaluation.job import score_run
from dotsjax.pairs.job import PairJob
from dotsjax.storage.atomic import create_directory_atomically
from tests import tones
from tests.support import snapshot_files, write_manifest

USER_CONTENT = '{"id": "mine", "format_version": 1, "source_audio": "a.wav", "instruction": "a"}\n'
SPEECH_ROW = {"id": "a", "text": "Hi", "max_generate_length": 2}


def write_user_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(USER_CONTENT)
    return snapshot_files(directory)


@pytest.fixture
def run_command(command, tmp_path, training_config, synthetic):
    utterances = write_manifest(tmp_path / "utterances.jsonl", [tones.write_row(tmp_path, "a", "red go")])
    arguments = {
        "batch": [write_manifest(tmp_path / "rows.jsonl", [SPEECH_ROW]), "--slots", 1],
        "pairs": [utterances],
        "prepare": [utterances, "--model", synthetic / "model"],
        "train": [training_config],
        "demo": [],
    }
    return lambda name, *more: command(name, *arguments[name], "--output-dir", tmp_path / "out", *more)


@pytest.mark.parametrize(
    ("name", "user_files"),
    [
        ("train", ["train.json", "start/notes.txt", "metrics.jsonl"]),
        ("train", ["metrics.jsonl"]),
        ("train", ["samples/8-0.wav"]),
        ("pairs", ["edits.jsonl"]),
        ("pairs", ["rejected.jsonl"]),
        ("pairs", ["pairs.json", "pairs.jsonl"]),
        ("batch", ["audio/a.wav"]),
        ("batch", ["job.json"]),
        ("batch", ["results.jsonl"]),
        ("prepare", ["preparing.json"]),
        ("prepare", ["prepared.json"]),
        ("prepare", ["skipped.jsonl"]),
        ("prepare", ["shards/000000.parquet"]),
        ("demo", ["demo.html", "demo.jsonl"]),
        ("demo", ["audio/mine.wav", "demo.jsonl"]),
    ],
)
def test_a_job_refuses_a_directory_with_a_users_file_and_changes_nothing(run_command, tmp_path, name, user_files):
    before = write_user_files(tmp_path / "out", *user_files)
    status, message = run_command(name)
    assert (status, message.count("\n")) == (2, 1)
    assert f"{user_files[0]} was not written by dotsjax" in message
    assert snapshot_files(tmp_path / "out") == before


def test_batch_works_beside_a_users_files_and_refuses_one_that_is_added_later(run_command, tmp_path):
    output_directory = tmp_path / "out"
    before = write_user_files(output_directory, "audio/b.wav", "hosts/list.jsonl", "locks/keys.txt", "run.json")
    assert run_command("batch")[0] == 0
    assert before.items() <= snapshot_files(output_directory).items()
    write_manifest(tmp_path / "rows.jsonl", [SPEECH_ROW | {"id": "b"}])
    assert "b.wav was not written by dotsjax batch" in run_command("batch")[1]
    assert (output_directory / "audio/b.wav").read_text() == USER_CONTENT


def test_pairs_and_score_refuse_a_users_file_in_their_own_directory(tmp_path):
    manifest = write_manifest(tmp_path / "rows.jsonl", [tones.write_row(tmp_path, "a", "red green blue")])
    PairJob(manifest, tmp_path / "out", tones.ToneAnalysisModels(), families=["pause"]).run(None, 1)
    for name in ("score.json", "score.html"):
        before = write_user_files(tmp_path / "out", name)
        with pytest.raises(InputError, match=f"{name} was not written by dotsjax score"):
            score_run(tmp_path / "out", tones.ToneAnalysisModels())
        assert snapshot_files(tmp_path / "out") == before
        (tmp_path / "out" / name).unlink()
    write_user_files(tmp_path / "out", "edits.jsonl")
    with pytest.raises(InputError, match=r"edits\.jsonl was not written"):
        PairJob(manifest, tmp_path / "out", tones.ToneAnalysisModels(), families=["pause"])


@pytest.mark.parametrize("rewrite", [dotsjax.convert, dotsjax.export])
def test_overwrite_replaces_only_the_checkpoints_own_files(rewrite, checkpoints, tmp_path):
    dotsjax.convert("nano", target := tmp_path / "model")
    user_files = "README.md", "LICENSE", ".git/HEAD", "core/notes.txt", "speaker/ann.wav"
    write_user_files(target, *user_files)
    rewrite(checkpoints("meanflow"), target, overwrite=True)
    assert all((target / name).read_text() == USER_CONTENT for name in user_files)
    rewrite(checkpoints("meanflow"), tmp_path / "clean")
    actual_names, clean_names = ({path.name for path in own.iterdir()} for own in (target, tmp_path / "clean"))
    assert actual_names == clean_names | {name.partition("/")[0] for name in user_files}
    assert open_checkpoint(target).read("core.dit.duration_embedder.up.bias").any()

    licensed = shutil.copytree(checkpoints("meanflow"), tmp_path / "licensed")
    (licensed / "LICENSE").write_text("another licence")
    with pytest.raises(InputError, match="LICENSE differs"):
        rewrite(licensed, target, overwrite=True)


def test_a_failed_replacement_restores_the_old_files(tmp_path):
    before = write_user_files(tmp_path, "a.bin", "b")
    with pytest.raises(OSError, match="exists"), create_directory_atomically(tmp_path, replace=["*.bin"]) as staging:
        write_user_files(staging, "c.bin", "b/d.bin")
    assert snapshot_files(tmp_path) == before


def test_an_output_keeps_its_symlink_and_its_mode(tmp_path):
    (target := tmp_path / "private.wav").touch(mode=0o600)
    (link := tmp_path / "link.wav").symlink_to(target)
    write_audio(link, synthesize_test_audio(0.5, 8000), 8000)
    assert (link.is_symlink(), stat.S_IMODE(target.stat().st_mode)) == (True, 0o600)
    assert soundfile.info(target).frames == 4000


def test_a_named_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.wav")
    threading.Thread(target=write_audio, args=(pipe, synthesize_test_audio(0.5, 8000), 8000), daemon=True).start()
    assert (pipe.read_bytes()[:4], pipe.is_fifo()) == (b"RIFF", True)


def test_the_default_output_is_replaced_only_if_dotsjax_wrote_it(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("output.wav", synthesize_test_audio(0.5, 8000), 8000)
    before, arguments = snapshot_files(tmp_path), ("speak", "--text", "Hi", "--max-generate-length")
    assert "output.wav was not written by dotsjax" in command(*arguments, 2)[1]
    assert snapshot_files(tmp_path) == before
    assert command(*arguments, 2, "--output", "output.wav")[0] == command(*arguments, 3)[0] == 0
    assert soundfile.info("output.wav").duration == 0.48
