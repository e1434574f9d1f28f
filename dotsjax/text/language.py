"""The language tag, such as `[EN]`, that may open a text."""

import contextlib
import functools
from typing import Any

from dotsjax.errors import InputError

AUTO = "auto_detect"
_ACCENT = "口音:"
# Those that the released models were evaluated on, less Cantonese, which writing does not reliably reveal.
_MODEL_LANGUAGES = frozenset(("ar", "cs", "de", "el", "en", "es", "fi", "fr", "hi", "id", "it", "ja")) | frozenset(
    ("ko", "nl", "pl", "pt", "ro", "ru", "th", "tr", "uk", "vi", "zh")
)
_MIN_MODEL_LANGUAGE_PROBABILITY, _MIN_OTHER_LANGUAGE_PROBABILITY = 0.7, 0.9


def language_tag(language: str | None, text: str) -> str:
    """The tag for a language code or name, for `auto_detect` that of `text`, and "" for none."""
    code = resolve_language(language, text)
    if code == "yue":
        return f"[{_ACCENT}粤语]"
    return f"[{code if code.startswith(_ACCENT) else code.upper()}]" if code else ""


def with_tag(tag: str, text: str) -> str:
    return text if text.startswith(tag) else tag + text


def resolve_language(language: str | None, text: str) -> str | None:
    """The ISO 639 code for the `language` option. An accent passes unchanged."""
    language = (language or "").strip()
    if language.lower() == AUTO:
        language = detect_language(text) or ""
    if language.lower() in ("", "none"):
        return None
    return language if language.startswith(_ACCENT) else _look_up_code(language)


def detect_language(text: str) -> str | None:
    """None when unsure, since a wrong tag changes the pronunciation and a missing one does not."""
    probabilities = dict(_load_identifier().rank(text))
    language = max(probabilities, key=probabilities.__getitem__)
    if language in _MODEL_LANGUAGES:  # likely beforehand, so it competes only with the model's other languages
        threshold = _MIN_MODEL_LANGUAGE_PROBABILITY * sum(probabilities[code] for code in _MODEL_LANGUAGES)
    else:
        threshold = _MIN_OTHER_LANGUAGE_PROBABILITY
    return language if probabilities[language] >= threshold else None


def _look_up_code(language: str) -> str:
    from langcodes import Language

    for look_up in (Language.get, Language.find):
        with contextlib.suppress(LookupError, ValueError):
            match = look_up(language).prefer_macrolanguage()
            if match.language and match.language != "und" and Language.make(match.language).is_valid():
                return match.language
    raise InputError(f"unknown language {language!r}; give a code or name such as en or chinese, {AUTO} or none")


@functools.cache
def _load_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    # Its three-letter codes are mostly dialects, which would take probability from their standard language.
    identifier.set_languages([code for code in identifier.labels if len(code) == 2])
    return identifier
