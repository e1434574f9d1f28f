"""Decides which segments a text is spoken in. It needs no checkpoint."""

from dotsjax.errors import InputError
from dotsjax.inference.requests import Speak
from dotsjax.text.duration import estimate_speech_duration
from dotsjax.text.language import detect_language, resolve_language
from dotsjax.text.sentences import split_text

# Text expected to last longer than the first is split. Without a prompt, a short first segment sets the voice.
MAX_UNSPLIT_SECONDS, SEGMENT_SECONDS, PROMPT_SEGMENT_SECONDS = 30.0, 20.0, 5.0


def split_into_segments(request: Speak, text: str) -> list[str]:
    """`text` is the request's, as the model will read it."""
    is_one_pass = request.max_generate_length is not None or request.noise is not None
    if is_one_pass or estimate_speech_duration(text) <= MAX_UNSPLIT_SECONDS:
        return [text]
    language = resolve_language(request.language, text) or detect_language(text) or "en"
    first_seconds = PROMPT_SEGMENT_SECONDS if request.prompt_audio is None else None
    if not (segments := split_text(text, SEGMENT_SECONDS, first_seconds, language)):
        raise InputError("text has no words")
    return segments
