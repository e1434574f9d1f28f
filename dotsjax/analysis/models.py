"""The Hub models that analyze speech: an aligner and a recognizer for `pairs` and `score`, and three optional ones."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dotsjax.analysis.alignment import Alignment, force_align, refine_word_boundaries
from dotsjax.analysis.dependencies import MODEL_MODULES, require_modules
from dotsjax.audio.prepare import ZERO_CROSSINGS
from dotsjax.audio.resample import resample
from dotsjax.audio.waveform import Recording, Waveform
from dotsjax.constants import ALIGNERS, RECOGNIZER
from dotsjax.errors import CheckpointError, InputError, format_error
from dotsjax.text.words import has_digits

_MIN_SECONDS, _WINDOW_SECONDS = 0.5, 30


@dataclass(frozen=True)
class AnalysisModelConfig:
    """Hub ids or directories. Without an `aligner`, each language has its own."""

    aligner: str | None = None
    recognizer: str = RECOGNIZER  # pairs may leave it empty, and are then not transcribed
    speaker_encoder: str | None = None
    emotion_classifier: str | None = None
    quality_predictor: str | None = None


class AnalysisModels:
    """Each model is loaded when it is first needed. They run one at a time, as each uses every core or the GPU."""

    def __init__(self, config: AnalysisModelConfig) -> None:
        self.config, self.seconds, self.load_seconds = config, 0.0, 0.0
        self._lock = threading.Lock()
        self._loaded: dict[tuple[str, str], Any] = {}
        self._last_scores: tuple[str, Recording, np.ndarray, float] | None = None

    def align(self, recording: Recording, words: Sequence[str], language: str) -> Alignment:
        if not (name := self.config.aligner or ALIGNERS.get(language)):
            raise InputError(f"there is no default aligner for the language {language!r}; name one with --aligner")
        tokenizer, scores, seconds = self._compute_letter_scores(name, recording)
        symbols, blank = tokenizer.get_vocab(), tokenizer.pad_token_id
        letters = [letter for letter in "".join(words) if letter.isalpha()]
        if 2 * sum(letter in symbols or letter.upper() in symbols for letter in letters) < len(letters):
            raise InputError(f"the aligner {name} does not know the script of {' '.join(words)[:20]!r}")
        frames, alignment_cost = force_align(scores, words, symbols, blank)
        return Alignment(refine_word_boundaries(frames * seconds / len(scores), recording), alignment_cost)

    def _compute_letter_scores(self, name: str, recording: Recording) -> tuple[Any, np.ndarray, float]:
        """The last result is cached, so a model that both aligns and transcribes runs once."""
        with self._use_model("aligner", name, _load_ctc_model) as (processor, model):
            if not (self._last_scores and self._last_scores[0] == name and self._last_scores[1] is recording):
                output, seconds = _run_model(processor.feature_extractor, model, recording)
                self._last_scores = name, recording, output.logits[0].float().cpu().numpy(), seconds
            return processor.tokenizer, *self._last_scores[2:]

    def transcribe_audio(self, recording: Recording, language: str | None, numerals: bool = False) -> str:
        """Without `numerals`, numbers are spelled out, as a transcript that has no digits spells them."""
        if self.config.recognizer == self.config.aligner:
            tokenizer, scores, _ = self._compute_letter_scores(self.config.recognizer, recording)
            return tokenizer.decode(scores.argmax(axis=1)).strip()
        with self._use_model("recognizer", self.config.recognizer, _load_recognizer) as pipeline:
            samples, options = _resample_for(recording, pipeline.feature_extractor), {}
            if pipeline.model.config.model_type == "whisper":
                is_long = len(samples) > _WINDOW_SECONDS * pipeline.feature_extractor.sampling_rate
                known = getattr(pipeline.model.generation_config, "lang_to_id", None) or ()
                task_options = {"language": language if f"<|{language}|>" in known else None, "task": "transcribe"}
                task_options = (
                    task_options if getattr(pipeline.model.generation_config, "is_multilingual", False) else {}
                )
                suppression = {} if numerals else {"suppress_tokens": _list_suppressed_tokens(pipeline)}
                options = {
                    "return_timestamps": is_long,
                    "generate_kwargs": task_options | suppression | {"num_beams": 1},
                }
            return pipeline(samples, **options)["text"].strip()

    def embed_speaker(self, recording: Recording) -> np.ndarray | None:
        """A speaker embedding of unit length."""
        if not self.config.speaker_encoder:
            return None
        with self._use_model("speaker encoder", self.config.speaker_encoder, _load_speaker_model) as (extractor, model):
            vector = _run_model(extractor, model, _crop_to_window(recording))[0].embeddings[0].float().cpu().numpy()
        return vector / np.linalg.norm(vector)

    def classify_emotion(self, recording: Recording) -> str | None:
        logits = self._classify_audio("emotion classifier", self.config.emotion_classifier, recording)
        return max(logits, key=logits.__getitem__) if logits else None

    def predict_quality(self, recording: Recording) -> float | None:
        logits = self._classify_audio("quality predictor", self.config.quality_predictor, recording)
        if len(logits) > 1:
            raise CheckpointError(f"{self.config.quality_predictor} has {len(logits)} outputs; quality needs one")
        return next(iter(logits.values()), None)

    def _classify_audio(self, role: str, name: str | None, recording: Recording) -> dict[str, float]:
        if not name:
            return {}
        with self._use_model(role, name, _load_classifier) as (extractor, model):
            logits = _run_model(extractor, model, _crop_to_window(recording))[0].logits[0].tolist()
        return {model.config.id2label[index]: value for index, value in enumerate(logits)}

    @contextlib.contextmanager
    def _use_model(self, role: str, name: str, load: Callable[[str], Any]) -> Iterator[Any]:
        with self._lock:
            if (role, name) not in self._loaded:
                require_modules(*MODEL_MODULES)
                start = time.perf_counter()
                try:
                    self._loaded[role, name] = load(os.path.expanduser(name))
                except Exception as error:  # the Hub's errors, and those of each architecture
                    self._loaded[role, name] = CheckpointError(
                        f"cannot load the {role} {name}: {format_error(error)[:240]}"
                    )
                self.load_seconds += time.perf_counter() - start
            if isinstance(loaded := self._loaded[role, name], CheckpointError):
                raise loaded
            start = time.perf_counter()
            yield loaded
            self.seconds += time.perf_counter() - start


def _import_transformers() -> tuple[Any, str]:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers, "cuda" if torch.cuda.is_available() else "cpu"


def _make_loader(processor_class: str, model: str) -> Callable[[str], Any]:
    def load(name: str) -> tuple[Any, Any]:
        library, device = _import_transformers()
        network, info = getattr(library, model).from_pretrained(name, output_loading_info=True, dtype="float32")
        # The library would fill a missing head with random weights, and the scores would look real.
        if missing := [key for key in info["missing_keys"] if "masked_spec_embed" not in key]:
            raise CheckpointError(f"it is not a model of this kind, as it lacks {min(missing)}")
        return getattr(library, processor_class).from_pretrained(name), network.to(device).eval()

    return load


_load_ctc_model = _make_loader("AutoProcessor", "AutoModelForCTC")
_load_speaker_model = _make_loader("AutoFeatureExtractor", "AutoModelForAudioXVector")
_load_classifier = _make_loader("AutoFeatureExtractor", "AutoModelForAudioClassification")


def _load_recognizer(name: str) -> Any:
    library, device = _import_transformers()
    dtype = "float32" if device == "cpu" else "auto"
    return library.pipeline("automatic-speech-recognition", model=name, device=device, dtype=dtype)


@functools.lru_cache(1)
def _list_suppressed_tokens(whisper: Any) -> list[int]:
    """The tokens that Whisper may not write. Its timestamps have digits too, and stay."""
    tokens = whisper.tokenizer.get_vocab().items()
    numerals = {token_id for token, token_id in tokens if has_digits(token) and not token.startswith("<|")}
    return sorted(numerals.union(whisper.model.generation_config.suppress_tokens or ()))


def _resample_for(recording: Recording, extractor: Any) -> Waveform:
    samples = resample(*recording, extractor.sampling_rate, ZERO_CROSSINGS)
    return np.pad(samples, (0, max(0, round(_MIN_SECONDS * extractor.sampling_rate) - len(samples))))


def _crop_to_window(recording: Recording) -> Recording:
    return recording._replace(samples=recording.samples[: _WINDOW_SECONDS * recording.sample_rate])


def _run_model(extractor: Any, model: Any, recording: Recording) -> tuple[Any, float]:
    """The model's output, and the duration of its input in seconds."""
    import torch

    samples, rate = _resample_for(recording, extractor), extractor.sampling_rate
    with torch.inference_mode():
        return model(**extractor(samples, sampling_rate=rate, return_tensors="pt").to(model.device)), len(
            samples
        ) / rate
