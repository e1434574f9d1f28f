"""What `prepare` and `pairs` must read alike from an utterance's row: its id, its segment and its split."""

import math
import re
from typing import NamedTuple

from dotsjax.audio.excerpts import Segment
from dotsjax.errors import InputError
from dotsjax.jobs.manifest import Row
from dotsjax.text.words import split_normalized_words

HELD_OUT, TRAINING = "held_out", "training"
# A corpus may qualify the name, as in dev-clean.
_SPLIT_NAMES = {
    TRAINING: re.compile(r"train(ing)?(?![a-z])"),
    HELD_OUT: re.compile(r"(val|valid|validation|dev|development|test|testing|eval|evaluation|h[eo]ld.?out)(?![a-z])"),
}


class SplitKey(NamedTuple):
    """Rows of one `group` have one split: the one that is given, or else one that is drawn for the group."""

    group: str
    split: str | None = None


def get_utterance_id(row: Row, path_key: str = "audio") -> str:
    if given_id := row.text("fid", "") or row.text("id", ""):
        return given_id
    segment = get_segment(row)
    return row.text(path_key) + (f"@{segment.offset}" if segment and segment.offset else "")


def get_split_key(row: Row) -> SplitKey:
    default_group = get_utterance_id(row)
    if "speaker" in row.fields and "emotion" in row.fields:  # `pairs` splices the renditions of a text together
        default_group = f"{row.text('speaker')}: {' '.join(split_normalized_words(row.text('text')))}"
    return SplitKey(row.text("group", default_group), parse_split(row.text("split", "")))


def parse_split(name: str) -> str | None:
    split = next((split for split, pattern in _SPLIT_NAMES.items() if pattern.match(name.lower())), None)
    if name and not split:
        raise InputError(f"split is {name!r:.40}; expected train, validation, dev or test")
    return split


def get_segment(row: Row) -> Segment | None:
    offset, duration, start, end = (_get_seconds(row, key) for key in ("offset", "duration", "start", "end"))
    if "offset" in row.fields:
        if offset is None or ("duration" in row.fields and not duration):
            given = ", ".join(f"{key}={row.fields[key]!r:.40}" for key in ("offset", "duration") if key in row.fields)
            raise InputError(f"offset and duration must be numbers of seconds, the duration above 0: {given}")
        return Segment(offset, duration, is_explicit=True)
    if start is not None and (duration := end - start if end and end > start else duration):
        return Segment(start, duration, is_explicit=False)
    return Segment(0.0, duration, is_explicit=False) if duration else None


def _get_seconds(row: Row, key: str) -> float | None:
    if key not in row.fields:
        return None
    try:
        seconds = float(str(row.fields[key]).replace(",", "."))
    except ValueError:
        return None
    return seconds if 0 <= seconds < math.inf else None
