import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dotsjax import InputError, Instruction
from tests import cases


@pytest.mark.parametrize(
    ("text", "source", "target"),
    [
        ('Hello <sub targ="small">brave</sub> world.', "Hello brave world.", "Hello small world."),
        ("a<ins>big</ins>dog", "a dog", "a big dog"),
        ("stop <del>now</del>, please", "stop now, please", "stop, please"),
        ('今天<sub targ="很热">很冷</sub><ins>啊</ins>。', "今天很冷。", "今天很热啊。"),
        ("don&#x27;t <SUB TARG='a &amp; b'>x</SUB>", "don't x", "don't a & b"),
        ('<enhance><bg desc="rain">one <pause act="red" level="1"/>two</bg></enhance>', "one two", "one two"),
        ('<emo desc="warm, slow">hi</emo><spk_transfer/> <pitch, semitones=-3>you</pitch>', "hi you", "hi you"),
        (' <emo type="none">a</emo> <rate, factor=0.50>b</rate> ', "a b", "a b"),
    ],
)
def test_the_models_dialect_passes_byte_for_byte(text, source, target):
    instruction = Instruction.parse(text)
    assert (instruction.source_text, instruction.target_text, instruction.model_text) == (source, target, text)


def test_transcripts_equal_the_references():
    rows = [json.loads(line) for line in (cases.GOLDEN / "transcripts.jsonl").read_text(encoding="utf-8").splitlines()]
    assert len(rows) > 200
    for text, *expected in rows:
        found = Instruction.parse(text)
        assert [found.source_text, found.target_text, found.uses_speaker_vector] == expected, text


@pytest.mark.parametrize(
    ("xml", "trained"),
    [
        ('<pitch semitones="3">up</pitch>', "<pitch, semitones=3>up</pitch>"),
        (' a <rate factor="1.20">b</rate> ', "a <rate, factor=1.20>b</rate>"),
        ('a<pause act="ins"/> b', 'a<pause act="ins" level="2"/> b'),
        ('a<pause act="red" /> b', 'a<pause act="red" level="2"/> b'),
        ('<emo type="happy">it&#x27;s</emo>', '<emo type="happy" level="2">it&#x27;s</emo>'),
        ('<emo type="neutral" level="1">a</emo>', '<emo type="neutral" level="1">a</emo>'),
    ],
)
def test_dotebench_xml_is_compiled_to_the_trained_spelling(xml, trained):
    assert Instruction.parse(xml).model_text == trained


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ab <inz>c</inz>", "character 4: unknown tag <inz>; did you mean 'ins'"),
        ('<sub target="a">b</sub>', "character 1: <sub> has no attribute 'target'; did you mean 'targ'"),
        ("a <sub>b</sub>", "character 3: <sub> needs the attribute targ"),
        ("<sub targ=a>b</sub>", "character 11: targ in <sub> needs quotes"),
        ('<sub targ="a>b</sub>', "character 6: malformed attribute"),
        ('<sub targ="a" targ="b">c</sub>', "character 15: <sub> repeats"),
        ("a <del>b", "character 3: <del> is never closed"),
        ("<del><ins>a</del></ins>", "character 12: unexpected </del>: <ins> must close first"),
        ("1 < 2", "character 3: stray '<'"),
        ("<pitch, semitones=13>a</pitch>", "from -12 to 12"),
        ('<rate factor="nan">a</rate>', "from 0.3 to 3"),
        ('<emo type="bored">a</emo>', "one of happy"),
        ('<emo type="sad" desc="x">a</emo>', "either desc, or type"),
        ('<pause act="ins" level="4"/>', "one of 1, 2, 3"),
        ('<pause act="ins">', "<pause> is written <pause .../>"),
        ("<|audio_gen_span|>", "character 1: malformed tag"),
        ("  ", "empty"),
        pytest.param("<ins>" * 50, "nested more than", id="deep"),
        pytest.param("a" * 20_001, "the limit is 20,000", id="long"),
    ],
)
def test_a_fault_is_named_with_its_position(text, message):
    with pytest.raises(InputError) as raised:
        Instruction.parse(text)
    assert message in str(raised.value)


FRAGMENTS = [
    "<",
    ">",
    "/",
    "ins",
    "sub",
    "pause",
    "pitch",
    " targ=",
    ' act="ins"',
    ' semitones="1"',
    '"',
    ",",
    " ",
    "a",
]
TAGS = ["<ins>", "</ins>", '<pitch semitones="2">', "</pitch>", '<pause act="red"/>', '<emo type="sad">', "</emo>"]


@given(st.lists(st.sampled_from(FRAGMENTS + 3 * TAGS), max_size=6).map("".join))
def test_any_text_is_refused_or_compiles_to_a_fixed_point(text):
    try:
        first = Instruction.parse(text)
    except InputError:
        return
    assert Instruction.parse(first.model_text) == first
