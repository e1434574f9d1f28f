import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from dotsjax import Instruction
from dotsjax.text.joining import join_instructions, join_transcripts
from dotsjax.text.reverse import reverse
from dotsjax.text.tokenizer import AUDIO_SPAN, open_tokenizer
from dotsjax.text.vocabulary import write_vocabulary


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        ("a<ins>b</ins> c", "a <del>b</del> c"),
        ("a <del>b</del> c", "a <ins>b</ins>c"),
        ('say <sub targ="a &lt; b">"hi"</sub>.', 'say <sub targ="&quot;hi&quot;">a &lt; b</sub>.'),
        ('你<sub targ="们">好</sub>吗', '你<sub targ="好">们</sub>吗'),
        ('<pitch semitones="-3">a</pitch> b', "<pitch, semitones=3>a</pitch> b"),
        ("a <rate, factor=0.5>b</rate>", "a <rate, factor=2.00>b</rate>"),
        ('a,<pause act="ins" level="3"/> b', 'a,<pause act="red" level="3"/> b'),
        ('<emo type="sad">a</emo>', None),
        ("<enhance>a <del>b</del></enhance>", None),
        ("<rate, factor=0.3>a</rate>", None),
    ],
)
def test_reversing(forward, backward):
    undone = reverse(Instruction.parse(forward))
    assert (undone and undone.model_text) == backward


WORD = st.sampled_from(["cat", "it's", "well-known", "你好", "7", "so,", "R&amp;D"])
FORMS = ["{}", "{}", "<ins>{}</ins>", "<del>{}</del>", '<sub targ="dog">{}</sub>', "<pitch, semitones=2>{}</pitch>"]


@given(st.lists(st.builds(str.format, st.sampled_from(FORMS), WORD), max_size=8))
def test_a_reversed_instruction_swaps_the_transcripts(parts):
    forward = Instruction.parse(" ".join(["go", *parts]))
    backward = reverse(forward)
    assert backward.source_text == forward.target_text
    assert "".join(backward.target_text.split()) == "".join(forward.source_text.split())


@pytest.mark.parametrize(
    ("parts", "joined"),
    [
        (["a<ins>b</ins> ", "c d"], "a<ins>b</ins><spk_transfer/> c d"),
        (["a", "<ins>b</ins>c", "d"], "a<spk_transfer/> <ins>b</ins>c d"),
        (["<del>a</del>", "<del>b</del> c"], "<del>a</del> <del>b</del> c"),
        (["你", "好<del>吗</del>", "好"], "你好<del>吗</del> 好"),
    ],
)
def test_joining_marks_only_the_seams_that_an_insertion_touches(parts, joined):
    assert join_instructions(parts) == joined
    assert join_transcripts(["你", "好 ", "b"]) == "你好 b"


def test_a_trained_vocabulary_keeps_text_as_text_and_equals_its_export(tmp_path):
    words = ["red", "green", "你好", "<del>blue</del>", "stop"]
    size = write_vocabulary(tmp_path, [f"{a} {b} {c}" for a in words for b in words for c in words], 400)
    tokenizer = open_tokenizer(tmp_path)
    assert 256 < tokenizer.size == size <= 400
    assert tokenizer.special(AUDIO_SPAN) not in tokenizer.encode(f"red {AUDIO_SPAN}")
    assert len(tokenizer.encode(" green")) == len(tokenizer.encode("[文本]")) == 1
    exported = tokenizers.Tokenizer.from_str(json.dumps(json.loads((tmp_path / "tokenizer.json").read_text())))
    exported = exported.compile() if hasattr(exported, "compile") else exported
    assert tokenizer.encode("<del>red</del>")[1:-1] == tokenizer.encode("red")
    marked = '<sub targ="red">stop</sub> <pitch, semitones=-3>red</pitch><pause act="red" level="2"/> green'
    for text in ("red  green <del>blue</del>", marked, "[原文本]", "Zoë 你好\nstop"):
        assert exported.encode(text).ids == tokenizer.encode(text)
