"""A byte-level BPE tokenizer made without a download, which the reference also loads."""

import itertools
import json
import re
from pathlib import Path

from dotsjax.text.tokenizer import END_OF_TEXT, SPECIAL_TOKENS, added_token

# Qwen2's pattern for cutting text into words.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def write_toy_tokenizer(directory: Path, words: str, size: int) -> int:
    """Write a vocabulary of bytes and of `words`, filled up to `size`, and return its size."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    letters = {byte: chr(byte) for byte in printable} | {byte: chr(256 + i) for i, byte in enumerate(others)}
    merges: dict[tuple[str, str], None] = {}
    for word in re.findall(r" ?[^\W\d]+", words):
        # Merge in the order that BPE will, so that the word ends as one token.
        parts = [letters[byte] for byte in word.encode()]
        while len(parts) > 1:
            pairs = list(itertools.pairwise(parts))
            pair = next((merge for merge in merges if merge in pairs), pairs[0])
            merges[pair] = None
            parts[pairs.index(pair) : pairs.index(pair) + 2] = ["".join(pair)]
    tokens = list(dict.fromkeys([*letters.values(), *map("".join, merges)]))
    tokens += [f"unused{index}" for index in range(size - len(tokens) - len(SPECIAL_TOKENS))]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": _WORDS}, "behavior": "Isolated", "invert": False}
    description = {
        "version": "1.0",
        "added_tokens": [added_token(len(tokens) + i, token) for i, token in enumerate(SPECIAL_TOKENS)],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": list(merges)},
    }
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": END_OF_TEXT, "pad_token": END_OF_TEXT}
    (directory / "tokenizer.json").write_text(json.dumps(description))
    (directory / "tokenizer_config.json").write_text(json.dumps(settings | {"unk_token": None}))
    return len(tokens) + len(SPECIAL_TOKENS)
