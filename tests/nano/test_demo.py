"""The bundled model really edits. No recognizer is at hand, so words are told apart by their spectra."""

import json
import shutil

import numpy as np
import pytest

import dotsjax
from dotsjax.analysis.alignment import LEVEL_SECONDS, compute_levels, find_longest_run
from dotsjax.analysis.pitch import to_semitones, track_pitch
from dotsjax.audio.filterbank import filterbank
from dotsjax.audio.io import read_audio
from dotsjax.checkpoint.sources import locate, open_checkpoint
from dotsjax.constants import BUNDLED
from dotsjax.data.dataset import PreparedDataset
from dotsjax.demo import run_demo
from dotsjax.training.config import TrainConfig
from dotsjax.training.initial_checkpoint import create_initial_checkpoint


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    stats, _ = run_demo(directory := tmp_path_factory.mktemp("demo"))
    assert (stats.generated_count, stats.failed_count) == (7, 0)
    return directory


def both(demo, name):
    return [read_audio(demo / side / f"{name}.wav") for side in ("sources", "audio")]


def quiet_steps(recording):
    """From the first sound to the last."""
    level, quiet = compute_levels(recording)
    loud = np.flatnonzero(level > quiet)
    return level[loud[0] : loud[-1]] < quiet


def words_in(source):
    """A source's words are parted by exact zeros."""
    sounding = np.flatnonzero(source.samples)
    return [
        source.samples[own[0] : own[-1]] for own in np.split(sounding, np.flatnonzero(np.diff(sounding) > 1000) + 1)
    ]


def distance(samples, words):
    """Under dynamic time warping, from a sentence of these words."""
    sentence = np.pad(np.concatenate([np.pad(word, 700) for word in words]), 3300)
    hiss = np.random.default_rng(0).normal(0, 1e-3, 10**5).astype("f")
    first, second = (filterbank(x + hiss[: len(x)]) for x in (samples, sentence))
    above = np.append(0, np.full(len(second), np.inf))
    for frame in first:
        costs = np.abs(second - frame).mean(axis=1)
        entered, along = costs + np.minimum(above[:-1], above[1:]), np.cumsum(costs)
        above = np.append(np.inf, np.minimum.accumulate(entered - along) + along)
    return above[-1] / (len(first) + len(second))


def test_words_are_replaced_removed_and_added(demo):
    source, output = both(demo, "substitute")
    (*before, old, last), new = words_in(source), words_in(both(demo, "combined")[0])[1]
    assert distance(output.samples, [*before, new, last]) < 0.9 * distance(output.samples, [*before, old, last])

    source, output = both(demo, "delete")
    words = words_in(source)
    assert np.argmin([distance(output.samples, words[:n] + words[n + 1 :]) for n in range(len(words) + 1)]) == 1

    before, after = (len(quiet_steps(own)) * LEVEL_SECONDS for own in both(demo, "insert"))
    assert 0.25 < after - before < 0.9


def test_pause_rate_and_pitch_change_as_asked(demo):
    before, after = (np.ptp(find_longest_run(quiet_steps(own))) * LEVEL_SECONDS for own in both(demo, "pause"))
    assert after - before == pytest.approx(0.8, abs=0.25)

    before, after = (len(quiet_steps(own)) * LEVEL_SECONDS for own in both(demo, "rate"))
    assert before / after == pytest.approx(0.63, abs=0.15)

    source, output = both(demo, "pitch")
    ends = 0.25 + np.cumsum([0, *(len(word) / 16_000 + 0.09 for word in words_in(source))])
    before, after = (
        [np.median(track_pitch(x).get_interval(*ends[n : n + 2])) for n in range(4)] for x in (source, output)
    )
    first, second, *others = to_semitones(after, before)
    assert second > 3.5 > np.abs([first, *others]).max()


def test_the_directory_is_a_batch_job_with_a_page(demo, command):
    results = [json.loads(line) for line in (demo / "results.jsonl").read_text().splitlines()]
    assert {row["stop_reason"] for row in results} == {"stop"}
    assert (demo / "demo.html").read_text().count("<audio") == 2 * len(results)
    status, said = command("batch", demo / "demo.jsonl", "--model", "nano", "--output-dir", demo)
    assert (status, "0 made, 7 kept" in said) == (0, True)


def test_a_changed_manifest_is_kept_and_its_bad_rows_are_shown(demo, command, tmp_path):
    directory = shutil.copytree(demo, tmp_path / "copy")
    with (directory / "demo.jsonl").open("a") as file:
        file.write(
            '{"id": "<b>", "source_audio": "sources/rate.wav", "instruction": "never <del>mind</del>"}\nnot json\n'
        )
    status, said = command("demo", "--output-dir", directory)
    assert (status, "7 kept, 2 failed" in said, "does not know 'mind'" in said) == (1, True, True)
    page = (directory / "demo.html").read_text()
    assert (page.count(">failed<"), "<b>" in page) == (2, False)


def test_the_demo_leaves_a_directory_that_is_in_use_alone(command, tmp_path):
    (tmp_path / "results.jsonl").write_text("mine")
    assert command("demo", "--output-dir", tmp_path)[0] == 2
    assert [path.name for path in tmp_path.iterdir()] == ["results.jsonl"]


def test_nano_is_small_and_a_checkpoint_of_that_name_comes_first(checkpoints, tmp_path, monkeypatch):
    assert sum(path.stat().st_size for path in BUNDLED.rglob("*")) < 20e6
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nano").mkdir()
    assert locate("nano") == BUNDLED / "nano"
    shutil.copytree(checkpoints("flow"), tmp_path / "nano", dirs_exist_ok=True)
    assert locate("nano").resolve() == tmp_path / "nano"


def test_an_export_keeps_the_word_list_and_a_fine_tune_drops_it(synthetic, tmp_path):
    dotsjax.export("nano", tmp_path / "exported")
    with pytest.raises(dotsjax.InputError, match="does not know 'hello'; its words are seven, eleven"):
        dotsjax.Model(open_checkpoint(tmp_path / "exported")).input_processor.process_request(
            dotsjax.Speak(text="Hello seven")
        )
    corpus = PreparedDataset([synthetic / "prepared"])
    assert create_initial_checkpoint(open_checkpoint("nano"), TrainConfig(), corpus, tmp_path).config.words == ()
