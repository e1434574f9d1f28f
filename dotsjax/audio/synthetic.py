"""A stand-in for a recording, for checks and benchmarks that must not download one."""

import numpy as np

from dotsjax.audio.waveform import Waveform


def synthesize_test_audio(seconds: float, sample_rate: int, seed: int = 0) -> Waveform:
    """Harmonics of a gliding pitch in syllable-like bursts, over a little hiss."""
    generator = np.random.default_rng(seed)
    time = np.arange(round(seconds * sample_rate)) / sample_rate
    pitch, rhythm = 100 + 100 * generator.random(), 3 + 2 * generator.random()
    phase = 2 * np.pi * pitch * (time + 0.02 * np.sin(2 * np.pi * 0.7 * time))
    harmonics = np.sum([np.sin(order * phase) / order for order in range(1, 13)], axis=0)
    bursts = np.sin(np.pi * rhythm * time) ** 2
    return (0.1 * bursts * harmonics + 0.004 * (generator.random(len(time)) - 0.5)).astype(np.float32)
