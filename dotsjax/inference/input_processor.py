"""Turns a request into engine requests, one for each segment: reads its audio and tokenizes it. It uses no device."""

import math
from dataclasses import dataclass

import numpy as np

from dotsjax.audio.io import read_audio
from dotsjax.audio.prepare import prepare_prompt, prepare_source
from dotsjax.audio.waveform import Waveform
from dotsjax.engine.noise import Noise, read_noise
from dotsjax.engine.request import EngineRequest, PromptAudio
from dotsjax.errors import InputError
from dotsjax.inference.requests import Edit, Request, Speak
from dotsjax.inference.sampler_options import choose_sampler, warn_of_ignored_options
from dotsjax.inference.segments import split_into_segments
from dotsjax.model.config import ModelConfig
from dotsjax.text.closed_vocabulary import plain_instruction, plain_text
from dotsjax.text.duration import estimate_edited_duration, estimate_speech_duration
from dotsjax.text.language import language_tag, with_tag
from dotsjax.text.sequence import edit_prefix, speech_prefix
from dotsjax.text.tokenizer import AUDIO_SPAN, Tokenizer

# A segment's default length limit is this multiple of its expected duration, plus this margin.
LENGTH_LIMIT_FACTOR, LENGTH_MARGIN_SECONDS = 2, 3.0


@dataclass(frozen=True)
class ProcessedRequest:
    """`pending_texts` become segments once the first segment's audio exists, since it is their prompt."""

    segments: list[EngineRequest]
    first_text: str = ""
    pending_texts: tuple[str, ...] = ()
    language_tag: str = ""


