"""Piper's voices say each word several times, and the takes that a recognizer hears rightly are kept."""

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from dotsjax.analysis.models import AnalysisModels
from dotsjax.analysis.word_errors import count_word_errors
from dotsjax.audio.prepare import ZERO_CROSSINGS
from dotsjax.audio.resample import resample
from dotsjax.audio.waveform import Recording, Waveform
from dotsjax.text.words import split_normalized_words

RATE = 16_000
VOICES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
    "cori": "en/en_GB/cori/high/en_GB-cori-high.onnx",
}
_LEVEL, _EDGE_LEVEL = 0.08, 0.02
_LONGEST_SECONDS = 0.8  # a longer take has babbled
_WORDS_HEARD_AT_ONCE = 4
Takes = dict[str, list[Waveform]]
Mishearings = dict[str, np.ndarray]


def speak(voice: str, words: Sequence[str], count: int) -> Takes:
    import huggingface_hub
    import onnxruntime
    import piper

    model, config = (huggingface_hub.hf_hub_download("rhasspy/piper-voices", VOICES[voice] + e) for e in ("", ".json"))
    onnxruntime.set_seed(0)
    speaker = piper.PiperVoice.load(model, config)
    manner = piper.SynthesisConfig(length_scale=1.1, noise_scale=0.5, noise_w_scale=0.5, normalize_audio=False)

    def take(word: str) -> Waveform:
        # After a comma the voice stays up. At a full stop it falls into a creak, which has no pitch to edit.
        (chunk,) = speaker.synthesize(f"{word},", manner)
        return _trimmed(resample(chunk.audio_float_array, chunk.sample_rate, RATE, ZERO_CROSSINGS))

    takes = {word: [take(word) for _ in range(count)] for word in words}
    return {word: [own for own in said if len(own) < _LONGEST_SECONDS * RATE] for word, said in takes.items()}


def _trimmed(samples: Waveform) -> Waveform:
    level = np.sqrt(np.convolve(np.square(samples), np.ones(RATE // 100), "same"))
    loud = np.flatnonzero(level > level.max() * _EDGE_LEVEL)
    samples = samples[loud[0] : loud[-1]]
    ramp = np.minimum(np.arange(len(samples)), np.arange(len(samples))[::-1]) / (RATE // 200)
    return (samples * ramp.clip(max=1) * _LEVEL / samples.std()).astype(np.float32)


def joined(takes: Sequence[Waveform], gaps: Sequence[float]) -> tuple[Waveform, np.ndarray]:
    """The takes with a gap before, between and after them, and each one's start and end in seconds."""
    silences = [np.zeros(round(gap * RATE), np.float32) for gap in gaps]
    pieces = [silences[0], *itertools.chain(*zip(takes, silences[1:], strict=True))]
    return np.concatenate(pieces), np.cumsum([len(piece) for piece in pieces[:-1]]).reshape(-1, 2) / RATE


def mishearings(
    takes: Takes, analysis_models: AnalysisModels, hearings: int, through: Callable[[Waveform], Waveform] = np.asarray
) -> Mishearings:
    """The share of hearings in which each take is misheard, among other words each time."""
    rng, shares = np.random.default_rng(0), {word: np.zeros(len(own)) for word, own in takes.items()}
    every = [(word, number) for word, own in takes.items() for number in range(len(own))]
    for _ in range(hearings):
        for group in np.array_split(rng.permutation(len(every)), len(every) // _WORDS_HEARD_AT_ONCE):
            chosen = [every[index] for index in group]
            samples, _ = joined([takes[word][n] for word, n in chosen], [0.2, *[0.1] * (len(chosen) - 1), 0.2])
            heard = split_normalized_words(analysis_models.transcribe_audio(Recording(through(samples), RATE), "en"))
            for word, number in itertools.compress(chosen, count_word_errors([word for word, _ in chosen], heard)):
                shares[word][number] += 1 / hearings
    return shares


def clearest_first(takes: Takes, misheard: Mishearings) -> Takes:
    return {word: [own[n] for n in np.argsort(misheard[word], kind="stable")] for word, own in takes.items()}


def words_in(voices: Mapping[str, Takes]) -> list[str]:
    return list(next(iter(voices.values())))


def save(directory: Path, voice: str, takes: Takes) -> None:
    directory.mkdir(exist_ok=True)
    np.savez(directory / voice, **{f"{word} {n}": take for word, own in takes.items() for n, take in enumerate(own)})


def load(directory: Path) -> dict[str, Takes]:
    voices: dict[str, Takes] = {voice: collections.defaultdict(list) for voice in VOICES}
    for voice, takes in voices.items():
        for name, take in np.load(directory / f"{voice}.npz").items():
            takes[name.split()[0]].append(take)
    return voices
