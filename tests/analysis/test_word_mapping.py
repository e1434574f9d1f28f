import numpy as np

from dotsjax import Instruction
from dotsjax.analysis.word_mapping import WordMapping
from tests import cases


def map_words(instruction):
    return WordMapping.from_instruction(Instruction.parse(instruction))


def test_operations_and_unchanged_words_are_located_on_both_sides():
    mapping = map_words(
        '<ins>oh my</ins> a <sub targ="x y">b</sub> <del>c</del> <rate, factor=2>d e</rate><pause act="ins"/> 你好'
    )
    assert [(o.source, o.target) for o in mapping.operations] == [
        (range(0), range(2)),
        (range(1, 2), range(3, 5)),
        (range(2, 3), range(0)),
        (range(3, 5), range(5, 7)),
        (range(0), range(0)),
    ]
    assert [(o.source.start, o.target.start) for o in mapping.operations[2::2]] == [(2, 5), (5, 7)]
    assert [(*w[:2], *w.tags) for w in mapping.unchanged_words] == [
        (0, 2),
        (3, 5, "rate"),
        (4, 6, "rate"),
        (5, 7),
        (6, 8),
    ]


def test_unchanged_words_are_the_same_words_in_order_for_any_instruction():
    for text in cases.random_instructions(300, seed=2):
        mapping = map_words(text)
        assert all(mapping.source[word.source] == mapping.target[word.target] for word in mapping.unchanged_words)
        assert (np.diff([word.target for word in mapping.unchanged_words]) > 0).all()
