"""Writes `version_1.tar.xz`: a small instance of every stored format, as the release at commit 039c83c leaves it.

Run it from a checkout of that commit, on Python 3.12, because it imports that commit's modules:

    PYTHONPATH=. python write_version_1.py ARCHIVE
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from dotsjax.data.prepare import Preparation
from dotsjax.data.shard_maker import Recipe
from dotsjax.generate.batch.items import Manifest
from dotsjax.generate.batch.job import Job
from dotsjax.generate.model import load

from dotsjax.checkpoint.fingerprint import fingerprint
from dotsjax.checkpoint.random_weights import write_random_checkpoint
from dotsjax.checkpoint.sizes import TINY, merged
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.cli.main import main
from dotsjax.evaluation.job import score_run
from dotsjax.pairs.job import PairJob
from tests import tones
from tests.support import read_metrics, write_manifest

TEXTS = ["red green blue", "one two go", "stop left red", "blue go one"]
EDIT = {"source_audio": "0.wav", "instruction": "red <del>green</del> blue", "max_generate_length": 16}
BATCH_ROWS = [
    {"id": "edit"} | EDIT,
    {"id": "pending edit", "seed": 5} | EDIT,
    {"id": "dir/你好", "text": "go 你好", "language": "zh", "speaker_scale": 1, "max_generate_length": 2},
    {"id": "pending speech", "text": "stop", "max_generate_length": 2},
    {"id": 5, "text": "go", "prompt_audio": "1.wav", "prompt_text": TEXTS[1], "max_generate_length": 13},
]
TRAIN_CONFIG = {
    "model": {"checkpoint": "checkpoint"},
    "data": {"sources": ["prepared"], "row_patches": 48, "max_seconds": 6},
    "lora": {"rank": 2},
    "steps": 4,
    "optimizer": {"learning_rate": 3e-3, "warmup_steps": 1, "decay_steps": 1},
    "validate_every": 0,
    "sample_every": 0,
    "remat": "none",
}
BLOCK = {"num_layers": 1, "hidden_size": 8, "ffn_hidden_size": 8, "num_heads": 2}
SCRATCH = {"vocabulary": 330, "speaker_encoder": False, "lm": BLOCK | {"num_key_value_heads": 1}}
SCRATCH_CONFIG = TRAIN_CONFIG | {
    "model": {"checkpoint": "checkpoint", "scratch": SCRATCH | {"semantic_encoder": BLOCK, "dit": BLOCK}},
    "lora": None,
    "optimizer": TRAIN_CONFIG["optimizer"] | {"kind": "muon"},
}


def run_command(*arguments):
    assert main(list(map(str, arguments))) == 0


def write_formats():
    size = merged(TINY, {"speaker_encoder": False, "vocoder": {"mi_num_layers": 1}})
    write_random_checkpoint("pytorch", size, words=" ".join(tones.WORDS))
    run_command("convert", "pytorch", "checkpoint")
    checkpoint, model = open_checkpoint("checkpoint"), load("checkpoint")
    utterances = [tones.write_row(Path(), str(index), text, speaker="a") for index, text in enumerate(TEXTS)]
    write_manifest(Path("utterances.jsonl"), utterances)

    # Host 0 of 2 leaves a job half finished. The first run's edit is superseded by the second's.
    write_manifest(Path("batch.jsonl"), BATCH_ROWS)
    Job(Manifest(write_manifest(Path("superseded.jsonl"), [BATCH_ROWS[0] | {"seed": 1}]), {}), "batch").run(
        lambda: model
    )
    Job(Manifest("batch.jsonl", {}), "batch", host=0, hosts=2).run(lambda: model)

    PairJob("utterances.jsonl", "pairs", tones.ToneJudges(), families=["pause"], host=0, hosts=2).run(None, 1)
    PairJob("utterances.jsonl", "scored", tones.ToneJudges(), families=["pause"]).run(None, 1)
    score_run("scored", tones.ToneJudges(), page_cases=1)

    Path("noise").mkdir()
    soundfile.write("noise/hiss.wav", np.random.default_rng(0).uniform(-0.1, 0.1, 4000), tones.RATE)
    soundfile.write("noise/skipped.aif", np.random.default_rng(1).uniform(-0.1, 0.1, 4000), tones.RATE, format="AIFF")
    inputs, recipe = ["utterances.jsonl", "scored/pairs.jsonl"], Recipe(shard_rows=3, held_out=0.3, noise_variants=1)
    Preparation(inputs, "half prepared", recipe, noise="noise", host=0, hosts=2).run(checkpoint)
    Preparation(inputs, "prepared", recipe, noise="noise").run(checkpoint)

    expected = {"identity": checkpoint.identity(), "vae": fingerprint(checkpoint, "encoder")}
    for name, config in {"lora": TRAIN_CONFIG, "scratch": SCRATCH_CONFIG}.items():
        Path(f"{name}.yaml").write_text(json.dumps(config))
        run_command("train", f"{name}.yaml", "--output-dir", f"{name} run", "--steps", 2)
        run_command("train", f"{name}.yaml", "--output-dir", "uninterrupted")
        expected[name] = {
            "losses": [line["loss"] for line in read_metrics(Path("uninterrupted"))],
            "identity": open_checkpoint(f"{name} run").identity(),
            "start_identity": open_checkpoint(f"{name} run/start").identity(),
        }
        shutil.rmtree("uninterrupted")
        shutil.rmtree(f"{name} run/tensorboard")  # event files are named after the machine
    Path("expected.json").write_text(json.dumps(expected, indent=2))


if __name__ == "__main__":
    archive_path = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        write_formats()
        with tarfile.open(archive_path, "w:xz") as archive:
            archive.add(".")
