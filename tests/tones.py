"""A toy language whose words are hums, and judges that understand it, for tests without any model."""

import numpy as np
import soundfile

from dotsjax.analysis.alignment import Alignment
from dotsjax.analysis.models import AnalysisModelConfig, AnalysisModels
from dotsjax.text.words import split_normalized_words

RATE, WORD_SECONDS, GAP_SECONDS = 16_000, 0.4, 0.06
WORDS = ["red", "green", "blue", "one", "two", "go", "stop", "left", "你", "好"]
# A word is told by its one formant, which neither a shift of pitch nor a change of rate moves.
FORMANTS = 900 + 600 * np.arange(len(WORDS))


def hum(words, hertz=120):
    time = np.arange(round(WORD_SECONDS * RATE)) / RATE
    harmonics, gap = np.arange(1, 7500 // hertz) * hertz, np.zeros(round(GAP_SECONDS * RATE))
    fade, parts = np.minimum(1, np.minimum(time, time[::-1]) / 0.01), [gap, gap]
    for word in words:
        weights = np.exp(-(((harmonics - FORMANTS[WORDS.index(word)]) / 200) ** 2)) + np.exp(-harmonics / 200)
        parts += [0.08 * fade * (weights @ np.cos(2 * np.pi * harmonics[:, None] * time)), gap]
    return np.concatenate([*parts, gap]).astype(np.float32)


def timed(words):
    starts = 2 * GAP_SECONDS + (WORD_SECONDS + GAP_SECONDS) * np.arange(len(words))
    return [
        {"word": word, "start": start, "end": start + WORD_SECONDS} for word, start in zip(words, starts, strict=True)
    ]


def write_row(directory, name, text, hertz=120, subtype="PCM_16", **more):
    soundfile.write(directory / f"{name}.wav", hum(split_normalized_words(text), hertz), RATE, subtype)
    return {"id": name, "audio": f"{name}.wav", "text": text, **more}


def listen(recording):
    samples, rate = recording
    step = rate // 200
    loud = np.abs(samples[: len(samples) // step * step]).reshape(-1, step).max(axis=1) > 2e-3
    loud = loud | (np.roll(loud, 2) & np.roll(loud, -2))
    times = [
        own for own in np.flatnonzero(np.diff(loud, prepend=False, append=False)).reshape(-1, 2) if np.ptp(own) > 8
    ]
    words = []
    for start, end in times:
        power = np.abs(np.fft.rfft(samples[start * step : end * step], 2 * rate)) ** 2
        words.append(WORDS[np.argmax([power[2 * formant - 500 : 2 * formant + 500].sum() for formant in FORMANTS])])
    return words, np.array(times).reshape(-1, 2) / 200


class ToneAnalysisModels(AnalysisModels):
    def __init__(self, **names):
        super().__init__(AnalysisModelConfig(**names))

    def transcribe_audio(self, recording, language, numerals=False):
        return " ".join(listen(recording)[0])

    def align(self, recording, words, language):
        heard, times = listen(recording)
        if len(heard) != len(words):
            return Alignment(np.zeros((len(words), 2)), np.inf)
        return Alignment(times, 0.0 if heard == list(words) else 9.0)
