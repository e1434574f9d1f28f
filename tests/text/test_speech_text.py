import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dotsjax import InputError, Instruction
from dotsjax.cli.main import main
from dotsjax.text.duration import estimate_edited_duration, estimate_speech_duration
from dotsjax.text.language import language_tag
from dotsjax.text.sentences import split_text
from dotsjax.text.sequence import speech_prefix
from dotsjax.text.tokenizer import AUDIO_SPAN, AUDIO_START, BpeTokenizer


def test_text_that_spells_a_special_token_stays_text(checkpoints):
    tokenizer = BpeTokenizer(checkpoints("flow") / "tokenizer.json")
    ids = speech_prefix(tokenizer, f"say {AUDIO_SPAN} and {AUDIO_START}", prompt_patches=2)
    assert ids.count(tokenizer.special(AUDIO_SPAN)) == 2
    assert ids.count(tokenizer.special(AUDIO_START)) == 1


@pytest.mark.parametrize(
    ("language", "tag"),
    [(None, ""), ("none", ""), ("EN", "[EN]"), ("chinese", "[ZH]"), ("cmn", "[ZH]"), ("Cantonese", "[口音:粤语]")],
)
def test_language_tags(language, tag):
    assert language_tag(language, "text") == tag


def test_an_unknown_language_is_refused():
    with pytest.raises(InputError, match="unknown language 'englsh'"):
        language_tag("englsh", "text")


def test_text_is_split_between_sentences():
    assert split_text('Mr. Smith paid 3.50 for it. "Why?" she asked him.', 2.5) == [
        "Mr. Smith paid 3.50 for it.",
        '"Why?" she asked him.',
    ]
    assert split_text("今天天气很好。“我们走吧！”他说。", 2) == ["今天天气很好。", "“我们走吧！”他说。"]


@given(st.lists(st.sampled_from(["word", " ", ". ", ", ", "你好", "。", "\n\n", "x" * 40]), max_size=60).map("".join))
def test_splitting_loses_no_word_and_keeps_pieces_short(text):
    pieces = split_text(text, 2.0, first_seconds=1.0)
    assert re.findall(r"\w", "".join(pieces)) == re.findall(r"\w", text)
    assert all(piece in text and re.search(r"\w", piece) for piece in pieces)
    assert all(piece and estimate_speech_duration(piece) <= 2.0 + 1e-9 for piece in pieces[1:])


def test_the_piece_that_sets_the_voice_is_no_fragment():
    sentence = "This sentence is long enough to stand alone."
    assert split_text(f"Yes. {sentence} Go on.", 3.2, first_seconds=1.0) == [f"Yes. {sentence}", "Go on."]


@pytest.mark.parametrize(
    ("text", "at_least"),
    [
        ("<rate, factor=0.3>one two</rate>", 13.3),
        ('a <pause act="ins" level="3"/>b', 4.8),
        (f"a <ins>{'word ' * 30}</ins>", 14),
    ],
)
def test_an_edit_that_lengthens_is_expected_to(text, at_least):
    instruction = Instruction.parse(text)
    assert estimate_edited_duration(instruction, 4.0, instruction.source_text, instruction.target_text) >= at_least


@pytest.mark.parametrize(
    ("text", "tag"),
    [
        ("Hello.", ""),
        ("OK", ""),
        ("123", ""),
        ("Good morning.", "[EN]"),
        ("你好", "[ZH]"),
        ("Wie spät ist es heute?", "[DE]"),
        ("Jag skulle vilja beställa en kopp kaffe och två smörgåsar, tack så mycket.", "[SV]"),
    ],
)
def test_detection_gives_the_right_tag_or_none(text, tag):
    assert language_tag("auto_detect", text) == tag


@pytest.mark.parametrize(
    ("sentence", "separator"),
    [
        ("आज मौसम बहुत अच्छा है और हम सब बाहर घूमने जा रहे हैं।", " "),
        ("今天天气很好,我们一起去公园散步吧!", ""),
        ("The shop opens at 9 a.m. on weekdays and closes late.", " "),
        ("They were all waiting at the pier for Capt. Vale.", " "),
        ("We will meet Dr. J. Smith at 9 a.m. Monday in the hall.", " "),
    ],
)
@pytest.mark.parametrize("opening", ["", "Well then, ", "And as everybody knows, "])
def test_a_dry_run_prints_segments_of_whole_sentences(capsys, sentence, separator, opening):
    text = opening * sentence.isascii() + separator.join([sentence] * 14)
    assert main(["speak", "--text", text, "--dry-run", "--model", "/no/such/model"]) == 0
    segments = [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()]
    assert len(segments) > 2
    assert separator.join(segments) == text
    assert all(segment.endswith(sentence) for segment in segments)


@pytest.mark.parametrize("rule", ["\n\n* * *\n\n", " * * * ", "\n\n-----\n\n...\n\n"])
def test_no_segment_lacks_a_word(rule):
    sentence = "This sentence goes on " + "and on " * 37 + "to its end."
    segments = split_text(sentence + rule + sentence, estimate_speech_duration(sentence))
    assert all(re.search(r"\w", segment) for segment in segments)
    assert re.findall(r"\w+", " ".join(segments)) == re.findall(r"\w+", sentence) * 2


def test_a_long_chinese_sentence_is_split_at_its_ascii_commas():
    assert split_text("今天天气很好,我们去公园散步,然后回家", 2.2) == ["今天天气很好,", "我们去公园散步,", "然后回家"]


@pytest.mark.parametrize("text", ["page?a=1&region=eu", "R&D &copy 1 &amp b", "a &notes; &#38 &#x; b"])
def test_only_a_complete_entity_is_decoded(text):
    instruction = Instruction.parse(f'{text} &lt;&#x27;&#65; <sub targ="{text}">a</sub>')
    assert (instruction.source_text, instruction.target_text) == (f"{text} <'A a", f"{text} <'A {text}")
