"""Background noise under speech."""

from collections.abc import Sequence

import numpy as np

from dotsjax.audio.waveform import Waveform

_CROSSFADE_SECONDS = 0.01
_HIGHEST_PEAK = 0.99


def loop_noise(noise: Waveform, length: int, sample_rate: int, start: float) -> Waveform:
    """`length` samples from `start`, a fraction of the possible starts. Short noise repeats, with crossfades."""
    if len(noise) >= length:
        return noise[int(start * (len(noise) - length)) :][:length]
    fade = min(round(_CROSSFADE_SECONDS * sample_rate), len(noise) // 2)
    period, rising = noise[: len(noise) - fade].copy(), (np.arange(fade) + 1) / (fade + 1)
    period[:fade] = period[:fade] * rising + noise[len(noise) - fade :] * (1 - rising)
    return np.resize(np.roll(period, -int(start * len(period))), length)


def with_noise(recordings: Sequence[Waveform], noise: Waveform, snr_db: float) -> list[Waveform]:
    """The same noise at the same level under each recording. A mix that would clip scales all of them down."""
    noise = noise - noise.mean()
    speech_power = sum(float(x @ x) for x in recordings) / sum(map(len, recordings))
    gain = (speech_power / max(float(noise @ noise) / len(noise), 1e-8)) ** 0.5 * 10 ** (-snr_db / 20)
    mixes = [x + np.float32(gain) * noise[: len(x)] for x in recordings]
    scale = min(1.0, _HIGHEST_PEAK / max(float(np.abs(mix).max()) for mix in mixes))
    return [mix * np.float32(scale) for mix in mixes]
