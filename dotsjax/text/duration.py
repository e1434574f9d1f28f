"""Rough durations from text alone, for giving a request room and for cutting long text."""

import math
import re

from dotsjax.text.instruction import Instruction
from dotsjax.text.tags import DEFAULT_LEVEL, PAUSE_SECONDS

# Han, kana and Hangul take a syllable a character, and a digit takes a word.
_SYLLABLE = re.compile(r"[\d\u3040-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003134f]")
_SYLLABLE_SECONDS = 0.25
_LETTER_SECONDS = 0.07


def estimate_speech_duration(text: str) -> float:
    syllables = len(_SYLLABLE.findall(text))
    return syllables * _SYLLABLE_SECONDS + (len(text) - syllables) * _LETTER_SECONDS


def estimate_edited_duration(
    instruction: Instruction, source_seconds: float, source_text: str, target_text: str
) -> float:
    """The likely length of an edit's target, erring on the long side."""
    added = max(0.0, estimate_speech_duration(target_text) - estimate_speech_duration(source_text))
    for tag in instruction.tags:
        if tag.name == "pause" and tag.attributes["act"] == "ins":
            added += PAUSE_SECONDS[tag.attributes.get("level", DEFAULT_LEVEL)]
    # Each slowed span stretches its share of the words.
    plain = slowed = 0.0
    for run in instruction.runs:
        seconds = estimate_speech_duration(run.opens.attributes.get("targ", "") if run.opens else run.text)
        speed = math.prod(min(1.0, float(tag.attributes["factor"])) for tag in run.within if tag.name == "rate")
        plain, slowed = plain + seconds, slowed + seconds / speed
    return (source_seconds + added) * (slowed / plain if plain else 1)
