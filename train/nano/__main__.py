"""Trains the bundled model from nothing: `cd train && python -m nano WORK`. Run it again to resume."""

import argparse
import itertools
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from dotsjax.analysis.models import AnalysisModelConfig, AnalysisModels
from dotsjax.storage.atomic import create_directory_atomically
from nano import bundle, corpus, figures, takes, vae
from nano.commands import JUDGE, dotsjax
from nano.resynthesis import resynthesiser

# Most have no near rhyme. The editor learns those that the recognizer understands best through the VAE.
_CANDIDATES = (
    *("five", "seven", "eleven", "twelve", "fourteen", "fifteen", "eighteen", "nineteen", "twenty", "sixty", "million"),
    *("white", "silver", "orange", "yellow"),
    *("finish", "remember", "discover", "continue", "believe", "never", "always", "already", "another", "enough"),
    *("slowly", "softly", "suddenly", "together"),
    *("window", "music", "river", "morning", "evening", "village", "station", "forest", "family", "children"),
    *("machine", "question", "moment"),
)
_WORDS = 30
_TAKES_SPOKEN, _HELD_OUT_TAKE, _TAKES_FOR_THE_EDITOR = 8, 2, 3
_VAE_SENTENCES, _VAE_STEPS = 1800, 8000
_SENTENCES, _TEST_SENTENCES, _FEWEST_TEST_WORDS = 3000, 60, 4


def speak(work: Path) -> None:
    """One take of each word and voice is set aside for the test and the demo."""
    analysis_models = AnalysisModels(AnalysisModelConfig(recognizer=JUDGE))
    spoken = {voice: takes.speak(voice, _CANDIDATES, _TAKES_SPOKEN) for voice in takes.VOICES}
    words = [word for word in _CANDIDATES if all(len(own[word]) > _TAKES_FOR_THE_EDITOR for own in spoken.values())]
    with create_directory_atomically(work / "takes", replace=["**/*"]) as directory:
        for voice, own in spoken.items():
            ordered = takes.clearest_first(own, takes.mishearings(own, analysis_models, hearings=1))
            takes.save(directory / "held-out", voice, {word: [ordered[word].pop(_HELD_OUT_TAKE)] for word in words})
            takes.save(directory / "training", voice, {word: ordered[word] for word in words})


def _sentences(words: Sequence[str]) -> tuple[list[corpus.Sentence], list[corpus.Sentence]]:
    """The test's, and the others."""
    texts = corpus.sentences(words, seed=0)
    tests = list(itertools.islice((text for text in texts if len(text) >= _FEWEST_TEST_WORDS), _TEST_SENTENCES))
    return tests, list(itertools.islice(texts, _SENTENCES))


def _pairs(speech: Path, destination: Path, *options: object) -> None:
    # The words' times are exact and silence parts them, so no recognizer has to check the cuts.
    dotsjax("pairs", speech / corpus.MANIFEST, "--output-dir", destination, "--recognizer", "none", *options)


def train_vae(work: Path) -> None:
    """On sentences as they are, and on as many with a changed pitch or rate."""
    voices = takes.load(work / "takes/training")
    corpus.write_corpus(work / "vae-speech", _sentences(takes.words_in(voices))[1][:_VAE_SENTENCES], voices)
    _pairs(work / "vae-speech", work / "vae-pairs", "--family", "prosody")
    recordings = sorted([*work.glob("vae-speech/*.wav"), *work.glob("vae-pairs/audio/*/prosody0.wav")])
    vae.train(recordings, _VAE_STEPS, work / "vae-progress.pickle", work / "vae")


def choose_words(work: Path) -> None:
    """The words that come through the VAE best, and of each the clearest takes. The test's takes have no say."""
    analysis_models, through_vae = AnalysisModels(AnalysisModelConfig(recognizer=JUDGE)), resynthesiser(work / "vae")
    voices = takes.load(work / "takes/training")
    misheard = {voice: takes.mishearings(own, analysis_models, 2, through_vae) for voice, own in voices.items()}
    errors = {word: sum(own[word].mean() for own in misheard.values()) / len(voices) for word in takes.words_in(voices)}
    ranked = sorted(errors, key=errors.__getitem__)
    print("Misheard:", ", ".join(f"{word} {errors[word]:.0%}" for word in ranked))
    words = [word for word in errors if word in ranked[:_WORDS]]
    with create_directory_atomically(work / "chosen", replace=["**/*"]) as directory:
        for voice, own in voices.items():
            ordered = takes.clearest_first(own, misheard[voice])
            takes.save(directory, voice, {word: ordered[word][:_TAKES_FOR_THE_EDITOR] for word in words})


def write_speech(work: Path) -> None:
    voices = takes.load(work / "chosen")
    tests, others = _sentences(takes.words_in(voices))
    corpus.write_corpus(work / "speech", others, voices)
    corpus.write_corpus(work / "test-speech", tests, takes.load(work / "takes/held-out"))


def make_pairs(work: Path) -> None:
    # Pauses are learned soonest, so they get the fewest pairs.
    _pairs(work / "speech", work / "main-pairs", "--family", "text", "prosody", "--variants", 3)
    _pairs(work / "speech", work / "other-pairs", "--family", "pause", "mixed")
    _pairs(work / "test-speech", work / "test-pairs", "--family", "pause", "prosody", "text")


def prepare(work: Path) -> None:
    manifests = [work / name for name in figures.TRAINED_ON]
    dotsjax("prepare", *manifests, "--model", work / "vae", "--output-dir", work / "data")


def train_editor(work: Path) -> None:
    inputs = "--model", work / "vae", f"data.sources={json.dumps([str(work / 'data')])}"
    dotsjax("train", Path(__file__).with_name("editor.yaml"), *inputs, "--output-dir", work / "run")


def write_bundle(work: Path) -> None:
    words = takes.words_in(takes.load(work / "chosen"))
    bundle.write_bundle(work / "run", words, takes.load(work / "takes/held-out"), work / "bundled")


STAGES: dict[str, Callable[[Path], None]] = {
    "takes": speak,
    "vae": train_vae,
    "words": choose_words,
    "speech": write_speech,
    "pairs": make_pairs,
    "ceiling": figures.ceiling,
    "prepare": prepare,
    "editor": train_editor,
    "bundle": write_bundle,
    "figures": figures.evaluate,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m nano", description=__doc__)
    parser.add_argument("work", type=Path, help="a directory with 5 GB of room")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="default: all")
    options = parser.parse_args()
    (finished := options.work.resolve() / "finished").mkdir(parents=True, exist_ok=True)
    for name, stage in STAGES.items():
        if name in options.stages and not (finished / name).exists():
            print(f"== {name}", flush=True)
            started = time.perf_counter()
            stage(finished.parent)
            (finished / name).write_text(f"{time.perf_counter() - started:.0f} s\n")


if __name__ == "__main__":
    main()
