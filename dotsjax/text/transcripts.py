"""The source and target transcripts that an instruction implies, spaced as the model saw them in training."""

import itertools
import re
import unicodedata
from collections.abc import Sequence

from dotsjax.text.markup import Run
from dotsjax.text.tags import TEXT_TAGS

HAN = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef\U00030000-\U0003134f]"
)
_WORD = re.compile("[A-Za-z0-9]")
_SUFFIX = re.compile(r"(s|t|re|ve|ll|d|m)\b", re.IGNORECASE)
_APOSTROPHES = ("'", "’")
_CONNECTORS = ("-", *_APOSTROPHES)


def source_transcript(runs: Sequence[Run], *, mark_insertions: bool = True) -> str:
    pieces: list[str] = []
    after_insertion = False
    for run in runs:
        if any(tag.name == "ins" for tag in run.within):
            continue
        if run.opens and run.opens.name == "ins":
            after_insertion = mark_insertions
        elif run.text:
            if after_insertion and pieces and _is_spaced_script(pieces[-1][-1]) and _is_spaced_script(run.text[0]):
                pieces.append(" ")
            pieces.append(run.text)
            after_insertion = False
    return "".join(pieces)


def target_transcript(runs: Sequence[Run]) -> str:
    # Each outermost text edit is a piece of its own, and so is each stretch between two of them.
    pieces: list[list[str]] = [[]]
    for run in runs:
        edits = [tag.name for tag in run.within if tag.name in TEXT_TAGS]
        if any(name != "ins" for name in edits):
            continue
        text = run.opens.attributes.get("targ", "") if run.opens else run.text
        if edits:
            pieces[-2].append(text)
        elif run.opens and run.opens.name in TEXT_TAGS:
            pieces += [[text], []]
        else:
            pieces[-1].append(text)
    if len(pieces) == 1:
        return "".join(pieces[0])
    joined = _join([text for piece in pieces if (text := "".join(piece).strip())])
    return re.sub(" ([,.;:!?，。？！；：])", r"\1", " ".join(joined.split()))


def _is_spaced_script(character: str) -> bool:
    return not (character.isspace() or unicodedata.category(character)[0] == "P" or HAN.match(character))


def _join(pieces: list[str]) -> str:
    out: list[str] = []
    for piece, following in itertools.pairwise([*pieces, ""]):
        if out and _hangs_on(out[-1], piece, following):
            out[-1] += piece
        else:
            out += [" ", piece] if out and _needs_space(out[-1], piece) else [piece]
    return "".join(out)


def _hangs_on(left: str, piece: str, following: str) -> bool:
    """Whether a lone hyphen or apostrophe belongs to the word before it."""
    if piece not in _CONNECTORS or not following or not _WORD.match(left[-1]):
        return False
    return bool(_WORD.match(following) if piece == "-" else _SUFFIX.match(following) or left[-1] in "sS")


def _needs_space(left: str, right: str) -> bool:
    one_word: object = False
    if len(right) > 1 and right[0] in _CONNECTORS:
        one_word = _WORD.match(left[-1]) and _WORD.match(right[1])
    elif len(left) > 1 and left[-1] in _CONNECTORS:
        one_word = _WORD.match(left[-2]) and _WORD.match(right) and (left[-1] == "-" or _SUFFIX.match(right))
    return not one_word and bool(_WORD.match(left[-1]) or _WORD.match(right))
