"""Text to token ids."""

import hashlib
import json
from pathlib import Path
from typing import Any, Protocol

import sentencepiece
import tokenizers

from dotsjax.errors import CheckpointError, format_error

AUDIO_START = "<|audio_gen_start|>"
AUDIO_SPAN = "<|audio_gen_span|>"
AUDIO_END = "<|audio_gen_end|>"
END_OF_TEXT = "<|endoftext|>"
# Those that the reference looks for in a vocabulary.
SPECIAL_TOKENS = (END_OF_TEXT, "<|audio_comp_span|>", AUDIO_START, AUDIO_SPAN, AUDIO_END, "<|text_cond_end|>")
SENTENCEPIECE_FILE = "sentencepiece.model"


class Tokenizer(Protocol):
    size: int
    digest: str

    def encode(self, text: str) -> list[int]:
        """Ids of `text` as plain text, even where it spells a special token."""

    def special(self, token: str) -> int: ...


def open_tokenizer(directory: Path) -> Tokenizer:
    own = directory / SENTENCEPIECE_FILE
    return SentencePieceTokenizer(own) if own.exists() else BpeTokenizer(directory / "tokenizer.json")


def added_token(number: int, token: str) -> dict[str, Any]:
    """A special token's entry in `tokenizer.json`."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": token, **flags, "special": True}


class SentencePieceTokenizer:
    """The vocabulary of a model that was trained from scratch."""

    def __init__(self, path: Path) -> None:
        try:
            self._processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise CheckpointError(f"{path} is not a readable tokenizer: {format_error(error)}") from error
        self.size, self.digest = len(self._processor), hashlib.sha256(path.read_bytes()).hexdigest()

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def special(self, token: str) -> int:
        return self._processor.piece_to_id(token)


class BpeTokenizer:
    """The released checkpoints' byte-level BPE, from `tokenizer.json`."""

    def __init__(self, path: Path) -> None:
        try:
            description = json.loads(content := path.read_bytes())
            added = {token["content"]: token["id"] for token in description["added_tokens"]}
            self.size = len(added.keys() | description["model"]["vocab"].keys())
            # Without its added tokens, so that no text can produce one.
            plain: Any = tokenizers.Tokenizer.from_str(json.dumps(description | {"added_tokens": []}))
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{path} is not a readable tokenizer: {format_error(error)}") from error
        if missing := [token for token in (AUDIO_START, AUDIO_SPAN, AUDIO_END) if token not in added]:
            raise CheckpointError(f"{path} lacks the special tokens {', '.join(missing)}")
        self._special, self.digest = added, hashlib.sha256(content).hexdigest()
        # Version 1 must compile; transformers holds its users at 0.x, which cannot.
        self._plain = plain.compile() if hasattr(plain, "compile") else plain

    def encode(self, text: str) -> list[int]:
        return self._plain.encode(text, add_special_tokens=False).ids

    def special(self, token: str) -> int:
        return self._special[token]
