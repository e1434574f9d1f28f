"""Sentences that are put together from the takes, with each word's exact times."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from dotsjax.storage.atomic import write_atomically
from dotsjax.storage.json_files import encode_json_line
from nano.takes import RATE, Takes, joined

MANIFEST = "speech.jsonl"
_FEWEST_WORDS, MOST_WORDS = 3, 5
_EDGE_SECONDS, _GAP_SECONDS = 0.1, (0.07, 0.11)
Sentence = tuple[str, ...]


def sentences(words: Sequence[str], seed: int) -> Iterator[Sentence]:
    """Without end, and none twice."""
    rng, seen = np.random.default_rng(seed), set()
    while True:
        sentence = tuple(rng.choice(words, rng.integers(_FEWEST_WORDS, MOST_WORDS + 1), replace=False).tolist())
        if sentence not in seen:
            seen.add(sentence)
            yield sentence


def write_corpus(directory: Path, texts: Sequence[Sentence], voices: Mapping[str, Takes]) -> None:
    """The voices take turns. The manifest serves `dotsjax pairs` and `dotsjax prepare`."""
    rng, rows = np.random.default_rng(0), []
    directory.mkdir(exist_ok=True)
    for number, sentence in enumerate(texts):
        voice = list(voices)[number % len(voices)]
        takes = [own[rng.integers(len(own))] for own in map(voices[voice].get, sentence)]
        samples, times = joined(takes, [_EDGE_SECONDS, *rng.uniform(*_GAP_SECONDS, len(takes) - 1), _EDGE_SECONDS])
        soundfile.write(directory / f"{number}.wav", samples, RATE)
        timed = [{"word": word, "start": a, "end": b} for word, (a, b) in zip(sentence, times.tolist(), strict=True)]
        text = " ".join(sentence)
        rows.append({"id": str(number), "audio": f"{number}.wav", "text": text, "speaker": voice, "words": timed})
    write_rows(directory / MANIFEST, rows)


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_atomically(path, map(encode_json_line, rows))
