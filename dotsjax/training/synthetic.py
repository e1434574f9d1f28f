"""Data and a random VAE that a smoke test makes for itself, through the ordinary `prepare`."""

import json
from pathlib import Path

import numpy as np
import soundfile

from dotsjax.audio.synthetic import synthesize_test_audio
from dotsjax.checkpoint.random_weights import write_random_checkpoint
from dotsjax.checkpoint.sizes import TINY, merged
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.prepare.config import PrepareConfig
from dotsjax.prepare.job import PrepareJob
from dotsjax.storage.atomic import create_directory_atomically

_WORDS = ("red", "green", "blue", "one", "two", "three", "go", "stop")
_EDITS = (
    "<del>{}</del>",
    '<sub targ="left">{}</sub>',
    '<emo type="happy" level="2">{}</emo>',
    "<pitch, semitones=3>{}</pitch>",
    '{}<pause act="ins" level="1"/>',
)
_RATE, _WORD_SECONDS = 16_000, 0.3
MODEL, PREPARED = "model", "prepared"


def write_manifest(directory: Path, count: int) -> Path:
    """Utterances, and as many pairs of every family. Only the lengths mean anything."""
    rng, rows = np.random.default_rng(0), []

    def recording(name: str, words: int) -> str:
        soundfile.write(
            directory / f"{name}.wav",
            synthesize_test_audio(words * _WORD_SECONDS, _RATE, int(rng.integers(1 << 30))),
            _RATE,
        )
        return f"{name}.wav"

    for number in range(count):
        first, *others = words = [str(word) for word in rng.choice(_WORDS, rng.integers(2, 7))]
        source = recording(f"{number}", len(words))
        rows.append({"fid": f"utterance {number}", "audio": source, "text": " ".join(words)})
        instruction = " ".join([_EDITS[number % len(_EDITS)].format(first), *others])
        target = recording(f"{number}-edited", len(words) - instruction.startswith("<del>"))
        rows.append(
            {"id": f"pair {number}", "source_audio": source, "target_audio": target, "instruction": instruction}
            | {"group": source}
        )
    (directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return directory / "rows.jsonl"


def make_synthetic(destination: Path, count: int) -> None:
    with create_directory_atomically(destination) as directory:
        write_random_checkpoint(directory / MODEL, merged(TINY, {"speaker_encoder": False}), words=" ".join(_WORDS))
        (audio := directory / "audio").mkdir()
        soundfile.write(noise := audio / "noise.wav", np.random.default_rng(1).uniform(-0.1, 0.1, _RATE), _RATE)
        inputs, recipe = [write_manifest(audio, count)], PrepareConfig(shard_rows=32, held_out=0.1)
        PrepareJob(inputs, directory / PREPARED, recipe, noise=noise).run(open_checkpoint(directory / MODEL))
