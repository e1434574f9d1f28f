"""A manifest's utterances, with the rows that each may borrow from."""

import collections
import functools
import hashlib
import json
import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

from dotsjax.analysis.alignment import parse_word_timestamps
from dotsjax.analysis.models import AnalysisModels
from dotsjax.audio.excerpts import Segment, read_segment
from dotsjax.audio.waveform import TooLongError
from dotsjax.data.utterance_rows import SplitKey, get_segment, get_split_key, get_utterance_id
from dotsjax.errors import InputError, format_error
from dotsjax.jobs.manifest import ManifestFile, Row
from dotsjax.pairs.aligned_utterance import AlignedUtterance, PairRejectedError, split_words
from dotsjax.storage.paths import PathLike
from dotsjax.text.instruction import MAX_CHARACTERS
from dotsjax.text.tags import DEFAULT_LEVEL, emotion_named
from dotsjax.text.words import infer_script_language, split_normalized_words

_FEWEST_WORDS, _SHORTEST_SECONDS = 2, 0.5
MAX_ALIGNMENT_COST = 1.5
_TIME_SLACK_SECONDS = 0.1


@dataclass(eq=False)
class Utterance:
    row: Row
    id: str
    audio: str = ""
    text: str = ""
    language: str = ""
    speaker: str = ""
    emotion: str = ""  # as the attributes of its tag
    error_message: str | None = None
    neighbour: "Utterance | None" = None  # the speaker's next other text
    emotion_variants: list["Utterance"] = field(default_factory=list)  # of this text by this speaker, in other emotions
    first_rendition_id: str = ""
    segment: Segment | None = None
    split_key: SplitKey | None = None  # None for a bad row

    @property
    def with_donors(self) -> list["Utterance"]:
        return [own for own in (self, self.neighbour, *self.emotion_variants) if own]

    @functools.cached_property
    def key(self) -> str:
        """Names the row's files. It changes with the row and with those that it borrows from."""
        rows = [self.first_rendition_id, *(own.row.fields for own in self.with_donors)]
        digest = hashlib.sha256(json.dumps([rows, self.error_message and self.row.line], sort_keys=True).encode())
        return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', self.id)[-40:].lstrip('_-')}-{digest.hexdigest()[:12]}".lstrip("-")


def read_utterances(path: PathLike) -> list[Utterance]:
    manifest, utterances = ManifestFile(path, "audio"), []
    for row in manifest.rows():
        try:
            utterances.append(_utterance(row, manifest))
        except InputError as error:
            utterances.append(Utterance(row, f"line {row.line}", error_message=str(error)))
    if not utterances:
        raise InputError(f"{path} has no rows")
    lines: dict[str, int] = {}
    speakers: dict[Any, dict[Any, list[Utterance]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for own in utterances:
        if (first := lines.setdefault(own.id, own.row.line)) != own.row.line:
            own.error_message = f"the id {own.id!r} was used on line {first}"
        if own.speaker and not own.error_message:
            speakers[own.speaker, own.language][tuple(split_normalized_words(own.text))].append(own)
    for texts in speakers.values():
        groups = list(texts.values())
        for group, following in zip(groups, groups[1:] + groups[:1], strict=True):
            by_emotion = {own.emotion.split()[0]: own for own in group if own.emotion}
            for own in group:
                own.first_rendition_id, own.neighbour = group[0].id, following[0] if following is not group else None
                own.emotion_variants = [
                    o for label, o in by_emotion.items() if own.emotion and label != own.emotion.split()[0]
                ]
    return utterances


def _utterance(row: Row, manifest: ManifestFile) -> Utterance:
    audio, text = row.text("audio"), unicodedata.normalize("NFC", row.text("text"))
    if len(text) > MAX_CHARACTERS // 4:
        raise InputError(f"the text has {len(text):,} characters; the limit is {MAX_CHARACTERS // 4:,}")
    label, level = emotion_named(row.text("emotion", "")), row.text("emotion_level", DEFAULT_LEVEL).removesuffix(".0")
    emotion = f'type="{label}" level="{level}"' if label and level in ("1", "2", "3") else ""
    emotion = 'type="none"' if label == "none" else emotion
    name, language = get_utterance_id(row), row.text("language", infer_script_language(text)).lower()
    language = {"english": "en", "chinese": "zh"}.get(language, re.split("[-_]", language)[0])
    return Utterance(
        row,
        name,
        manifest.locate(audio),
        text,
        language,
        row.text("speaker", ""),
        emotion,
        segment=get_segment(row),
        split_key=get_split_key(row),
    )


def align(utterance: Utterance, analysis_models: AnalysisModels) -> AlignedUtterance:
    """Raises `PairRejectedError` if it cannot be edited."""
    if utterance.error_message:
        raise PairRejectedError("bad_row", utterance.error_message)
    try:
        recording = read_segment(utterance.audio, utterance.segment)
    except InputError as error:
        raise PairRejectedError(
            "too_long" if isinstance(error, TooLongError) else "unreadable", format_error(error)
        ) from error
    words, seconds = split_words(utterance.text), len(recording.samples) / recording.sample_rate
    if len(words) < _FEWEST_WORDS or seconds < _SHORTEST_SECONDS:
        raise PairRejectedError("too_short", f"{len(words)} words in {seconds:.2f} s are too little to edit")
    try:
        given = utterance.row.fields.get("words")
        times, alignment_cost = (
            (parse_word_timestamps(given, words), 0)
            if given
            else analysis_models.align(recording, words, utterance.language)
        )
    except InputError as error:
        raise PairRejectedError("bad_row", str(error)) from error
    if alignment_cost > MAX_ALIGNMENT_COST or (not given and (times[:, 1] <= times[:, 0]).any()):
        raise PairRejectedError("mismatch", f"the transcript does not match the audio (misfit {alignment_cost:.1f})")
    if times.max() > seconds + _TIME_SLACK_SECONDS:
        raise PairRejectedError("mismatch", f"the words end at {times.max():.2f} s, and the audio at {seconds:.2f} s")
    speech = AlignedUtterance.from_timestamps(recording, utterance.text, times)
    if len(speech.words) < _FEWEST_WORDS:
        raise PairRejectedError("too_short", "one word is too little to edit")
    return speech
