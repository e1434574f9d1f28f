"""The instruction that undoes an edit."""

import html
import re

from dotsjax.errors import InputError
from dotsjax.text.instruction import Instruction
from dotsjax.text.tags import DEFAULT_LEVEL, TEXT_TAGS, Tag, quoted

_OPPOSITE = {"ins": "del", "del": "ins"}


def reverse(instruction: Instruction) -> Instruction | None:
    """None if it cannot be derived: for an emotion, a background, nested tags, or a value out of range."""
    if not all(tag.name in (*TEXT_TAGS, "pitch", "rate", "pause") for tag in instruction.tags):
        return None
    if any(run.opens and run.within for run in instruction.runs):
        return None
    target, out, runs = _Target(instruction.target_text), [], instruction.runs
    for index, run in enumerate(runs):
        if tag := run.opens:
            enclosed = runs[index + 1].text if index + 1 < len(runs) and runs[index + 1].within else ""
            out.append(_undo(tag, enclosed, target))
        elif not run.within:
            out.append("".join(target.take(run.text)))
    try:
        return Instruction.parse("".join(out))
    except InputError:
        return None


class _Target:
    """Hands out the target transcript piece by piece, with its own spacing, which text edits rearrange."""

    def __init__(self, text: str) -> None:
        self._text, self._cursor = text, 0

    def take(self, piece: str) -> tuple[str, str, str]:
        """The space before the piece's words, those words, and the space after if the piece has some."""
        letters, after = len("".join(piece.split())), r"\s*" if piece[-1:].isspace() else ""
        found = re.compile(rf"(\s*)((?:\s*\S){{0,{letters}}})({after})").match(self._text, self._cursor)
        assert found
        self._cursor = found.end()
        return found[1], html.escape(found[2], quote=False), found[3]


def _undo(tag: Tag, enclosed: str, target: _Target) -> str:
    name, attributes = _OPPOSITE.get(tag.name, tag.name), tag.attributes
    if name == "pause":
        act = "red" if attributes["act"] == "ins" else "ins"
        return f'<pause act="{act}" level="{attributes.get("level", DEFAULT_LEVEL)}"/>'
    if name == "ins":
        return f"<ins>{html.escape(enclosed, quote=False)}</ins>"
    before, words, after = target.take(attributes.get("targ", enclosed))
    if name == "sub":
        detail = f" targ={quoted(enclosed)}"
    elif name == "pitch":
        detail = f", semitones={0 - float(attributes['semitones']):g}"
    else:
        detail = f", factor={1 / float(attributes['factor']):.2f}" if name == "rate" else ""
    return f"{before}<{name}{detail}>{words}</{name}>{after}"
