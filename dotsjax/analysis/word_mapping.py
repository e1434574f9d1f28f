"""Where an instruction's operations fall among the words of its two transcripts."""

import bisect
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple, Self

from dotsjax.text.instruction import FAMILIES, Instruction
from dotsjax.text.tags import TEXT_TAGS, Tag
from dotsjax.text.words import WORD


class Operation(NamedTuple):
    tag: Tag
    source: range  # of words; for a point, empty at its position
    target: range


class UnchangedWord(NamedTuple):
    """A word on both sides, with the names of the tags around it."""

    source: int
    target: int
    tags: frozenset[str]


@dataclass(frozen=True)
class WordMapping:
    source: list[str]
    target: list[str]
    operations: list[Operation]
    unchanged_words: list[UnchangedWord]

    @classmethod
    def from_instruction(cls, instruction: Instruction) -> Self:
        # Positions are counted in characters other than spaces, since text edits rearrange only the spaces.
        source, target = _Words(instruction.source_text), _Words(instruction.target_text)
        position, shifts = (0, 0), []
        spans: dict[int, tuple[tuple[int, int], tuple[int, int]]] = {}
        for run in instruction.runs:
            edits = {tag.name for tag in run.within} & TEXT_TAGS
            new = run.opens.attributes.get("targ", "") if run.opens else run.text
            lengths = (
                0 if "ins" in edits else _count_characters(run.text),
                0 if edits - {"ins"} else _count_characters(new),
            )
            end = position[0] + lengths[0], position[1] + lengths[1]
            for tag in (*run.within, *filter(None, [run.opens])):
                spans[tag.position] = spans.get(tag.position, (position,))[0], end
            if not edits and lengths[0]:
                shifts.append(
                    (position[0], end[0], position[1] - position[0], frozenset(tag.name for tag in run.within))
                )
            position = end
        operations = [
            Operation(tag, source.find_overlapping(start[0], end[0]), target.find_overlapping(start[1], end[1]))
            for tag in instruction.tags
            if tag.name in FAMILIES
            for start, end in [spans[tag.position]]
        ]
        unchanged_words: dict[int, UnchangedWord] = {}
        target_indices = {key: index for index, key in enumerate(zip(target.starts, target.words, strict=True))}
        for first, last, shift, tags in shifts:
            for index in source.find_overlapping(first, last):
                if (
                    target_index := target_indices.get((source.starts[index] + shift, source.words[index]))
                ) is not None:
                    unchanged_words[index] = UnchangedWord(
                        index, target_index, tags | unchanged_words[index].tags if index in unchanged_words else tags
                    )
        return cls(source.words, target.words, operations, list(unchanged_words.values()))


def _count_characters(text: str) -> int:
    return len("".join(unicodedata.normalize("NFKC", text).split()))


class _Words:
    def __init__(self, transcript: str) -> None:
        self.words: list[str] = []
        self.starts: list[int] = []
        self._ends: list[int] = []
        offset = 0
        for token in unicodedata.normalize("NFKC", transcript).split():
            for word in WORD.finditer(token):
                self.words.append(word[0].lower())
                self.starts.append(offset + word.start())
                self._ends.append(offset + word.end())
            offset += len(token)

    def find_overlapping(self, start: int, end: int) -> range:
        """The words that overlap this character range."""
        last = bisect.bisect_left(self.starts, end)
        return range(last if start == end else min(last, bisect.bisect_right(self._ends, start)), last)
