"""Pairs of the toy language, and their scores."""

import collections
import html.parser
import json
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from dotsjax import InputError, Instruction
from dotsjax.analysis import dependencies
from dotsjax.analysis.models import AnalysisModels
from dotsjax.analysis.pitch import track_pitch
from dotsjax.audio.io import read_audio
from dotsjax.audio.waveform import Recording
from dotsjax.evaluation.job import score_run
from dotsjax.inference.result import Result
from dotsjax.pairs import signal
from dotsjax.pairs.aligned_utterance import AlignedUtterance
from dotsjax.pairs.job import PairJob
from dotsjax.text.words import split_normalized_words
from tests import tones
from tests.support import write_manifest

TEXT = "Red, green blue one two go."


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_pair_job(directory, rows, output="out", model=None, workers=1, **options):
    job = PairJob(
        write_manifest(directory / "rows.jsonl", rows), directory / output, tones.ToneAnalysisModels(), **options
    )
    stats = job.run(model, workers)
    return SimpleNamespace(stats=stats, pair_counts=job.pair_counts, rejection_counts=job.rejection_counts)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    rows = [
        tones.write_row(directory, "calm", TEXT, speaker="a", emotion="Neutral"),
        tones.write_row(directory, "glad", TEXT, 170, speaker="a", emotion="happiness", emotion_level=3),
        tones.write_row(directory, "other", "stop & left 你好 stop left", subtype="FLOAT", speaker="a"),
    ]
    run_pair_job(directory, rows, variants=3, workers=2)
    return directory, rows


@pytest.fixture(scope="module")
def pairs(corpus):
    def read(row, side):
        return Recording(*soundfile.read(corpus[0] / "out" / row[f"{side}_audio"], dtype="float32"))

    return [(row, read(row, "source"), read(row, "target")) for row in lines(corpus[0] / "out/pairs.jsonl")]


def test_every_family_comes_in_both_directions_and_says_its_transcripts(pairs):
    counts = collections.Counter(row["family"] for row, _, _ in pairs)
    assert counts.keys() == {"pause", "prosody", "text", "emotion", "mixed"}
    assert min(counts.values()) >= 12
    stored = {(row["source_audio"], row["target_audio"]) for row, _, _ in pairs}
    tags = set()
    for row, source, target in pairs:
        instruction = Instruction.parse(row["instruction"])
        tags |= {tag.name for tag in instruction.tags}
        assert (instruction.model_text, instruction.family) == (row["instruction"], row["family"])
        assert tones.listen(source)[0] == split_normalized_words(instruction.source_text)
        assert tones.listen(target)[0] == split_normalized_words(instruction.target_text)
        assert row["family"] == "emotion" or (row["target_audio"], row["source_audio"]) in stored
    assert tags == {"pause", "pitch", "rate", "ins", "del", "sub", "emo"}


def test_samples_away_from_an_edit_are_the_originals_and_joins_do_not_click(pairs, corpus):
    originals = [read_audio(corpus[0] / row["audio"]).samples.tobytes() for row in corpus[1]]
    for row, source, target in pairs:
        if row["provenance"]["direction"] == "changed_to_original":
            assert target.samples.tobytes() in originals
            cuts = [[check["original"], check["changed"]] for check in row["checks"]["operations"]]
            cuts = np.round(np.array([[[0, 0], [0, 0]], *cuts]) * tones.RATE).astype(int)
            ends = [*cuts[1:, :, 0], (len(target.samples), len(source.samples))]
            for (old, new), (old_end, new_end) in zip(cuts[:, :, 1] + 80, np.array(ends) - 80, strict=True):
                assert target.samples[old:old_end].tobytes() == source.samples[new:new_end].tobytes()

    tone = Recording(np.float32(np.sin(2 * np.pi * 130 * np.arange(16_000) / 16_000) / 2 + 0.2), 16_000)
    pieces = [None, np.zeros(900, "f"), signal.stretch(tone, 4000, 9031, 1.7), signal.stretch(tone, 4000, 9031, 0.5)]
    for piece in (*pieces, signal.shift_pitch(tone, 4000, 9031, 5, 130)):
        spliced = signal.splice(tone, [(4000, 9031, piece)])
        assert np.abs(np.diff(spliced)).max() < 2 * np.abs(np.diff(tone.samples)).max()


def test_an_emotion_pair_has_the_unspliced_rendition_as_its_target(pairs):
    seen = set()
    for row, source, target in (pair for pair in pairs if pair[0]["family"] == "emotion"):
        (tag,), (check,) = Instruction.parse(row["instruction"]).tags, row["checks"]["operations"]
        found = [
            np.median(track_pitch(side).get_interval(*check[key]))
            for side, key in ((source, "changed"), (target, "original"))
        ]
        assert found == pytest.approx([120, 170] if tag.attributes["type"] == "happy" else [170, 120], abs=1)
        seen.add(tag.spelling)
    assert seen == {'<emo type="none">', '<emo type="happy" level="3">'}


