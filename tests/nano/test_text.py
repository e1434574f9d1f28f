import pytest

from dotsjax import InputError, Instruction
from dotsjax.text.closed_vocabulary import plain_instruction, plain_text

WORDS = "one", "green", "turn"


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ('Turn,  <sub targ="Green!">ONE</sub>.', 'turn <sub targ="green">one</sub>'),
        ('One, <pause act="ins" level="2"/>green', 'one<pause act="ins" level="2"/> green'),
        ('<pitch semitones="-3">One</pitch> turn', "<pitch, semitones=-3>one</pitch> turn"),
        ("one <rate, factor=0.5>green</rate>", "one <rate, factor=0.5>green</rate>"),
        ("one <ins>green</ins> turn", "one <ins>green</ins>turn"),
        ("one turn <ins>green</ins>.", "one turn<ins>green</ins>"),
    ],
)
def test_an_instruction_is_read_as_training_spelt_it(written, read):
    assert plain_instruction(Instruction.parse(written), WORDS, 5) == read


@pytest.mark.parametrize("text", ["one <ins>red</ins>", "one <del>red</del>", '<sub targ="red">one</sub>'])
def test_an_unknown_word_on_either_side_is_named_with_the_known_ones(text):
    with pytest.raises(InputError, match=r"know 'red'; its words are one, green, turn.*dots-studio/dots.tts.edit"):
        plain_instruction(Instruction.parse(text), WORDS, 5)


def test_other_tags_and_wordless_or_long_text_are_refused():
    with pytest.raises(InputError, match=r"up to 5 words.*not 6"):
        plain_instruction(Instruction.parse("one green turn one green <ins>turn</ins>"), WORDS, 5)
    with pytest.raises(InputError, match="no <emo>"):
        plain_instruction(Instruction.parse('<emo type="sad">one</emo>'), WORDS, 5)
    with pytest.raises(InputError, match="no words"):
        plain_text("?!", WORDS, 5)
