"""The engine's input: one segment, tokenized, with its limits and sampling options."""

import hashlib
import weakref
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Int

from dotsjax.audio.waveform import Waveform
from dotsjax.engine.noise import Noise
from dotsjax.engine.sampler import Sampler


@dataclass(frozen=True, eq=False)
class PromptAudio:
    """A recording at the model's sample rate, padded to whole patches."""

    samples: Waveform
    digest: bytes

    @classmethod
    def from_samples(cls, samples: Waveform) -> Self:
        """Live requests with equal samples share one instance."""
        digest = hashlib.sha256(samples.data).digest()
        return _INTERNED_PROMPTS.setdefault(digest, cls(samples, digest))


_INTERNED_PROMPTS: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class EngineRequest:
    tokens: Int[np.ndarray, "tokens"]
    is_patch: Bool[np.ndarray, "tokens"]  # the tokens that stand for the prompt's patches
    prompt_audio: PromptAudio | None
    prompt_patch_count: int
    is_continuation: bool  # the prompt is also the DiT's history, and the first new patch repeats its last one
    use_speaker: bool
    expected_patch_count: int
    max_new_patch_count: int
    length_error_message: str | None  # None if stopping at `max_new_patch_count` is a valid result
    sampler: Sampler
    guidance_scale: float
    speaker_scale: float
    noise: Noise
    is_streaming: bool = False  # a consumer waits for each chunk, so latency counts more than throughput

    @property
    def history_patch_count(self) -> int:
        return self.prompt_patch_count if self.is_continuation else 0

    def limit_length(self, max_new_patch_count: int, length_error_message: str) -> Self:
        if max_new_patch_count >= self.max_new_patch_count:
            return self
        return replace(self, max_new_patch_count=max_new_patch_count, length_error_message=length_error_message)
