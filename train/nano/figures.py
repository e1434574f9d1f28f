"""Scores the model on edits that it never trained on, beside the identity and the VAE's own resynthesis."""

import collections
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from dotsjax.analysis.models import AnalysisModelConfig, AnalysisModels
from dotsjax.audio.io import read_audio
from dotsjax.audio.prepare import prepare_source
from dotsjax.constants import NANO
from dotsjax.evaluation.cases import read_cases
from dotsjax.storage.paths import as_path
from dotsjax.text.instruction import Instruction
from dotsjax.text.words import split_normalized_words
from nano.commands import JUDGE, dotsjax
from nano.corpus import write_rows
from nano.resynthesis import resynthesiser
from nano.takes import RATE
from nano.wiring import CONFIG

Row = dict[str, Any]
TRAINED_ON = "speech/speech.jsonl", "main-pairs/pairs.jsonl", "other-pairs/pairs.jsonl"
_PRECISIONS = "float32", "bfloat16"
_SECOND_JUDGE = "openai/whisper-base"


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _texts(row: Row) -> set[str]:
    instruction = Instruction.parse(row.get("instruction") or row["text"])
    return {" ".join(text.split()) for text in (instruction.source_text, instruction.target_text)}


def unseen_pairs(work: Path) -> list[Row]:
    """A deletion can leave a sentence that training also had. Such pairs are left out."""
    seen = {text for manifest in TRAINED_ON for row in read_rows(work / manifest) for text in _texts(row)}
    rows = [row for row in read_rows(work / "test-pairs/pairs.jsonl") if seen.isdisjoint(_texts(row))]
    return [
        row | {key: os.fspath(work / "test-pairs" / row[key]) for key in ("source_audio", "target_audio")}
        for row in rows
    ]


def _score(run: Path) -> None:
    dotsjax("score", run, "--aligner", JUDGE, "--recognizer", JUDGE, "--speaker-encoder", "none")


def ceiling(work: Path) -> None:
    """The true targets through the VAE, scored as a system."""
    through_vae, rows = resynthesiser(work / "vae"), unseen_pairs(work)
    (directory := work / "ceiling").mkdir(exist_ok=True)
    names = {path: f"{number}.wav" for number, path in enumerate(dict.fromkeys(row["target_audio"] for row in rows))}
    for path, name in names.items():
        soundfile.write(
            directory / name, through_vae(prepare_source(read_audio(path), RATE, CONFIG.patch_samples)), RATE
        )
    write_rows(directory / "pairs.jsonl", (row | {"target_audio": names[row["target_audio"]]} for row in rows))
    _score(directory)


def evaluate(work: Path) -> None:
    edits = ({key: row[key] for key in ("id", "source_audio", "instruction")} for row in unseen_pairs(work))
    write_rows(work / "test.jsonl", edits)
    for precision in _PRECISIONS:
        options = "--model", work / "bundled" / NANO, "--precision", precision, "--output-dir", work / precision
        dotsjax("batch", work / "test.jsonl", *options, statuses=(0, 1))  # an item that fails is scored as such
        _score(work / precision)
    print_table(work)


def figures(run: Path) -> dict[str, str]:
    report, outcomes = json.loads((run / "score.json").read_text()), collections.defaultdict(list)
    for case in report["cases"]:
        if case["category"] == "text":
            outcomes["Text edits in which every operation succeeds"].append(case["system"]["all_success"] == 100)
        for own in case["operations"] if case["category"] != "text" else ():
            outcomes[f"{own['tag'].capitalize()} operations that go the right way"].append(own["executed"])
            if own["tag"] != "pause":
                outcomes[f"{own['tag'].capitalize()} operations, also by about the right amount"].append(own["success"])
        outcomes["Stopped by themselves"].append(not case["failed"])
    shares = {f"{name} ({len(own)})": f"{100 * np.mean(own):.1f}%" for name, own in sorted(outcomes.items())}
    return shares | {"Non-edit WER": f"{report['summary']['all']['system']['non_edit_wer']:.1f}%"}


def second_opinion(run: Path, analysis_models: AnalysisModels) -> dict[str, str]:
    """By a recognizer that had no part in choosing the words and the takes."""
    right = [
        case.output is not None
        and split_normalized_words(analysis_models.transcribe_audio(read_audio(case.output), "en"))
        == split_normalized_words(case.instruction.target_text)
        for case in read_cases(as_path(run))[0]
        if case.category == "text"
    ]
    return {f"Text edits that {analysis_models.config.recognizer} hears word for word": f"{100 * np.mean(right):.1f}%"}


def print_table(work: Path) -> None:
    analysis_models = AnalysisModels(AnalysisModelConfig(recognizer=_SECOND_JUDGE))
    columns = {
        name: figures(work / name) | second_opinion(work / name, analysis_models) for name in (*_PRECISIONS, "ceiling")
    }
    print("", *columns, sep=" | ")
    for name in columns["ceiling"]:
        print(name, *(column[name] for column in columns.values()), sep=" | ")
    identity = json.loads((work / "ceiling/score.json").read_text())["summary"]["all"]["identity"]
    print("The identity:", *(f"{key} {identity[key]:.1f}%" for key in ("component_executed", "non_edit_wer")))
