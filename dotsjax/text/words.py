"""Words as doteBench counts them: each Han character, and each run of other word characters."""

import re
import unicodedata

from dotsjax.text.transcripts import HAN

WORD = re.compile(rf"{HAN.pattern}|(?:(?!{HAN.pattern})\w)+")


def split_normalized_words(text: str) -> list[str]:
    return [word.lower() for word in WORD.findall(unicodedata.normalize("NFKC", text))]


def has_digits(text: str) -> bool:
    return bool(re.search("[0-9]", text))


def infer_script_language(text: str) -> str:
    return "zh" if HAN.search(text) else "en"