def test_the_pair_maker_scores_well_and_the_identity_does_not(corpus):
    summary = score_run(corpus[0] / "out", tones.ToneAnalysisModels())["summary"]
    for category in ("pause", "prosody", "text", "mixed"):
        system, identity = summary[category]["system"], summary[category]["identity"]
        assert (system["component_success"] >= 95, system["wer"], system["wdtw_dur"] < 2) == (True, 0, True), category
        assert (identity["all_success"], identity["wdtw_dur"], identity["wdtw_f0"]) == (0, 0, 0), category
    assert summary["emotion"]["system"]["emotion_success"] is None


def test_prepare_reads_the_pairs_and_adds_no_reverse(corpus, pairs, command, synthetic, tmp_path):
    few = write_manifest(corpus[0] / "out/few.jsonl", [row for row, _, _ in pairs[:8]])
    options = "--model", synthetic / "model", "--held-out", 0
    assert "6 training/pause, 2 training/prosody" in command("prepare", few, "--output-dir", tmp_path, *options)[1]


def test_hosts_and_reruns_give_the_same_and_redo_nothing(corpus):
    (directory, rows), options = corpus, {"variants": 3}
    assert not run_pair_job(directory, rows, "shared", host_index=1, host_count=2, **options).stats.is_merged
    assert run_pair_job(directory, rows, "shared", host_index=0, host_count=2, **options).pair_counts
    assert lines(directory / "shared/pairs.jsonl") == lines(directory / "out/pairs.jsonl")
    for path in (directory / "out").glob("audio/*/*.wav"):
        np.testing.assert_equal(
            read_audio(path), read_audio(directory / "shared" / path.relative_to(directory / "out"))
        )
    assert run_pair_job(directory, rows, "shared", **options).stats.audio_seconds == 0
    with pytest.raises(InputError, match="other 'seed'"):
        run_pair_job(directory, rows, "shared", seed=1, **options)
    run_pair_job(directory, rows, "seeded", seed=1, families=["pause"], **options)
    pauses = [
        [r["instruction"] for r in lines(directory / n / "pairs.jsonl") if r["family"] == "pause"]
        for n in ("out", "seeded")
    ]
    assert pauses[0] != pauses[1]


def test_given_timestamps_are_used_as_they_are(tmp_path, monkeypatch):
    monkeypatch.delattr(tones.ToneAnalysisModels, "align")  # and the real one would need a model
    words = [{"word": "Red", "start": 0.1, "end": 0.54}, {"word": "go.", "start": 0.56, "end": 1.0}]
    run_pair_job(tmp_path, [tones.write_row(tmp_path, "a", "Red, go.", words=words)], families=["pause"])
    forward, _ = lines(tmp_path / "out/pairs.jsonl")
    assert forward["checks"]["operations"][0]["original"] == [0.55, 0.55]
    assert forward["instruction"].startswith('Red,<pause act="ins"')


def test_bad_rows_are_skipped_with_their_cause(tmp_path):
    good = tones.write_row(tmp_path, "good", TEXT)
    rows = [
        good,
        good | {"id": "../../wrong", "text": "go go go go go go"},
        good | {"id": "late", "words": [word | {"end": 99} for word in tones.timed(split_normalized_words(TEXT))]},
        tones.write_row(tmp_path, "short", "red"),
        good | {"id": "lost", "audio": "later.wav"},
        good,
        {"audio": "good.wav"},
    ]
    job = run_pair_job(tmp_path, rows, families=["pause"])
    causes = [(row["line"], row["cause"]) for row in lines(tmp_path / "out/rejected.jsonl")]
    assert causes == [
        (2, "mismatch"),
        (3, "mismatch"),
        (4, "too_short"),
        (5, "unreadable"),
        (6, "bad_row"),
        (7, "bad_row"),
    ]
    assert (job.pair_counts, job.rejection_counts["mismatch"]) == ({"pause": 2}, 2)
    (tmp_path / "later.wav").write_bytes((tmp_path / "good.wav").read_bytes())
    assert run_pair_job(tmp_path, rows, families=["pause"]).pair_counts == {"pause": 4}
    tones.write_row(tmp_path, "good", "go go go go go go")  # which mends the second row and spoils the first
    assert run_pair_job(tmp_path, rows, families=["pause"]).pair_counts == {"pause": 4}
    assert lines(tmp_path / "out/rejected.jsonl")[0]["line"] == 1


def test_a_deletion_leaves_no_stranded_punctuation():
    text = "Red, green, blue $5 go."
    speech = AlignedUtterance.from_timestamps(None, text, np.arange(10.0).reshape(5, 2))
    assert [speech.can_remove(range(n, n + 1), replaced=False) for n in range(5)] == [False, False, False, False, True]
    assert [speech.can_remove(range(n, n + 1), replaced=True) for n in range(5)] == [True, True, True, False, True]


