"""Text for a model that knows only a list of words, such as the bundled one."""

import re
from collections.abc import Sequence

from dotsjax.constants import DEFAULT_MODEL
from dotsjax.errors import InputError
from dotsjax.text.instruction import Instruction
from dotsjax.text.tags import TEXT_TAGS, Tag, quoted
from dotsjax.text.words import split_normalized_words

_TAGS = TEXT_TAGS | {"pause", "pitch", "rate"}
_ADVICE = f"For any other speech, use the released model, {DEFAULT_MODEL}"
_NAMED = 5


def plain_text(text: str, known: Sequence[str], most: int | None) -> str:
    """As such a model was trained: in lower case, with no punctuation."""
    words = split_normalized_words(text)
    if unknown := [f"{word!r:.40}" for word in dict.fromkeys(words) if word not in known]:
        more = ", ..." if len(unknown) > _NAMED else ""
        raise InputError(
            f"this model does not know {', '.join(unknown[:_NAMED])}{more}; its words are {', '.join(known)}. {_ADVICE}"
        )
    if not words:
        raise InputError(f"{text!r:.40} has no words; this model's are {', '.join(known)}")
    if most and len(words) > most:
        raise InputError(f"this model takes up to {most} words, a prompt's included, not {len(words)}. {_ADVICE}")
    return " ".join(words)


def plain_instruction(instruction: Instruction, known: Sequence[str], most: int | None) -> str:
    """The same for an instruction, whose words on both sides must be known."""
    if others := [tag.name for tag in instruction.tags if tag.name not in _TAGS]:
        raise InputError(f"this model has no <{others[0]}>; its tags are {', '.join(sorted(_TAGS))}. {_ADVICE}")
    for transcript in (instruction.source_text, instruction.target_text):
        plain_text(transcript, known, most)
    text = instruction.rewritten(lambda run: re.sub(r"\W+", " ", run.lower()), _ends)
    # Spaced as `dotsjax pairs` writes: a pause hangs on the word before it, and an insertion adds no space.
    text = re.sub(" +", " ", re.sub(r" *(<pause[^>]*>)", r"\1 ", text)).strip()
    return re.sub(r" (?=<ins>[^<]*</ins>$)|(?<=</ins>) ", "", text)


def _ends(tag: Tag) -> tuple[str, str]:
    if tag.name == "sub":
        return f"<sub targ={quoted(' '.join(split_normalized_words(tag.attributes['targ'])))}>", "</sub>"
    return tag.trained_spelling, f"</{tag.name}>"
