"""Real recordings and real judges. DOTS_TEST_SPEECH names the librivox directory of Debian's pocketsphinx-testdata."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile

from dotsjax import CheckpointError, InputError, Instruction
from dotsjax.analysis.models import AnalysisModelConfig, AnalysisModels
from dotsjax.analysis.word_errors import count_word_errors
from dotsjax.audio.io import read_audio
from dotsjax.audio.waveform import Recording
from dotsjax.constants import BUNDLED
from dotsjax.evaluation.job import score_run
from dotsjax.pairs.job import PairJob
from dotsjax.text.tags import PAUSE_SECONDS
from dotsjax.text.words import has_digits, split_normalized_words
from tests.support import write_manifest

pytestmark = pytest.mark.judges
CTC, WHISPER = "facebook/wav2vec2-base-960h", "openai/whisper-base"


@pytest.fixture(scope="module")
def rows():
    directory = Path(os.environ["DOTS_TEST_SPEECH"])
    listed = re.findall(
        r"<s> (.*) </s> \((.*)\)", (directory / "transcription").read_text().replace("a amiable", "amiable")
    )
    return [
        {"id": name[-4:], "audio": str(directory / f"{name}.wav"), "text": text, "speaker": "one"}
        for text, name in listed
    ]


@pytest.fixture(scope="module")
def analysis_models():
    return AnalysisModels(AnalysisModelConfig(CTC, CTC))


def run_pair_job(directory, rows, analysis_models, **options):
    job = PairJob(write_manifest(directory / "rows.jsonl", rows), directory, analysis_models, **options)
    job.run()
    return job, [json.loads(line) for line in (directory / "pairs.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def made(rows, analysis_models, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pairs")
    return directory, run_pair_job(directory, rows, analysis_models, families=["pause", "prosody"], variants=3)[1]


def test_another_tool_measures_what_was_asked(made):
    import librosa

    directory, errors = made[0], {"pause": [], "rate": [], "pitch": []}
    for row in made[1][::2]:
        sounds = [soundfile.read(directory / row[f"{side}_audio"])[0] for side in ("source", "target")]
        for tag, check in zip(Instruction.parse(row["instruction"]).tags, row["checks"]["operations"], strict=True):
            old, new = (
                own[round(16_000 * a) : round(16_000 * b)]
                for own, (a, b) in zip(sounds, (check["original"], check["changed"]), strict=True)
            )
            if tag.name == "pause":
                start = round(16_000 * check["changed"][0])
                around = sounds[1][start - 480 : start + len(new) + 480]
                loud = librosa.effects.split(around, top_db=80, ref=1, frame_length=32, hop_length=16)
                silence = (loud[1:, 0] - loud[:-1, 1]).max() / 16_000
                errors["pause"].append(silence - PAUSE_SECONDS[tag.attributes["level"]])
            elif tag.name == "rate":
                # Warp the whole recordings, and see where the span's ends went.
                features = (
                    librosa.feature.mfcc(y=own, sr=16_000, n_fft=400, hop_length=80, n_mels=40) for own in sounds
                )
                path = librosa.sequence.dtw(*features)[1][::-1]
                ends = np.interp(np.multiply(check["original"], 200), *path.T) / 200
                errors["rate"].append(np.ptp(check["original"]) / np.ptp(ends) / float(tag.attributes["factor"]) - 1)
            else:
                before, after = (
                    librosa.pyin(own, fmin=45, fmax=400, sr=16_000, frame_length=800, hop_length=160)[0]
                    for own in (old, new)
                )
                errors["pitch"].append(np.nanmedian(12 * np.log2(after / before)) - float(tag.attributes["semitones"]))
    worst = {name: (len(own), float(np.abs(own).max())) for name, own in errors.items()}
    print(worst)
    for name, bound in {"pause": 0.02, "rate": 0.05, "pitch": 0.5}.items():
        assert (worst[name][0] >= 5, worst[name][1] <= bound) == (True, True), errors[name]


def test_scored_as_a_system_the_pair_maker_succeeds_and_the_identity_does_not(made, analysis_models):
    summary = score_run(made[0], analysis_models)["summary"]
    print(summary["all"])
    for category in ("pause", "prosody"):
        system, identity = summary[category]["system"], summary[category]["identity"]
        assert (system["component_success"] >= 90, system["wer"] < 5) == (True, True), system
        assert (identity["component_success"], identity["wdtw_dur"], identity["wdtw_f0"]) == (0, 0, 0)

    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={made[0] / 'profile'}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    # A copy of the page with a script that reports whether the browser can decode what it holds.
    probe = """<script>const all = s => [...document.querySelectorAll(s)].slice(0, 4);
    Promise.all([...all("img").map(i => (i.loading = "eager", i.decode())), ...all("audio").map(a =>
      new Promise((ok, bad) => {a.onloadedmetadata = ok; a.onerror = bad; a.preload = "auto"; a.load()}))])
    .then(() => document.title = `decoded ${all("img")[0].naturalHeight} ${all("audio")[0].duration > 2}`)</script>"""
    page = (made[0] / "score.html").read_text()
    page = page[: page.index("<article", page.index("<article", page.index("<article") + 1) + 1)]
    (copy := made[0] / "probed.html").write_text(
        page.replace("default-src 'none';", "default-src 'none'; script-src 'unsafe-inline';") + probe
    )
    command = [shutil.which("chromium"), *flags, "--virtual-time-budget=20000", "--dump-dom", copy.as_uri()]
    assert (
        "<title>decoded 144 true</title>" in subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    )


def test_a_second_recognizer_hears_the_text_edits_and_a_wrong_transcript_is_skipped(rows, analysis_models, tmp_path):
    wrong = [rows[0] | {"id": "other", "text": rows[2]["text"]}, rows[0] | {"id": "half", "text": rows[0]["text"][:50]}]
    job, pairs = run_pair_job(tmp_path, [*rows, *wrong], analysis_models, families=["text"], variants=4)
    assert job.rejection_counts["mismatch"] == 2
    whisper, errors = AnalysisModels(AnalysisModelConfig(recognizer=WHISPER)), []
    for row in pairs[::2]:
        heard = whisper.transcribe_audio(read_audio(tmp_path / row["target_audio"]), "en").replace("Mr.", "mister")
        errors += count_word_errors(
            split_normalized_words(Instruction.parse(row["instruction"]).target_text), split_normalized_words(heard)
        ).tolist()
    print(job.pair_counts, np.mean(errors), len(errors))
    assert len(pairs) >= 8
    assert np.mean(errors) < 0.2


def test_whisper_spells_numbers_out_unless_told_otherwise():
    whisper, recording = (
        AnalysisModels(AnalysisModelConfig(recognizer=WHISPER)),
        read_audio(BUNDLED / "sources/substitute.wav"),
    )
    said = Instruction.parse(json.loads((BUNDLED / "demo.jsonl").read_text().splitlines()[0])["instruction"])
    assert (
        split_normalized_words(whisper.transcribe_audio(recording, "en"))[:2]
        == split_normalized_words(said.source_text)[:2]
    )
    assert has_digits(whisper.transcribe_audio(recording, "en", numerals=True))


def test_the_optional_judges_and_models_of_the_wrong_kind(rows, analysis_models, tmp_path):
    import transformers

    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    small |= {"conv_dim": (8,) * 7, "tdnn_dim": (8,) * 5}
    kinds = {
        "speaker_encoder": (transformers.WavLMForXVector, {}),
        "emotion_classifier": (transformers.WavLMForSequenceClassification, {"id2label": {0: "neu", 1: "hap"}}),
        "quality_predictor": (transformers.WavLMForSequenceClassification, {"num_labels": 1}),
    }
    for role, (kind, labels) in kinds.items():
        kind(transformers.WavLMConfig(**small, **labels)).save_pretrained(tmp_path / role)
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path / role)
    named, recording = (
        AnalysisModels(AnalysisModelConfig(CTC, CTC, **{role: str(tmp_path / role) for role in kinds})),
        read_audio(rows[1]["audio"]),
    )
    instruction = 'he was not an <emo type="calm">ill disposed</emo> young man'
    pair = {"id": "a", "source_audio": rows[1]["audio"], "target_audio": rows[1]["audio"], "instruction": instruction}
    write_manifest(tmp_path / "pairs.jsonl", [pair])
    system = score_run(tmp_path, named)["summary"]["all"]["system"]
    assert system["similarity"] == pytest.approx(1, abs=1e-5)
    assert system["quality"] == named.predict_quality(recording)
    assert system["emotion_success"] in (0, 100)

    with pytest.raises(CheckpointError, match="not a model of this kind"):
        AnalysisModels(AnalysisModelConfig(emotion_classifier=CTC)).classify_emotion(recording)
    with pytest.raises(InputError, match="does not know the script"):
        analysis_models.align(recording, ["你", "好"], "zh")
    spelt, with_digits = (
        analysis_models.align(recording, split_normalized_words(f"he was not an ill {w} young man"), "en")
        for w in ("disposed", "42")
    )
    assert (with_digits.alignment_cost, with_digits.times.tolist()) == (
        pytest.approx(0, abs=0.05),
        spelt.times.tolist(),
    )
    long = Recording(np.tile(recording.samples, 12), recording.sample_rate)
    assert "young man" in AnalysisModels(AnalysisModelConfig(recognizer=WHISPER)).transcribe_audio(long, None)
