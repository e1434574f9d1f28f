"""Draws the operations of a pair, over the authors' ranges, and writes them as an instruction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from dotsjax.pairs.aligned_utterance import AlignedUtterance, PairRejectedError
from dotsjax.text.tags import PAUSE_SECONDS, quoted
from dotsjax.text.words import split_normalized_words

_TAGS = {"pause": ["pause"], "prosody": ["pitch", "rate"], "text": ["del", "sub"]}
# How many operations a pair has: the shares of 1, 2 and 3.
_COUNTS = {"pause": (0.1, 0.2, 0.7), "prosody": (0.5, 0.3, 0.2), "text": (0.2, 0.3, 0.5), "mixed": (0, 0.6, 0.4)}
_SEMITONES = {(1, 1): 0.05, (2, 6): 0.45, (7, 9): 0.5}
_PERCENT_SPEEDS = {(50, 74): 0.35, (75, 99): 0.15, (101, 133): 0.15, (134, 200): 0.35}
_SPAN_WORDS = {(1, 1): 3 / 9, (2, 3): 3 / 9, (4, 8): 2 / 9, (1000, 1000): 1 / 9}  # word, phrase, clause, sentence
_AT_PUNCTUATION = 0.4
_SHORTEST_SPAN_SECONDS = {"pitch": 0.2, "rate": 0.3, "emo": 0.3, "del": 0.08, "sub": 0.08}
_LEAST_RATE_CHANGE_SECONDS = 0.15  # less is within an aligner's error, so no scorer could confirm it
_TRIES = 12


@dataclass(frozen=True)
class SpliceSource:
    """Words of another recording, or of the same."""

    speech: AlignedUtterance
    span: range
    name: str


@dataclass(frozen=True)
class Operation:
    tag: str
    span: range  # of words; for a pause, empty at its place
    value: float | str = ""  # a level, semitones, a factor, the new text, or an emotion's attributes
    donor: SpliceSource | None = None


class OperationSampler:
    def __init__(
        self, speech: AlignedUtterance, rng: np.random.Generator, other: Callable[[], tuple[AlignedUtterance, str]]
    ) -> None:
        """`other` gives the recording that new words are taken from, and its name."""
        self._speech, self._rng, self._other = speech, rng, other

    def operations(self, family: str) -> list[Operation]:
        """In the order of the text, with a word between any two."""
        count = 1 + self._rng.choice(3, p=_COUNTS[family])
        chosen: list[Operation] = []
        kinds = self._rng.permutation(list(_TAGS))[:count] if family == "mixed" else [family] * count
        for kind in kinds:
            tag = str(self._rng.choice(_TAGS[kind]))
            value = self._value(tag)  # kept over the tries, so that short spans do not bend its distribution
            drawn = (self._draw(tag, value, chosen) for _ in range(_TRIES))
            chosen += list(filter(None, [next(filter(None, drawn), None)]))
        if len(chosen) < (2 if family == "mixed" else 1):
            raise PairRejectedError("too_short", f"no room for a {family} edit")
        return sorted(chosen, key=lambda operation: operation.span.start)

    def span(self, tag: str) -> range | None:
        words = len(self._speech.words)
        length = min(self._among(_SPAN_WORDS), max(1, words // 3) if tag in _TAGS["text"] else words)
        span = range(first := int(self._rng.integers(words - length + 1)), first + length)
        return span if self._speech.get_duration(span) >= _SHORTEST_SPAN_SECONDS[tag] else None

    def _among(self, ranges: dict[tuple[int, int], float]) -> int:
        low, high = list(ranges)[self._rng.choice(len(ranges), p=list(ranges.values()))]
        return int(self._rng.integers(low, high + 1))

    def _value(self, tag: str) -> float | str:
        if tag == "pitch":
            return self._among(_SEMITONES) * int(self._rng.choice([-1, 1]))
        if tag == "rate":
            return self._among(_PERCENT_SPEEDS) / 100
        return str(self._rng.choice(list(PAUSE_SECONDS))) if tag == "pause" else ""

    def _draw(self, tag: str, value: float | str, chosen: Sequence[Operation]) -> Operation | None:
        span = self._boundary() if tag == "pause" else self.span(tag)
        if span is None or any(span.start <= own.span.stop and own.span.start <= span.stop for own in chosen):
            return None
        if tag == "rate" and self._speech.get_duration(span) * abs(1 / float(value) - 1) < _LEAST_RATE_CHANGE_SECONDS:
            return None
        if tag in _TAGS["text"] and not self._speech.can_remove(span, replaced=tag == "sub"):
            return None
        if tag != "sub":
            return Operation(tag, span, value)
        other, name = self._other()
        if (taken := OperationSampler(other, self._rng, self._other).span(tag)) is None or not other.can_remove(
            taken, replaced=True
        ):
            return None
        is_new = split_normalized_words(other.get_text(taken)) != split_normalized_words(self._speech.get_text(span))
        return Operation(tag, span, other.get_text(taken), SpliceSource(other, taken, name)) if is_new else None

    def _boundary(self) -> range:
        speech, inner = self._speech, range(1, len(self._speech.words))
        marked = [place for place in inner if speech.find_punctuation_end(place) > speech.words[place - 1].end]
        place = int(self._rng.choice(marked if marked and self._rng.random() < _AT_PUNCTUATION else inner))
        return range(place, place)


def instruction_of(speech: AlignedUtterance, operations: Sequence[Operation]) -> str:
    """From the original to the changed recording, in the spelling that the model was trained on."""
    pieces, cursor = [], 0
    for operation in operations:
        tag, span, value = operation.tag, operation.span, operation.value
        start = speech.words[span[0]].first if span else speech.find_punctuation_end(span.start)
        inner = speech.get_text(span) if span else ""
        detail = {
            "del": "",
            "sub": f" targ={quoted(str(value))}",
            "pitch": f", semitones={value}",
            "rate": f", factor={value:g}" if tag == "rate" else "",
            "emo": f" {value}",
            "pause": f' act="ins" level="{value}"/',
        }[tag]
        ending = f"{escape(inner, quote=False)}</{tag}>" if span else ""
        pieces += [escape(speech.text[cursor:start], quote=False), f"<{tag}{detail}>{ending}"]
        cursor = start + len(inner)
    return "".join(pieces) + escape(speech.text[cursor:], quote=False)
