"""The `data` section of a training config."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from dotsjax.audio.prepare import EDGE_SECONDS
from dotsjax.config import Settings
from dotsjax.data.records import SPEECH

# The paper's, and a weight for pairs that hold several kinds of edit.
DEFAULT_WEIGHTS = {SPEECH: 48.0, "text": 4.0, "emotion": 4.0, "prosody": 2.0, "pause": 1.0, "mixed": 2.0}
Probability = Annotated[float, Field(ge=0, le=1)]


class DataSettings(Settings):
    sources: tuple[str, ...] = ()
    weights: dict[str, NonNegativeFloat] = Field(default_factory=dict)  # laid over DEFAULT_WEIGHTS
    row_patches: int = Field(default=1024, ge=1, le=8192)  # the target patches that one packed row holds
    max_seconds: float = Field(default=40.0, gt=0, le=60)
    max_text_tokens: int = Field(default=1024, ge=1)
    concatenate: Probability = 0.6
    enhance: Probability = 0.1
    background: Probability = 0.1
    condition_dropout: Probability = 0.2
    speaker_dropout: Probability = 0.2
    time_power: float = Field(default=1.0, ge=0.1, le=10)  # over 1, more examples are mostly noise
    cross_entropy: Literal["none", "end", "text"] = "none"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.enhance + self.background > 1:
            raise ValueError("enhance and background are alternatives, so they must add up to at most 1")
        return self

    def get_max_patch_count(self, patch_seconds: float) -> int:
        """The patches of a recording of `max_seconds`, with the silence that is added at its edges."""
        return math.ceil((self.max_seconds + 2 * EDGE_SECONDS) / patch_seconds)
