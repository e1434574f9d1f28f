"""Splits long text into segments that the model can speak in one pass."""

import itertools
import re
from collections.abc import Iterator, Sequence

from dotsjax.text.duration import estimate_speech_duration

_CLOSERS = "[\"'”’)\\]」』）》]*+"
# Inside a sentence that is too long, in order of preference: clauses, words, and characters with their marks.
_CLAUSE_END = re.compile(rf"[,;:—…،؛]{_CLOSERS}\s+|(?:[，；：、]|(?<=[\u3040-\u9fff])[,;:]){_CLOSERS}|\n")
_WORD_END = re.compile(r"\s+")
_CHARACTER_END = re.compile(r".(?=\w|[\x21-\x7e])", re.DOTALL)
_FALLBACK_BOUNDARIES = _CLAUSE_END, _WORD_END, _CHARACTER_END, re.compile(".", re.DOTALL)
# "9 a.m. Monday" has no sentence end, and joining two sentences does no harm.
_DOTTED_ABBREVIATION = re.compile(r"\b(?:[^\W\d]\.){2,} ?\Z")
_WORD_CHARACTER = re.compile(r"[^\W_]")


def _has_word(text: str) -> bool:
    return _WORD_CHARACTER.search(text) is not None


def split_text(text: str, seconds: float, first_seconds: float | None = None, language: str = "en") -> list[str]:
    """Whole sentences, gathered into segments of at most `seconds`; only a longer sentence is split inside.

    The first segment instead ends when it has reached `first_seconds`, so that it is never a fragment.
    Text without a word, such as `* * *`, is dropped where it would be a segment alone.
    """
    segments: list[list[str]] = [[]]
    filled_seconds = 0.0
    sentences = _split_sentences(text.strip(), language)
    for unit in (unit for sentence in sentences for unit in _limit_length(sentence, seconds, _FALLBACK_BOUNDARIES)):
        unit_seconds = estimate_speech_duration(unit.rstrip())
        if len(segments) == 1 and first_seconds:
            is_full = filled_seconds >= first_seconds
        else:
            is_full = filled_seconds > 0 and filled_seconds + unit_seconds > seconds
        if is_full:
            segments.append([])
            filled_seconds = 0.0
        if segments[-1] or _has_word(unit):
            segments[-1].append(unit)
            filled_seconds += estimate_speech_duration(unit)
    return ["".join(units).strip() for units in segments if units]


def _split_sentences(text: str, language: str) -> Iterator[str]:
    import sentencex

    # Only the offsets are used, so that no character can be lost or changed.
    starts = [boundary["start_index"] for boundary in sentencex.get_sentence_boundaries(language, text)]
    starts = [start for start in starts if start and not _DOTTED_ABBREVIATION.search(text[max(0, start - 12) : start])]
    return (text[start:end] for start, end in itertools.pairwise([0, *starts, len(text)]))


def _limit_length(text: str, seconds: float, boundaries: Sequence[re.Pattern[str]]) -> Iterator[str]:
    if estimate_speech_duration(text.rstrip()) <= seconds or not boundaries:
        yield text
        return
    ends = [match.end() for match in boundaries[0].finditer(text)]
    for start, end in itertools.pairwise([0, *ends, len(text)]):
        yield from _limit_length(text[start:end], seconds, boundaries[1:])
