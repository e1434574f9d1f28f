"""Analyzes and measures each case and its source, which is the identity baseline."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from dotsjax.analysis.alignment import WordTimestamps, parse_word_timestamps
from dotsjax.analysis.models import AnalysisModels
from dotsjax.analysis.pitch import track_pitch
from dotsjax.analysis.word_mapping import WordMapping
from dotsjax.audio.io import read_any_level
from dotsjax.audio.waveform import Recording
from dotsjax.errors import InputError
from dotsjax.evaluation.cases import SPEECH, Case
from dotsjax.evaluation.metrics import CaseMetrics, RecordingAnalysis, measure, silence
from dotsjax.text.words import has_digits

_MAX_SECONDS = 4 * 3600
_EMOTION_MARGIN_SECONDS = 0.25


class Scored(NamedTuple):
    case: Case
    system: CaseMetrics
    identity: CaseMetrics | None  # speech has none
    source: RecordingAnalysis | None
    output: RecordingAnalysis | None


def read_output_audio(path: str) -> Recording:
    """However long or silent a system's output is, it gets a score."""
    return read_any_level(path, _MAX_SECONDS)


class RecordingAnalyzer:
    """What does not depend on the instruction, cached for the recordings that neighbouring cases share."""

    def __init__(self, analysis_models: AnalysisModels, path: str) -> None:
        self.recording = recording = read_output_audio(path)
        self.pitch, self.speaker_embedding, self.quality = (
            track_pitch(recording),
            analysis_models.embed_speaker(recording),
            analysis_models.predict_quality(recording),
        )
        self.transcript = functools.cache(functools.partial(analysis_models.transcribe_audio, recording))
        self.times = functools.cache(lambda words, language: analysis_models.align(recording, words, language).times)


class Scorer:
    def __init__(self, analysis_models: AnalysisModels) -> None:
        self._analysis_models, self._get_analyzer = (
            analysis_models,
            functools.lru_cache(32)(functools.partial(RecordingAnalyzer, analysis_models)),
        )

    def score(self, case: Case) -> Scored:
        """Raises `InputError` if a recording cannot be read, or the aligner does not know the language."""
        word_mapping, is_edit, names = (
            WordMapping.from_instruction(case.instruction),
            case.category != SPEECH,
            self._analysis_models.config,
        )
        source = self._get_analyzer(case.source) if case.source else None
        source_analysis, identity, shift = None, None, np.zeros((len(word_mapping.target), 2))
        if source and is_edit:
            times = aligned_times = source.times(tuple(word_mapping.source), case.language)
            with contextlib.suppress(InputError):  # none were given, or they divide the words differently
                times = parse_word_timestamps(case.source_words, word_mapping.source)
            # Given times are another aligner's. Its offsets from ours carry over, or they would count as edits.
            shift = _map_to_target(word_mapping, np.where(_is_present(aligned_times), times - aligned_times, 0))
            times = np.where(
                _is_present(aligned_times), times, times[:, :1]
            )  # what ours misses here, it would miss there
            source_analysis = self._analyze_recording(case, word_mapping, source, source, times, "source")
            identity = self._measure_case(
                case,
                word_mapping,
                source_analysis,
                dataclasses.replace(source_analysis, times=_map_to_target(word_mapping, times)),
            )
        output = self._get_analyzer(case.output) if case.output else None
        if output:
            times = output.times(tuple(word_mapping.target), case.language) if is_edit else shift
            shifted = np.add(np.maximum.accumulate(times + shift, axis=1), [0, 1e-12])  # no shift may erase a word
            times = np.where(_is_present(times), shifted, times)
            output_analysis = self._analyze_recording(case, word_mapping, output, source, times, "target")
        else:
            has_similarity = bool(source and names.speaker_encoder)
            quality, emotions = bool(names.quality_predictor), bool(names.emotion_classifier)
            output_analysis = silence(word_mapping, similarity=has_similarity, quality=quality, emotions=emotions)
        return Scored(
            case,
            self._measure_case(case, word_mapping, source_analysis, output_analysis),
            identity,
            source_analysis,
            output_analysis if output else None,
        )

    def _measure_case(
        self, case: Case, word_mapping: WordMapping, source: RecordingAnalysis | None, output: RecordingAnalysis
    ) -> CaseMetrics:
        return measure(word_mapping, source, output, by_character=(case.category, case.language) == ("emotion", "zh"))

    def _analyze_recording(
        self,
        case: Case,
        word_mapping: WordMapping,
        analyzer: RecordingAnalyzer,
        source: RecordingAnalyzer | None,
        times: WordTimestamps,
        side: str,
    ) -> RecordingAnalysis:
        samples, rate = analyzer.recording
        emotions = {}
        for index, operation in enumerate(word_mapping.operations):
            if operation.tag.name == "emo" and (words := getattr(operation, side)):
                start, end = times[words[0], 0] - _EMOTION_MARGIN_SECONDS, times[words[-1], 1] + _EMOTION_MARGIN_SECONDS
                covers_recording = len(words) == len(times) and len(word_mapping.operations) == 1
                part = samples if covers_recording else samples[max(0, round(start * rate)) : round(end * rate)]
                if (
                    label := self._analysis_models.classify_emotion(Recording(part if len(part) else samples, rate))
                ) is not None:
                    emotions[index] = label
        embeddings = analyzer.speaker_embedding, source.speaker_embedding if source else None
        similarity = None if embeddings[0] is None or embeddings[1] is None else float(embeddings[0] @ embeddings[1])
        # The protocol tells the recognizer the language, except for pauses.
        language = None if case.category == "pause" else case.language
        transcript = analyzer.transcript(language, has_digits("".join(getattr(word_mapping, side))))
        return RecordingAnalysis(
            transcript, times, analyzer.pitch, len(samples) / rate, similarity, analyzer.quality, emotions
        )


def _is_present(times: WordTimestamps) -> np.ndarray:
    return times[:, 1:] > times[:, :1]


def _map_to_target(word_mapping: WordMapping, times: WordTimestamps) -> WordTimestamps:
    """The source's `times` on the target's words. A word that only the target has gets no length."""
    moved = np.zeros((len(word_mapping.target), 2))
    for word in word_mapping.unchanged_words:
        moved[word.target] = times[word.source]
    return moved
