"""The text of several utterances that follow one another in a recording."""

import functools
import re
from collections.abc import Iterable

from dotsjax.text.transcripts import HAN

SPEAKER_TRANSFER_TAG = "<spk_transfer/>"
_INSERTION_AT_SEAM = re.compile(r"</\s*ins\s*>\0|(?<!<spk_transfer/>)\0<\s*ins\s*>", re.IGNORECASE)


def join_transcripts(parts: Iterable[str]) -> str:
    return functools.reduce(lambda left, right: left + _gap(left, right) + right, map(str.strip, parts))


def join_instructions(parts: Iterable[str]) -> str:
    """An insertion that touches a seam could be in either voice, so that seam is marked."""

    def join(left: str, right: str) -> str:
        mark = SPEAKER_TRANSFER_TAG if _INSERTION_AT_SEAM.search(f"{left}\0{right}") else ""
        return left + mark + _gap(left, right) + right

    return functools.reduce(join, map(str.strip, parts))


def _gap(left: str, right: str) -> str:
    return "" if HAN.match(left[-1:]) and HAN.match(right) else " "
