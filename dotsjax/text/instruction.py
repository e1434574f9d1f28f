"""An edit instruction, in the model's dialect or in doteBench's XML."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from dotsjax.errors import InputError
from dotsjax.text.markup import Run, scan
from dotsjax.text.tags import POINT_TAGS, TEXT_TAGS, Tag
from dotsjax.text.transcripts import source_transcript, target_transcript

MAX_CHARACTERS = 20_000
FAMILIES = dict.fromkeys(TEXT_TAGS, "text") | {
    "emo": "emotion",
    "pitch": "prosody",
    "rate": "prosody",
    "pause": "pause",
}
# The speaker vector would pull these edits back towards the source's emotion or noise.
_TAGS_WITHOUT_SPEAKER = {"emo", "bg", "enhance"}


@dataclass(frozen=True)
class Instruction:
    """A checked instruction: what the recording says, what it should say, and what the model reads."""

    source_text: str
    target_text: str
    model_text: str
    runs: tuple[Run, ...] = field(repr=False, compare=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises `InputError`, with the position, at a malformed or unknown tag, attribute or value."""
        if not text.strip():
            raise InputError("the instruction is empty")
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"the instruction has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
        runs = tuple(scan(text))
        pieces, cursor = [], 0
        for tag in (run.opens for run in runs if run.opens):
            pieces += [text[cursor : tag.position], tag.trained_spelling]
            cursor = tag.position + len(tag.spelling)
        compiled = "".join(pieces) + text[cursor:]
        # doteBench's compiler also trims; the model's own dialect passes untouched.
        model_text = text if compiled == text else compiled.strip()
        return cls(source_transcript(runs).strip(), target_transcript(runs).strip(), model_text, runs)

    def rewritten(self, text: Callable[[str], str], ends: Callable[[Tag], tuple[str, str]]) -> str:
        """With each stretch of text changed, and `ends` in place of each tag's opening and closing."""
        pieces: list[str] = []
        opened: list[Tag] = []
        for run in self.runs:
            while len(opened) > len(run.within):
                pieces.append(ends(opened.pop())[1])
            pieces.append(ends(run.opens)[0] if run.opens else text(run.text))
            if run.opens and run.opens.name not in POINT_TAGS:
                opened.append(run.opens)
        return "".join([*pieces, *(ends(tag)[1] for tag in reversed(opened))])

    @property
    def tags(self) -> tuple[Tag, ...]:
        return tuple(run.opens for run in self.runs if run.opens)

    @property
    def family(self) -> str:
        families = {FAMILIES[tag.name] for tag in self.tags if tag.name in FAMILIES}
        return families.pop() if len(families) == 1 else "mixed"

    @property
    def uses_speaker_vector(self) -> bool:
        """What `use_xvector="auto"` means for this instruction."""
        names = {tag.name for tag in self.tags}
        return not names or not names <= _TAGS_WITHOUT_SPEAKER
