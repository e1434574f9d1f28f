"""Recognition errors, attributed to the words of the reference."""

from collections.abc import Sequence

import jiwer
import numpy as np
from jaxtyping import Bool, Int


def count_word_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> Int[np.ndarray, "words"]:
    """An insertion counts at the next word, or at the end at the last."""
    if not hypothesis or not reference:
        return np.ones(len(reference), int)
    errors = np.zeros(len(reference), int)
    for chunk in jiwer.process_words(" ".join(reference), " ".join(hypothesis)).alignments[0]:
        if chunk.type == "insert":
            errors[min(chunk.ref_start_idx, len(errors) - 1)] += chunk.hyp_end_idx - chunk.hyp_start_idx
        elif chunk.type != "equal":
            errors[chunk.ref_start_idx : chunk.ref_end_idx] += 1
    return errors


def make_span_mask(span: range, words: int, margin: int) -> Bool[np.ndarray, "words"]:
    return (np.arange(words) >= span.start - margin) & (np.arange(words) < span.stop + margin)
