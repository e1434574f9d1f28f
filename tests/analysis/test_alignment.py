import numpy as np
import pytest

from dotsjax.analysis.alignment import force_align, refine_word_boundaries
from dotsjax.analysis.pitch import track_pitch
from dotsjax.audio.waveform import Recording
from tests import tones


def test_forced_alignment_with_repeats_digits_and_a_missing_word():
    symbols = {letter: index for index, letter in enumerate("_|ABC")}
    scores = np.where(np.array(list("__AA_B_B|_CAC|__C__"))[:, None] == np.array(list(symbols)), 0, -20.0)
    times, alignment_cost = force_align(scores, ["abb", "7", "c"], symbols, 0)
    assert (times.tolist(), alignment_cost) == ([[2, 8], [10, 13], [16, 17]], 0)
    times, alignment_cost = force_align(scores, ["abb", "cac", "b", "c"], symbols, 0)
    assert (np.ptp(times, axis=1).tolist(), alignment_cost) == ([6, 3, 0, 1], 20 / 8)
    assert force_align(scores[:2], ["abb"], symbols, 0).alignment_cost == np.inf


def test_words_are_stretched_to_their_sound_and_praat_finds_its_pitch():
    recording, true = Recording(tones.hum(["red", "go"], 150), tones.RATE), np.array([[0.12, 0.52], [0.58, 0.98]])
    assert refine_word_boundaries(np.add(true, [0.08, -0.1]), recording) == pytest.approx(true, abs=0.011)
    assert np.median(track_pitch(recording).get_interval(*true[1])) == pytest.approx(150, abs=0.5)
