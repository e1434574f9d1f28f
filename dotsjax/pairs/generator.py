"""One row's pairs: planned, given their synthesized words, rendered and verified."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dotsjax.analysis.models import AnalysisModels
from dotsjax.analysis.word_errors import count_word_errors, make_span_mask
from dotsjax.analysis.word_mapping import WordMapping
from dotsjax.audio.waveform import Recording
from dotsjax.inference.requests import Speak
from dotsjax.pairs.aligned_utterance import AlignedUtterance, PairRejectedError, split_words
from dotsjax.pairs.operations import Operation, OperationSampler, SpliceSource, instruction_of
from dotsjax.pairs.render import Rendered, render_all
from dotsjax.pairs.utterances import MAX_ALIGNMENT_COST, Utterance, align
from dotsjax.text.instruction import Instruction
from dotsjax.text.reverse import reverse
from dotsjax.text.words import has_digits, split_normalized_words

if TYPE_CHECKING:
    from dotsjax.inference.model import Model

_TRANSCRIBED_TAGS = ("del", "sub", "emo")  # the operations that the recognizer checks
_MAX_SPAN_ATTEMPTS = 12


@dataclass
class PairCandidate:
    """One changed recording. For an emotion, it is the source of a pair whose target is `base`."""

    name: str
    family: str
    base: AlignedUtterance
    operations: list[Operation]
    rejection: PairRejectedError | None = None


@dataclass
class UtterancePlan:
    utterance: Utterance
    speech: AlignedUtterance | None = None
    candidates: list[PairCandidate] = field(default_factory=list)
    rejection: PairRejectedError | None = None


class GeneratedPair(NamedTuple):
    candidate: PairCandidate
    rendered: Rendered
    instructions: tuple[str | None, str]  # to the changed recording, and from it
    checks: dict[str, Any]


class PairGenerator:
    def __init__(self, analysis_models: AnalysisModels, families: Sequence[str], variants: int, seed: int) -> None:
        self._analysis_models, self._families, self._variants, self._seed = analysis_models, families, variants, seed
        self._align_cached = functools.lru_cache(256)(lambda utterance: align(utterance, analysis_models))

    def plan_utterance(self, utterance: Utterance) -> UtterancePlan:
        try:
            speech = self._align_cached(utterance)
        except PairRejectedError as rejection:
            return UtterancePlan(utterance, rejection=rejection)
        plan = UtterancePlan(utterance, speech)
        for family, variant in itertools.product(self._families, range(self._variants)):
            name = f"{family}{variant}"
            seed = int.from_bytes(hashlib.sha256(f"{self._seed}:{utterance.id}:{name}".encode()).digest())
            rng = np.random.default_rng(seed)
            sampler = OperationSampler(speech, rng, functools.partial(self._get_splice_utterance, utterance))
            try:
                if family != "emotion":
                    plan.candidates.append(PairCandidate(name, family, speech, sampler.operations(family)))
                elif "emotion" in utterance.row.fields and not utterance.emotion:
                    raise PairRejectedError("unknown_emotion", "the model has no such emotion, or no such level")
                elif utterance.emotion_variants:
                    other = utterance.emotion_variants[rng.integers(len(utterance.emotion_variants))]
                    plan.candidates += self._plan_emotion(name, utterance, other, sampler)
            except PairRejectedError as rejection:
                plan.candidates.append(PairCandidate(name, family, speech, [], rejection))
        return plan

    def _get_splice_utterance(self, utterance: Utterance) -> tuple[AlignedUtterance, str]:
        """The same speaker's next text, or else the utterance itself."""
        try:
            return self._align_cached(other := utterance.neighbour or utterance), other.id
        except PairRejectedError:
            return self._align_cached(utterance), utterance.id

    def _plan_emotion(
        self, name: str, first: Utterance, second: Utterance, sampler: OperationSampler
    ) -> list[PairCandidate]:
        """Both directions, each with the unspliced rendition as its target."""
        first_speech, second_speech = self._align_cached(first), self._align_cached(second)
        span = next(filter(None, (sampler.span("emo") for _ in range(_MAX_SPAN_ATTEMPTS))), None)
        if span is None or len(first_speech.words) != len(second_speech.words):
            raise PairRejectedError(
                "too_short" if span is None else "mismatch", "the renditions share no span to splice"
            )
        return [
            PairCandidate(
                name + letter,
                "emotion",
                base,
                [Operation("emo", span, utterance.emotion, SpliceSource(spliced, span, other.id))],
            )
            for letter, utterance, base, other, spliced in (
                ("a", first, first_speech, second, second_speech),
                ("b", second, second_speech, first, first_speech),
            )
        ]

    def synthesize_substitutions(self, plans: Sequence[UtterancePlan], model: "Model") -> None:
        """Synthesize each substitution in its sentence and voice, as the splice source of the new words."""
        substitutions = [
            (plan.utterance, candidate, index)
            for plan in plans
            for candidate in plan.candidates
            for index, operation in enumerate(candidate.operations)
            if operation.tag == "sub"
        ]
        texts = [Instruction.parse(instruction_of(a.base, [a.operations[i]])).target_text for _, a, i in substitutions]
        requests = [
            Speak(
                text=text,
                prompt_audio=tuple(candidate.base.recording),
                prompt_text=candidate.base.text,
                seed=self._seed,
            )
            for text, (_, candidate, _) in zip(texts, substitutions, strict=True)
        ]
        for (utterance, candidate, index), text, result in zip(
            substitutions, texts, model.generate(requests), strict=True
        ):
            operation, recording = candidate.operations[index], Recording(result.audio, result.sample_rate)
            if not result.error:
                times, alignment_cost = self._analysis_models.align(recording, split_words(text), utterance.language)
                # Counted in the aligner's words, since given timestamps may have grouped the original's differently.
                speech, base = AlignedUtterance.from_timestamps(recording, text, times), candidate.base
                first = len(split_words(base.text[: base.words[operation.span.start].first]))
                starts = [len(split_words(text[: word.first])) for word in speech.words]
                span = range(*np.searchsorted(starts, [first, first + len(split_words(str(operation.value)))]))
                if alignment_cost <= MAX_ALIGNMENT_COST and span and speech.get_duration(span) > 0:
                    candidate.operations[index] = dataclasses.replace(
                        operation, donor=SpliceSource(speech, span, "model")
                    )
                    continue
            candidate.rejection = PairRejectedError(
                "not_spoken", str(result.error or "the model did not say the new text")
            )

    def generate_pairs(self, plan: UtterancePlan, executor: Executor) -> list[GeneratedPair]:
        """Candidates that fail get their `rejection`."""
        bases = {id(candidate.base): candidate.base for candidate in plan.candidates}
        pairs = []
        for base in bases.values():
            candidates = [
                candidate for candidate in plan.candidates if candidate.base is base and not candidate.rejection
            ]
            results = executor.submit(render_all, base, [candidate.operations for candidate in candidates]).result()
            language = plan.utterance.language
            transcribe = functools.partial(
                self._analysis_models.transcribe_audio, base.recording, language, has_digits(base.text)
            )
            transcribe_base = functools.cache(transcribe)
            for candidate, result in zip(candidates, results, strict=True):
                try:
                    if isinstance(result, PairRejectedError):
                        raise result
                    pairs.append(self._verify_pair(candidate, result, language, transcribe_base))
                except PairRejectedError as rejection:
                    candidate.rejection = rejection
        return pairs

    def _verify_pair(
        self, candidate: PairCandidate, rendered: Rendered, language: str, transcribe_base: Callable[[], str]
    ) -> GeneratedPair:
        base, checks = candidate.base, {"operations": rendered.checks}
        forward = Instruction.parse(instruction_of(base, candidate.operations))
        backward = forward if candidate.family == "emotion" else reverse(forward)
        if (
            backward is None
            or not split_normalized_words(forward.target_text)
            or split_normalized_words(backward.target_text) != split_normalized_words(base.text)
        ):
            raise PairRejectedError("not_reversible", "the edit cannot be written in both directions")
        if np.array_equal(rendered.samples, base.samples):
            raise PairRejectedError("unchanged", "the edit changed no sample")
        if self._analysis_models.config.recognizer and any(
            operation.tag in _TRANSCRIBED_TAGS for operation in candidate.operations
        ):
            changed = base.recording._replace(samples=rendered.samples)
            hypothesis = self._analysis_models.transcribe_audio(changed, language, has_digits(forward.target_text))
            checks |= _verify_words(WordMapping.from_instruction(forward), hypothesis, transcribe_base)
        instructions = None if candidate.family == "emotion" else forward.model_text, backward.model_text
        return GeneratedPair(candidate, rendered, instructions, checks)


def _verify_words(word_mapping: WordMapping, hypothesis: str, transcribe_base: Callable[[], str]) -> dict[str, Any]:
    """Each edit and its two neighbours must be recognized, with no more errors elsewhere than in the original."""
    errors = count_word_errors(word_mapping.target, split_normalized_words(hypothesis))
    spans = [operation.target for operation in word_mapping.operations if operation.tag.name in _TRANSCRIBED_TAGS]
    is_wrong = any(errors[make_span_mask(span, len(errors), 1)].any() for span in spans)
    if is_wrong or (
        errors.any()
        and errors.sum() > count_word_errors(word_mapping.source, split_normalized_words(transcribe_base())).sum()
    ):
        raise PairRejectedError("misheard", f"the recognizer transcribed {hypothesis!r}")
    return {"heard": hypothesis, "wer": round(float(errors.mean()), 4)}
