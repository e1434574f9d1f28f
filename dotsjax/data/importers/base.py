"""The interface of an importer, and the example that it yields."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from dotsjax.audio.excerpts import Segment
from dotsjax.data.records import ExampleTexts
from dotsjax.data.utterance_rows import (
    SplitKey,
)


@dataclass(frozen=True)
class RawExample:
    id: str
    split_keys: Sequence[SplitKey]  # of all the recordings that it is made from
    family: str
    recordings: Sequence[str | bytes]  # the target, after the source if there is one
    texts: ExampleTexts
    scores: Mapping[str, float]
    needs_reverse: bool = False
    segment: Segment | None = None
    has_group: bool = True  # False for a pair whose group and split are only defaults

    def has_segment_or_split(self) -> bool:
        return bool(self.segment and self.segment.is_explicit) or any(key.split for key in self.split_keys)


# A row's location, and the function that parses it.
DeferredRow = tuple[str, Callable[[], RawExample]]


class CorpusImporter(Protocol):
    name: str
    row_count: int
    digest: str

    def iterate_chunks(self, size: int) -> Iterator[Iterator[DeferredRow]]:
        """The rows, `size` at a time. A chunk that is not iterated is not parsed."""


def extract_scores(fields: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Every number in a row by its dotted name. A table's cells are text, and may have a decimal comma."""
    scores: dict[str, float] = {}
    for key, value in fields.items():
        if isinstance(value, Mapping):
            scores |= extract_scores(value, f"{prefix}{key}.")
            continue
        try:
            scores[f"{prefix}{key}".lower()] = float(value.replace(",", ".") if isinstance(value, str) else value)
        except (TypeError, ValueError, OverflowError):
            continue
    return scores