class InputProcessor:
    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer = config, tokenizer
        self._audio_format = config.vae.sample_rate, config.patch_samples

    def process_request(self, request: Request) -> ProcessedRequest:
        """Raises `InputError` if this model cannot run `request`."""
        warn_of_ignored_options(choose_sampler(self._config, request)[0], request)
        if isinstance(request, Edit):
            return ProcessedRequest([self._build_edit(request)])
        text, prompt_text = self._normalize_text(request.text), self._normalize_text(request.prompt_text)
        tag = "" if self._config.words else language_tag(request.language, text)
        texts = split_into_segments(request, text)
        if request.prompt_audio is None:
            first_segment = self._build_speech(request, 0, texts[0], None, "", tag)
            return ProcessedRequest([first_segment], texts[0], tuple(texts[1:]), tag)
        prompt = PromptAudio.from_samples(prepare_prompt(read_audio(request.prompt_audio), *self._audio_format))
        if not prompt_text and not self._config.speaker_encoder:
            raise InputError("this model has no speaker encoder, so prompt_audio needs prompt_text")
        return ProcessedRequest(
            [self._build_speech(request, *item, prompt, prompt_text, tag) for item in enumerate(texts)]
        )

    def build_dependent_segments(
        self, request: Request, processed: ProcessedRequest, first_audio: Waveform
    ) -> list[EngineRequest]:
        samples = prepare_prompt(read_audio((first_audio, self._config.vae.sample_rate)), *self._audio_format)
        return self._build_pending_segments(request, processed, PromptAudio.from_samples(samples))

    def estimate_segments(self, request: Request, processed: ProcessedRequest) -> list[EngineRequest]:
        """All segments, the dependent ones with a placeholder prompt of the maximum length."""
        sample_count = processed.segments[0].max_new_patch_count * self._config.patch_samples
        placeholder = PromptAudio(np.broadcast_to(np.float32(0), sample_count), b"")
        return processed.segments + self._build_pending_segments(request, processed, placeholder)

    def _build_pending_segments(
        self, request: Request, processed: ProcessedRequest, prompt: PromptAudio
    ) -> list[EngineRequest]:
        if isinstance(request, Edit):
            return []
        return [
            self._build_speech(request, index, text, prompt, processed.first_text, processed.language_tag)
            for index, text in enumerate(processed.pending_texts, start=1)
        ]

    def _normalize_text(self, text: str | None) -> str:
        text, vocabulary = (text or "").strip(), self._config.words
        return plain_text(text, vocabulary, self._config.most_words) if text and vocabulary else text

    def _build_edit(self, request: Edit) -> EngineRequest:
        config, (instruction, *transcripts) = self._config, request.get_transcripts()
        source_text, target_text = map(self._normalize_text, transcripts)
        tagged = (
            plain_instruction(instruction, config.words, config.most_words) if config.words else instruction.model_text
        )
        prompt = PromptAudio.from_samples(prepare_source(read_audio(request.source_audio), *self._audio_format))
        patch_count = len(prompt.samples) // config.patch_samples
        tokens = edit_prefix(self._tokenizer, source_text, patch_count, tagged, target_text)
        seconds = estimate_edited_duration(instruction, patch_count * config.patch_seconds, source_text, target_text)
        use_speaker = instruction.uses_speaker_vector if request.use_xvector == "auto" else request.use_xvector == "on"
        return self._build_segment(
            request, 0, tokens, seconds, prompt, patch_count, is_continuation=False, use_speaker=use_speaker
        )

    def _build_speech(
        self, request: Speak, segment_index: int, text: str, prompt: PromptAudio | None, prompt_text: str, tag: str
    ) -> EngineRequest:
        patch_count = len(prompt.samples) // self._config.patch_samples - 1 if prompt and prompt_text else 0
        full_text = with_tag(tag, self._normalize_text(f"{prompt_text}\n{text}" if prompt_text else text))
        tokens, seconds = speech_prefix(self._tokenizer, full_text, patch_count), estimate_speech_duration(text)
        options = {"is_continuation": bool(prompt_text), "use_speaker": prompt is not None}
        return self._build_segment(request, segment_index, tokens, seconds, prompt, patch_count, **options)

    def _build_segment(
        self,
        request: Request,
        segment_index: int,
        tokens: list[int],
        expected_seconds: float,
        prompt: PromptAudio | None,
        prompt_patch_count: int,
        *,
        is_continuation: bool,
        use_speaker: bool,
    ) -> EngineRequest:
        config, max_generate_length = self._config, request.max_generate_length
        sampler, guidance_scale = choose_sampler(config, request)
        if max_generate_length is None:
            max_seconds = LENGTH_LIMIT_FACTOR * expected_seconds + LENGTH_MARGIN_SECONDS
            max_new_patch_count = math.ceil(max_seconds / config.patch_seconds) + is_continuation
            length_error_message = (
                f"the model did not stop within {max_seconds:.1f} s, where about {expected_seconds:.1f} s were "
                "expected; try another seed, or set max_generate_length"
            )
        elif max_generate_length <= (recording_patch_count := prompt_patch_count + is_continuation):
            raise InputError(f"{max_generate_length=} must exceed the recording's {recording_patch_count} patches")
        else:
            max_new_patch_count, length_error_message = max_generate_length - prompt_patch_count, None
        noise = None if request.noise is None else read_noise(request.noise, config)
        expected_patch_count = math.ceil(expected_seconds / config.patch_seconds) + is_continuation
        segment = EngineRequest(
            tokens=(token_array := np.array(tokens, np.int32)),
            is_patch=token_array == self._tokenizer.special(AUDIO_SPAN),
            prompt_audio=prompt,
            prompt_patch_count=prompt_patch_count,
            is_continuation=is_continuation,
            use_speaker=use_speaker and config.speaker_encoder,
            expected_patch_count=min(max_new_patch_count, expected_patch_count),
            max_new_patch_count=max_new_patch_count,
            length_error_message=length_error_message,
            sampler=sampler,
            guidance_scale=guidance_scale,
            speaker_scale=request.speaker_scale,
            noise=Noise(request.seed, segment_index, noise),
        )
        if noise is None:
            return segment
        frame_count, noise_patch_count = (
            prompt_patch_count * config.patch_size,
            len(noise["flow"]) // sampler.noise_sample_count,
        )
        if len(noise["posterior"]) < frame_count or not noise_patch_count:
            raise InputError(f"the noise is too short: posterior needs {frame_count} rows, flow at least one patch")
        return segment.limit_length(noise_patch_count, "the noise ran out of flow draws before the model stopped")
