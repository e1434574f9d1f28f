"""A recording with word timestamps, and the positions where it can be cut."""

import unicodedata
from dataclasses import dataclass
from typing import NamedTuple, Self

from dotsjax.analysis.alignment import WordTimestamps
from dotsjax.audio.waveform import Recording, Waveform
from dotsjax.text.words import WORD, split_normalized_words

_CONNECTORS = ("'", "’", "-", ".", ",", ":")  # as in it's, well-known and 3.5
_MARGIN_SECONDS = 0.03  # of the silence beside a word, that is cut with it


class PairRejectedError(Exception):
    """A pair, or a whole row, is left out: the cause that it is counted under, and a message."""


class Word(NamedTuple):
    first: int  # characters
    end: int
    start_seconds: float
    end_seconds: float


def split_words(text: str) -> list[str]:
    """What the aligner is given; `AlignedUtterance.from_timestamps` takes its timestamps."""
    return [word for match in WORD.finditer(text) for word in split_normalized_words(match[0])]


@dataclass(frozen=True)
class AlignedUtterance:
    recording: Recording
    text: str
    words: list[Word]

    @classmethod
    def from_timestamps(cls, recording: Recording, text: str, times: WordTimestamps) -> Self:
        """Parts that a connector joins, or that were timed as one, become one word."""
        words: list[Word] = []
        part = 0
        for match in WORD.finditer(text):
            start, end = times[part, 0], times[(part := part + len(split_normalized_words(match[0]))) - 1, 1]
            if words and (text[words[-1].end : match.start()] in _CONNECTORS or end <= words[-1].end_seconds):
                words[-1] = words[-1]._replace(end=match.end(), end_seconds=max(float(end), words[-1].end_seconds))
            else:
                words.append(Word(match.start(), match.end(), float(start), float(end)))
        return cls(recording, text, words)

    def get_text(self, span: range) -> str:
        return self.text[self.words[span[0]].first : self.words[span[-1]].end]

    def get_duration(self, span: range) -> float:
        return self.words[span[-1]].end_seconds - self.words[span[0]].start_seconds

    def get_gap(self, before_word: int) -> tuple[float, float]:
        """From the end of the word before it to its start. The file's edges bound the first and the last."""
        left = self.words[before_word - 1].end_seconds if before_word else 0.0
        length = len(self.recording.samples) / self.recording.sample_rate
        return left, self.words[before_word].start_seconds if before_word < len(self.words) else length

    def get_sample_range(self, span: range) -> tuple[int, int]:
        """The samples of some words; for an empty span, the middle of the gap at its position."""
        (left, start), (end, right) = self.get_gap(span.start), self.get_gap(span.stop)
        seconds = max(start - _MARGIN_SECONDS, (left + start) / 2), min(end + _MARGIN_SECONDS, (end + right) / 2)
        first, last = seconds if span else ((left + start) / 2,) * 2
        samples, rate = self.recording
        return min(round(first * rate), len(samples)), min(round(last * rate), len(samples))

    def can_remove(self, span: range, *, replaced: bool) -> bool:
        """Whether the text around these words still makes sense: no stranded sign, and no doubled or leading comma."""
        left = self.words[span.start - 1].end if span.start else 0
        right = self.words[span.stop].first if span.stop < len(self.words) else len(self.text)
        before, after = self.text[left : self.words[span[0]].first], self.text[self.words[span[-1]].end : right]
        if any(sign in "%#" or unicodedata.category(sign)[0] == "S" for sign in (before[-1:] + after[:1]).strip()):
            return False
        return replaced or not ((before.strip() or not span.start) and after.strip())

    def find_punctuation_end(self, before_word: int) -> int:
        """Where a pause before this word is written: after the punctuation that follows the previous word."""
        position = self.words[before_word - 1].end
        while position < self.words[before_word].first and unicodedata.category(self.text[position]) in (
            "Po",
            "Pe",
            "Pf",
        ):
            position += 1
        return position

    @property
    def samples(self) -> Waveform:
        return self.recording.samples
