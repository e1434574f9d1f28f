"""Each measure against a case worked out from its definition."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dotsjax import Instruction
from dotsjax.analysis.pitch import Track
from dotsjax.analysis.word_mapping import WordMapping
from dotsjax.evaluation.metrics import RecordingAnalysis, compute_dtw_distance, measure, silence
from dotsjax.evaluation.report import aggregate_metrics
from dotsjax.text.words import split_normalized_words


def map_words(instruction):
    return WordMapping.from_instruction(Instruction.parse(instruction))


def make_analysis(text, durations=None, hertz=None, gaps=None, **judged):
    """Words of 0.5 s at 100 Hz with no gaps, unless told otherwise by their index. A word has three frames."""
    times, frames, end = [], [], 0.0
    for index in range(judged.pop("words", len(split_normalized_words(text)))):
        start = end + (gaps or {}).get(index, 0)
        times.append((start, end := start + (durations or {}).get(index, 0.5)))
        pitches = np.broadcast_to((hertz or {}).get(index, 100), 3)
        frames += [(start + (end - start) * (n + 1) / 4, own) for n, own in enumerate(pitches) if own and end > start]
    return RecordingAnalysis(text, np.array(times), Track(*np.array(frames).reshape(-1, 2).T), end, **judged)


def shift_hertz(semitones):
    return 100 * 2 ** (semitones / 12)


def test_words():
    assert split_normalized_words("Don't, Ｂ2 a_b 你好ok!") == ["don", "t", "b2", "a_b", "你", "好", "ok"]


def test_edit_and_non_edit_errors():
    # The target is a..l. The region is 3 words around f; the deletion adds the last 3.
    found = map_words('a b c d e <sub targ="f">x</sub> g h i j k l m n <del>z</del>')
    source = make_analysis("a b c d e x g h i j k l m n z")
    sums, operation_results = measure(
        found, source, make_analysis("a WRONG c d e f g h i extra j k l m n more", words=14)
    )
    assert (sums["edit_wer"], sums["non_edit_wer"], sums["wer"]) == ((1, 10), (2, 4), (3, 14))
    assert [operation_result.success for operation_result in operation_results] == [True, False]
    assert (sums["component_success"], sums["all_success"]) == ((1, 2), (0, 1))


def test_chinese_counts_characters_and_its_emotion_cases_count_letters_too():
    found, source, output = (
        map_words('<emo type="sad">你好</emo> cat'),
        make_analysis("你好 cat"),
        make_analysis("你好 cut"),
    )
    assert measure(found, source, output).sums["wer"] == (1, 3)
    assert measure(found, source, output, by_character=True).sums["wer"] == (1, 5)


def test_wdtw_leaves_out_what_each_edit_may_change():
    found = map_words('a <pitch, semitones=2>b</pitch> <rate, factor=2>c</rate> <emo type="sad">d</emo> e f g')
    source = make_analysis("a b c d e f g", {6: 0}, {4: 0})
    hertz = {0: [shift_hertz(-1), 100, shift_hertz(2)], 1: shift_hertz(2), 2: shift_hertz(1), 3: 300, 5: 0}
    sums, _ = measure(found, source, make_analysis("a b c d e f g", {0: 0.6, 1: 0.3, 2: 0.25, 3: 2}, hertz))
    assert sums["wdtw_dur"] == pytest.approx((0.1 + 0.2, 2.0 + 1.9))  # a, b, e and f
    of_a = (1 + 2 + 12 * np.log2((shift_hertz(-1) + 100 + shift_hertz(2)) / 300)) / 3
    assert sums["wdtw_f0"] == pytest.approx((of_a + 1 + 8, 3))  # a, c, and f, which lost its voice; e never had one
    assert aggregate_metrics([measure(found, source, make_analysis("a b c d e f g", hertz=hertz))])["f0_words"] == {
        "eligible": 4,
        "valid": 3,
        "skipped": 1,
        "unvoiced": 1,
    }


@given(st.lists(st.tuples(st.sampled_from("ab"), st.floats(0, 2), st.floats(0, 2)), max_size=7))
def test_warping_follows_the_papers_recurrence(rows):
    table = np.full((len(rows) + 1,) * 2, np.inf)
    table[0, 0] = 0
    for i, (x, before, _) in enumerate(rows):
        for j, (y, _, after) in enumerate(rows):
            cost = abs(before - after) if x == y else before + after + 1
            table[i + 1, j + 1] = cost + min(table[i, j + 1], table[i + 1, j], table[i, j])
    words, before, after = ([row[column] for row in rows] for column in range(3))
    assert compute_dtw_distance(words, np.array(before), np.array(after)) == pytest.approx(table[-1, -1], abs=1e-9)


@pytest.mark.parametrize(
    ("shifts", "success", "executed", "error"),
    [
        ((4, 6), True, True, 0),
        ((3.1, 3.1), True, True, 1.9),
        ((1, 1.2), False, True, 3.9),
        ((0.9, 0.9), False, False, 4.1),
        ((8.1, 8.1), False, True, 3.1),
        ((-5, -5), False, False, 10),
        ((10, None), False, False, 0),
    ],
)
def test_pitch(shifts, success, executed, error):
    output = make_analysis("a b c", hertz={n: 0 if own is None else shift_hertz(own) for n, own in enumerate(shifts)})
    (operation_result,) = measure(
        map_words("<pitch, semitones=5>a b</pitch> c"), make_analysis("a b c"), output
    ).operation_results
    assert (operation_result.success, operation_result.executed, operation_result.error) == (
        success,
        executed,
        pytest.approx(error),
    )


@pytest.mark.parametrize(
    ("durations", "success", "executed"),
    [
        ((0.25, 0.25), True, True),
        ((0.3, 0.3), True, True),
        ((0.4, 0.4), False, True),
        ((0.48, 0.48), False, False),
        ((0.15, 0.15), False, True),
        ((0.5, 0), False, False),
    ],
)
def test_rate(durations, success, executed):
    output = make_analysis("a b c", dict(enumerate(durations)))
    sums, (operation_result,) = measure(map_words("<rate, factor=2>a b</rate> c"), make_analysis("a b c"), output)
    assert (operation_result.success, operation_result.executed) == (success, executed)
    assert sums["duration_l1"] == pytest.approx((abs(sum(durations) - 0.5), 1))


@pytest.mark.parametrize(
    ("act", "gap", "durations", "success"),
    [
        ("ins", 0.46, {}, True),
        ("ins", 0.45, {}, False),
        ("red", 0.14, {}, True),
        ("red", 0.9, {}, False),
        ("ins", 1, {1: 0}, False),
    ],
)
def test_pause(act, gap, durations, success):
    sides = make_analysis("a b", gaps={1: 0.3}), make_analysis("a b", durations, gaps={1: gap})
    assert measure(map_words(f'a<pause act="{act}"/> b'), *sides).sums["pause_success"] == (success, 1)


def test_an_emotion_is_not_measured_without_a_classifier_and_neutral_counts_as_calm():
    found, source = map_words('<emo type="calm">a</emo> <del>b</del>'), make_analysis("a b")
    unjudged = aggregate_metrics([measure(found, source, make_analysis("a"))])
    assert [unjudged[key] for key in ("emotion_success", "all_success", "component_success")] == [None, None, 100]
    for label, expected in (("NEU", 100), ("angry", 0)):
        assert (
            aggregate_metrics([measure(found, source, make_analysis("a", emotions={0: label}))])["all_success"]
            == expected
        )


def test_a_failed_generation_takes_the_penalties_and_pooling_weighs_by_size():
    found = map_words(
        'a <pitch, semitones=-3>b</pitch> <rate, factor=2>c</rate><pause act="red"/> <emo type="sad">d</emo>'
    )
    source = make_analysis("a b c d", gaps={3: 0.5})
    failed = measure(found, source, silence(found, similarity=True, quality=True, emotions=True))
    pooled = aggregate_metrics([failed])
    expected = {"wer": 100, "similarity": 0, "quality": 1, "wdtw_dur": 100, "wdtw_f0": 8, "duration_l1": 0.25}
    assert {key: pooled[key] for key in expected} == expected
    assert (pooled["pitch_l1"], failed.sums["component_executed"]) == (3, (0, 4))
    perfect = measure(map_words("a"), make_analysis("a"), make_analysis("a", similarity=1))
    assert [aggregate_metrics([failed, perfect])[key] for key in ("wer", "wdtw_dur", "wdtw_f0", "similarity")] == [
        80,
        50,
        16 / 3,
        0.5,
    ]
