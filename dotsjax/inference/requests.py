"""The request types. Their fields are also the commands' flags and a manifest's columns."""

import copy
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from dotsjax.audio.sources import take_snapshot
from dotsjax.errors import InputError, format_error, format_suggestion
from dotsjax.text.instruction import MAX_CHARACTERS, Instruction
from dotsjax.text.language import AUTO, language_tag

MAX_TEXT_CHARACTERS = 50_000
MAX_PATCHES = 4096
MAX_STEPS = 256


def _validate_noise(value: Any) -> Any:
    if isinstance(value, Mapping):
        return copy.deepcopy(dict(value))
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    raise ValueError("must be an .npz file, or a mapping with the arrays posterior and flow")


def _validate_unicode(text: str) -> str:
    text.encode()  # refuses the lone surrogates that stand for undecodable bytes in a command line
    return text


def _get_instruction_text(value: Any) -> Any:
    return value.model_text if isinstance(value, Instruction) else value


def _normalize_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _parse_switch(value: Any) -> Any:
    words = {"true": "on", "yes": "on", "1": "on", "false": "off", "no": "off", "0": "off"}
    return words.get(_normalize_case(str(value)), _normalize_case(value))


Audio = Annotated[Any, PlainValidator(take_snapshot)]
Text = Annotated[str, Field(max_length=MAX_CHARACTERS), AfterValidator(_validate_unicode)]
OdeMethod = Annotated[Literal["euler", "midpoint", "rk4"], BeforeValidator(_normalize_case)]


class GenerationOptions(BaseModel):
    """The options that edits and speech share. A bad one raises `InputError` at once."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    seed: int = Field(default=0, ge=0, description="the same seed gives the same audio (default: 0)")
    num_steps: int | None = Field(
        default=None,
        ge=1,
        le=MAX_STEPS,
        description="solver steps (default: 10, MeanFlow 4, or what the checkpoint fixes)",
    )
    guidance_scale: float | None = Field(
        default=None, ge=0, le=100, description="classifier-free guidance (default: 1.2)"
    )
    speaker_scale: float = Field(default=1.5, ge=0, le=100, description="scale of the speaker vector (default: 1.5)")
    ode_method: OdeMethod | None = Field(default=None, description="euler (default), midpoint or rk4")
    max_generate_length: int | None = Field(
        default=None, ge=1, le=MAX_PATCHES, description="stop at this many patches, the recording's included"
    )
    noise: Annotated[Any, PlainValidator(_validate_noise)] | None = Field(
        default=None, description="an .npz file with the arrays posterior and flow, used in place of the seed"
    )

    def __init__(self, /, **fields: Any) -> None:
        known_names = {field.alias or name for name, field in type(self).model_fields.items()}
        for name in fields.keys() - known_names:
            raise InputError(
                f"{type(self).__name__.lower()} has no option {name!r}; {format_suggestion(name, known_names)}"
            )
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InputError(format_error(error)) from None


class Edit(GenerationOptions):
    """Edit a recording as an instruction says."""

    source_audio: Audio = Field(description="the recording to edit")
    instruction: Annotated[Text, BeforeValidator(_get_instruction_text)] = Field(
        description="its transcript, with the edits marked as tags"
    )
    source_text: Text | None = Field(
        default=None, description="the recording's transcript (default: from the instruction)"
    )
    target_text: Text | None = Field(
        default=None, description="the result's transcript (default: from the instruction)"
    )
    use_xvector: Annotated[Literal["auto", "on", "off"], BeforeValidator(_parse_switch)] = Field(
        default="auto", description="use the source's speaker vector: auto (default), on or off"
    )

    def get_transcripts(self) -> tuple[Instruction, str, str]:
        """The parsed instruction, and the source and target transcripts that the model will read."""
        instruction = Instruction.parse(self.instruction)
        source, target = (self.source_text or "").strip(), (self.target_text or "").strip()
        return instruction, source or instruction.source_text, target or instruction.target_text

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        for side, text in zip(("source", "target"), self.get_transcripts()[1:], strict=True):
            if not text:
                raise ValueError(f"the {side} transcript is empty: the instruction leaves no words in it")
        return self


class Speak(GenerationOptions):
    """Speak a text: in any voice, in a prompt's voice, or continuing a prompt whose transcript is given."""

    text: Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS), AfterValidator(_validate_unicode)] = Field(
        description="what to say"
    )
    prompt_audio: Audio | None = Field(default=None, description="a recording of the voice to use")
    prompt_text: Text | None = Field(default=None, description="its transcript, which makes the likeness closer")
    language: str | None = Field(
        default=None, description=f"a code or name such as en or chinese, or {AUTO} (default: none)"
    )

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if not self.text.strip():
            raise ValueError("text is empty")
        if self.prompt_text and self.prompt_text.strip() and self.prompt_audio is None:
            raise ValueError("prompt_text needs prompt_audio")
        if (self.language or "").strip().lower() != AUTO:
            language_tag(self.language, self.text)
        return self


Request = Edit | Speak
PATH_FIELDS = ("source_audio", "prompt_audio", "noise")


def get_input_audio(request: Request) -> Any:
    return request.source_audio if isinstance(request, Edit) else request.prompt_audio


def check_request_type(request: Any, name: str = "request") -> None:
    if not isinstance(request, Edit | Speak):
        raise InputError(f"{name} is a {type(request).__name__}, not an Edit or a Speak")
