"""Writes what the package ships: the checkpoint, and the demo's recordings and manifest."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import soundfile

from dotsjax.checkpoint.base import COMMIT_FILE, DerivedCheckpoint, write_config
from dotsjax.checkpoint.orbax_checkpoint import write_trees
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.constants import NANO
from dotsjax.demo import MANIFEST
from dotsjax.storage.atomic import create_directory_atomically
from dotsjax.text.instruction import Instruction
from dotsjax.training.initial_checkpoint import read_stored_config
from nano.corpus import MOST_WORDS, write_rows
from nano.takes import RATE, Takes, joined

# Each edit's name, voice and instruction. Numbers stand for words, since each run of the recipe chooses its own.
_DEMO = (
    ("substitute", "ljspeech", '{2} {0} <sub targ="{22}">{10}</sub> {25}'),
    ("insert", "john", "{11} {23} <ins>{24}</ins> {21}"),
    ("delete", "cori", "{12} <del>{18}</del> {17} {26}"),
    ("pause", "ljspeech", '{7} {2}<pause act="ins" level="3"/> {4} {26}'),
    ("pitch", "cori", "{28} <pitch, semitones=6>{15}</pitch> {11} {21}"),
    ("rate", "john", "<rate, factor=0.63>{14} {13} {18}</rate>"),
    (
        "combined",
        "ljspeech",
        '<sub targ="{7}">{3}</sub> {22}<pause act="ins" level="2"/> {24} <pitch, semitones=-7>{27}</pitch>',
    ),
)


def write_bundle(run: Path, words: Sequence[str], held_out: dict[str, Takes], destination: Path) -> None:
    trained = open_checkpoint(run)
    with create_directory_atomically(destination, replace=["**/*"]) as directory:
        (model := directory / NANO).mkdir()
        trained.copy_metadata(model)
        write_config(model, read_stored_config(trained) | {"words": list(words), "most_words": MOST_WORDS})
        identity = hashlib.sha256(f"{trained.get_model_digest()}{words}".encode()).hexdigest()
        write_trees(
            DerivedCheckpoint(model, trained.read, identity), model, compressed=True
        )  # most of the VAE is zeros
        for marker in model.rglob(COMMIT_FILE):  # Orbax names the scratch directory in it
            marker.write_text("\n")

        (directory / "sources").mkdir()
        edits = [(name, voice, template.format(*words)) for name, voice, template in _DEMO]
        for name, voice, instruction in edits:
            takes = [held_out[voice][word][0] for word in Instruction.parse(instruction).source_text.split()]
            samples, _ = joined(takes, [0.25, *[0.09] * (len(takes) - 1), 0.25])
            soundfile.write(directory / "sources" / f"{name}.wav", samples, RATE)
        rows = ({"id": name, "source_audio": f"sources/{name}.wav", "instruction": text} for name, _, text in edits)
        write_rows(directory / MANIFEST, rows)