def test_an_edit_that_did_not_happen_is_rejected(tmp_path, monkeypatch):
    shift = signal.shift_pitch
    monkeypatch.setattr(
        signal, "shift_pitch", lambda own, a, b, semitones, hertz: shift(own, a, b, semitones / 2, hertz)
    )
    monkeypatch.setattr(signal, "stretch", lambda own, a, b, _: signal.excerpt(own.samples, a, b, 80))
    monkeypatch.setattr(tones.ToneAnalysisModels, "transcribe_audio", lambda *_: TEXT)
    job = run_pair_job(tmp_path, [tones.write_row(tmp_path, "a", TEXT)], families=["prosody", "text"], variants=6)
    assert (job.pair_counts, job.rejection_counts.keys()) == ({}, {"pitch_missed", "rate_missed", "misheard"})


def test_with_given_times_and_no_recognizer_no_judge_is_loaded(tmp_path, command, monkeypatch):
    monkeypatch.setattr(AnalysisModels, "_use_model", None)
    row = tones.write_row(tmp_path, "a", TEXT)
    words, times = tones.listen(read_audio(tmp_path / row["audio"]))[:2]
    row["words"] = [{"word": word, "start": a, "end": b} for word, (a, b) in zip(words, times.tolist(), strict=True)]
    options = "--family", "text", "--variants", 3, "--recognizer", "None", "--workers", 1
    assert (
        command("pairs", write_manifest(tmp_path / "rows.jsonl", [row]), "--output-dir", tmp_path / "out", *options)[0]
        == 0
    )
    for pair in lines(tmp_path / "out/pairs.jsonl"):
        heard = tones.listen(read_audio(tmp_path / "out" / pair["target_audio"]))[0]
        assert heard == split_normalized_words(Instruction.parse(pair["instruction"]).target_text)
        assert "heard" not in pair["checks"]


def test_a_checkpoint_speaks_the_substitutions(tmp_path, model, monkeypatch):
    def generate(requests):
        for request in requests:
            assert request.prompt_text == TEXT
            yield Result(tones.hum(split_normalized_words(request.text), 200), tones.RATE, "stop", request)

    monkeypatch.setattr(model, "generate", generate)
    run_pair_job(tmp_path, [tones.write_row(tmp_path, "a", TEXT)], model=model, families=["text"], variants=4)
    substituted = [row for row in lines(tmp_path / "out/pairs.jsonl") if "<sub" in row["instruction"]]
    assert {donor for row in substituted for donor in row["provenance"]["donors"]} == {"model"}


def test_a_missing_extra_gets_its_command(command, monkeypatch):
    monkeypatch.setattr(dependencies.importlib.util, "find_spec", lambda _: None)
    for arguments in (("score", "run"), ("pairs", "rows.csv", "--output-dir", "out")):
        status, said = command(*arguments)
        assert (status, said.endswith('pip install ".[eval]"\n')) == (1, True)


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = collections.Counter(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        assert all(value.startswith("data:") for name, value in attributes if name in ("src", "href"))

    def handle_data(self, data):
        self.text += data


def test_a_batch_run_is_scored_with_penalties_and_its_text_stays_text(tmp_path):
    soundfile.write(tmp_path / "in.wav", tones.hum(["red", "green", "blue"]), tones.RATE)
    (run := tmp_path / "run").mkdir()
    soundfile.write(run / "out.wav", tones.hum(["red", "blue"]), tones.RATE)
    edit = {"source_audio": "in.wav", "instruction": "red <del>green</del> blue", "audio": "out.wav", "error": None}
    rows = [
        edit | {"id": "good"},
        edit | {"id": "<script>x</script>", "instruction": 'red <sub targ="&lt;b&gt;">green</sub> blue'},
        edit | {"id": "failed", "audio": None, "error": "<i>why</i>"},
        {"id": "spoken", "text": "[EN]red <u> blue", "audio": "out.wav", "error": None},
        edit | {"id": "malformed", "instruction": "<em>", "audio": None, "error": "unknown tag <em>"},
        edit | {"id": "no source", "source_audio": "gone.wav"},
    ]
    write_manifest(run / "results.jsonl", rows)
    (run / "job.json").write_text(json.dumps({"manifest": str(tmp_path / "rows.jsonl")}))
    report = score_run(run, tones.ToneAnalysisModels())
    assert report == json.loads((run / "score.json").read_text())
    system, identity = (report["summary"]["all"][name] for name in ("system", "identity"))
    assert (system["cases"], system["failed"], identity["cases"], system["wer"]) == (4, 1, 3, 100 * 4 / 10)
    assert [row["id"] for row in report["unscored"]] == ["malformed", "no source"]

    page = Page(run / "score.html")
    assert not page.tags.keys() & {"script", "b", "i", "u", "em"}
    assert (page.tags["audio"], page.tags["img"]) == (6, 6)
    order = [page.text.index(name) for name in ("<i>why</i>", "<script>x</script>", "spoken", "good")]
    assert order == sorted(order)
    (run / "out.wav").unlink()
    with pytest.raises(InputError, match=r"out\.wav"):
        score_run(run, tones.ToneAnalysisModels())
