"""The tags of an instruction: their attributes, and the spelling that the model was trained on."""

import html
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from dotsjax.errors import InputError, format_suggestion

EMOTIONS = ("happy", "angry", "sad", "afraid", "disgusted", "melancholic", "surprised", "calm", "neutral", "none")
PAUSE_SECONDS = {"1": 0.2, "2": 0.5, "3": 0.8}
POINT_TAGS = frozenset({"pause", "spk_transfer"})
TEXT_TAGS = frozenset({"ins", "del", "sub"})
DEFAULT_LEVEL = "2"

# As corpora and classifiers also spell them.
_OTHER_NAMES = {
    "happy": "hap happiness joy",
    "angry": "ang anger",
    "sad": "sadness",
    "afraid": "fea fear fearful",
    "disgusted": "dis disgust",
    "melancholic": "melancholy",
    "surprised": "sur surprise",
    "calm": "",
    "none": "neu neutral",
}

# A check returns what it expected, or None if the value is fine.
Check = Callable[[str], str | None]


def _free_text(value: str) -> None:
    return None


def _one_of(*choices: str) -> Check:
    return lambda value: None if value in choices else f"one of {', '.join(choices)}"


def _between(low: float, high: float) -> Check:
    def check(value: str) -> str | None:
        is_number = re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)", value)
        return None if is_number and low <= float(value) <= high else f"a number from {low:g} to {high:g}"

    return check


@dataclass(frozen=True)
class _Grammar:
    attributes: dict[str, Check] = field(default_factory=dict)
    needs_one_of: tuple[str, ...] = ()


GRAMMAR = {
    "ins": _Grammar(),
    "del": _Grammar(),
    "sub": _Grammar({"targ": _free_text}, ("targ",)),
    "emo": _Grammar(
        {
            "type": _one_of(*EMOTIONS),
            "level": _one_of("1", "2", "3", "inc", "dec"),
            "desc": _free_text,
            "alpha": _free_text,
            "dur": _free_text,
        },
        ("type", "desc"),
    ),
    "pitch": _Grammar({"semitones": _between(-12, 12)}, ("semitones",)),
    "rate": _Grammar({"factor": _between(0.3, 3)}, ("factor",)),
    "pause": _Grammar({"act": _one_of("ins", "red"), "level": _one_of(*PAUSE_SECONDS)}, ("act",)),
    "enhance": _Grammar(),
    "bg": _Grammar({"desc": _free_text}),
    "spk_transfer": _Grammar(),
}


def emotion_named(label: str) -> str | None:
    """The model's name for an emotion, if it has one."""
    return next((name for name, others in _OTHER_NAMES.items() if label.lower() in (name, *others.split())), None)


def quoted(text: str) -> str:
    """`text` as an attribute's value. Apostrophes stay as they are."""
    return '"' + html.escape(text, quote=False).replace('"', "&quot;") + '"'


def instruction_error(position: int, error_message: str) -> InputError:
    return InputError(f"instruction, character {position + 1}: {error_message}")


@dataclass(frozen=True)
class Tag:
    """An opening or self-closing tag. `spelling` is the tag as written, at index `position`."""

    name: str
    attributes: dict[str, str]
    spelling: str
    position: int

    def __post_init__(self) -> None:
        if error_message := self._problem():
            raise instruction_error(self.position, error_message)

    def _problem(self) -> str | None:
        grammar = GRAMMAR[self.name]
        for key, value in self.attributes.items():
            if key not in grammar.attributes:
                hint = format_suggestion(key, grammar.attributes) if grammar.attributes else "it takes none"
                return f"<{self.name}> has no attribute {key!r}; {hint}"
            if expected := grammar.attributes[key](value):
                return f"{key}={value!r} in <{self.name}> must be {expected}"
        if grammar.needs_one_of and not self.attributes.keys() & grammar.needs_one_of:
            return f"<{self.name}> needs the attribute {' or '.join(grammar.needs_one_of)}"
        if "desc" in self.attributes and self.attributes.keys() & {"type", "level"}:
            return "<emo> takes either desc, or type and level"
        return None

    @property
    def trained_spelling(self) -> str:
        """The tag unchanged, unless it is doteBench's form of a tag that the model knows in another."""
        if self.name in ("pitch", "rate"):
            ((key, value),) = self.attributes.items()
            has_comma_form = "," in self.spelling and not re.search("[\"']", self.spelling)
            return self.spelling if has_comma_form else f"<{self.name}, {key}={value}>"
        by_label = self.attributes.get("type", "none") != "none" and "alpha" not in self.attributes
        if (self.name == "pause" or by_label) and "level" not in self.attributes:
            end = "/>" if self.name == "pause" else ">"
            return f'{self.spelling[:-1].rstrip().removesuffix("/").rstrip()} level="{DEFAULT_LEVEL}"{end}'
        return self.spelling
