"""Trains a SentencePiece vocabulary for a model that starts from scratch."""

import io
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import sentencepiece

from dotsjax.errors import InputError, format_error
from dotsjax.text.sequence import LABELS
from dotsjax.text.tokenizer import END_OF_TEXT, SENTENCEPIECE_FILE, SPECIAL_TOKENS, added_token

_SPACE = "▁"
# Markup gets pieces of its own, so that none holds both a tag and part of a word.
_OPENINGS = ("<del>", "<ins>", '<sub targ="', '<emo type="', "<pitch, semitones=", "<rate, factor=")
_MARKUP = (
    *(space + opening for opening in _OPENINGS for space in ("", " ")),
    *(f'<pause act="{act}" level="' for act in ("ins", "red")),
    *(f"</{name}>" for name in ("del", "ins", "sub", "emo", "pitch", "rate")),
    *('" level="', '">', '"/>', ">"),
)


def write_vocabulary(directory: Path, texts: Iterable[str], size: int) -> int:
    """Write the model, and its equal as the `tokenizer.json` that the reference reads. Returns the size reached."""
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=True,
            control_symbols=list(SPECIAL_TOKENS),  # which no text can spell
            user_defined_symbols=[*LABELS, *(piece.replace(" ", _SPACE) for piece in _MARKUP)],
            bos_id=-1,
            eos_id=-1,
            # Text reaches the model as written.
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            split_digits=True,
            num_threads=1,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise InputError(f"cannot train a vocabulary of {size} pieces: {format_error(error)[-240:]}") from error
    (directory / SENTENCEPIECE_FILE).write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    (directory / "tokenizer.json").write_text(json.dumps(_as_unigram(processor)))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT, "pad_token": END_OF_TEXT}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    return len(processor)


def _as_unigram(processor: Any) -> dict[str, Any]:
    def replace(old: str, new: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    pieces = [[processor.id_to_piece(i), processor.get_score(i)] for i in range(len(processor))]
    return {
        "version": "1.0",
        "added_tokens": [added_token(processor.piece_to_id(token), token) for token in SPECIAL_TOKENS],
        "normalizer": replace(" ", _SPACE),
        "pre_tokenizer": None,
        "post_processor": None,
        "decoder": {"type": "Sequence", "decoders": [replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "Unigram", "unk_id": processor.unk_id(), "vocab": pieces, "byte_fallback": True},
    }
