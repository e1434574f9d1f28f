"""The VAE's size, and the weights that are set by hand so that a CPU can learn the rest in minutes.

The encoder opens with a filterbank. The decoder's LSTM adds the pitch up to a phase, and its last stage is a bank of
oscillators: one Snake gives the carriers, c = cos(p) = 1 - 2 sin²(p/2), and the next multiplies them by their
amplitudes, since sin²(a + c) - sin²(a - c) = sin(2a) sin(2c). What lies between filterbank and oscillators is learned.
"""

import itertools
import math

import numpy as np

from dotsjax.checkpoint.sizes import TINY, merged
from dotsjax.model.config import ModelConfig
from dotsjax.model.network import Network, flatten_weights
from nano.partials import BAND_EDGES, CENTRE_HZ, FULL_SCALE, HARMONICS, HOP, PARTIALS, STEP, STEPS_PER_FRAME, UNIT_HZ
from nano.takes import RATE

LATENTS, PITCH_LATENTS = 32, 2  # the first two both hold the pitch; the decoder turns the first into the phase
_BANDS, _BAND_PHASES = 32, 3
_THRESHOLDS = np.array([0.02, 0.1, 0.5])
_WIDTH = _BANDS * (_BAND_PHASES + 1)
SIZE = merged(
    TINY,
    {
        "latent_dim": LATENTS,
        "speaker_encoder": False,
        "campplus_embedding_size": 8,
        "vocoder": {
            "sample_rate": RATE,
            "latent_dim": LATENTS,
            "mi_num_layers": 1,
            "downsample_rates": [STEP, STEPS_PER_FRAME],
            "downsample_channels": [12, _WIDTH, _WIDTH],  # the reference fixes the first; two are used
            "upsample_rates": [STEPS_PER_FRAME, STEP],
            "upsample_kernel_sizes": [2 * STEPS_PER_FRAME, 2 * STEP],
            "upsample_initial_channel": 8 * PARTIALS,
            "resblock_kernel_sizes": [1],
            "resblock_dilation_sizes": [[1, 1, 1]],
            "exact_decoder": True,
        },
    },
)
CONFIG = ModelConfig.model_validate(merged(SIZE, {"llm": {"vocab_size": 1}}))
RESIDUALS_IN_USE = 4, 3  # in each stage of the encoder; the others stay zero

# The decoder's channels, first for each frame and then for each step.
_KNOTS, _ONE, _FREE_IN_FRAME = slice(0, 4), 4, slice(5, None)
ROOTS, _PHASE = slice(0, PARTIALS), PARTIALS
_PLACES, _FREE = slice(PARTIALS + 1, PARTIALS + 1 + STEPS_PER_FRAME), slice(PARTIALS + 1 + STEPS_PER_FRAME, None)
_UNITS = "decoder.stages.0.branches.0"
_SMALL = 2.0**-20  # of a cycle in the LSTM's cell, so that tanh is linear
_FIRST, _SECOND = slice(PARTIALS), slice(PARTIALS, None)  # for each sample, a partial has two channels
_OPEN = 30  # opens a gate; as a Snake's beta, makes it linear
_LARGE, _LARGE_GAIN = (
    1e8,
    math.log(9e-9),
)  # a Snake's gain, and the beta that gives it: all but the squared sine vanishes
_SWING, _CARRIER, _SQUARING_ANGLE = 0.05, 0.05, 0.05  # small enough for a sine to be linear
Weights = dict[str, np.ndarray]


def fixed_weights(*, squared: bool) -> Weights:
    """Zero where a weight is learned. Unless `squared`, the first stage ends with the amplitudes' square roots."""
    shapes = {name: w.shape for name, w in flatten_weights(Network(CONFIG)).items() if not name.startswith("core.")}
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    for name, weight in weights.items():  # Snakes work sample by sample, with no filter and no delay
        if name.endswith("up_filter"):
            weight[0] = 0.5
        elif name.endswith("down_filter"):
            weight[-1] = 1
    _filterbank(weights)
    _phase(weights)
    _amplitudes(weights, squared)
    _oscillators(weights)
    return weights


def learned_parts() -> dict[str, tuple[slice, ...]]:
    """The part of each weight that is learned."""
    every = slice(None)
    unused = [f"stages.{stage}.residuals.{n}." for stage, used in enumerate(RESIDUALS_IN_USE) for n in range(used, 6)]
    wired = tuple(f"encoder.{name}" for name in ("input.", "stages.0.downsample.", "stages.0.residuals.0.", *unused))
    names = flatten_weights(Network(CONFIG))
    parts = {name: (every,) for name in names if name.startswith("encoder.") and not name.startswith(wired)}
    parts["encoder.posterior.weight"] = parts["encoder.posterior.bias"] = (slice(LATENTS),)
    parts["decoder.input.weight"] = every, slice(1, None), _FREE_IN_FRAME
    parts["decoder.stages.0.upsample.weight"] = every, _FREE_IN_FRAME, every, _FREE
    parts["decoder.stages.0.upsample.bias"] = (_FREE,)
    for number, outputs in enumerate([_FREE] * 4 + [ROOTS]):
        parts |= {
            f"{_UNITS}.convs.{number}.weight": (every, _FREE, outputs),
            f"{_UNITS}.convs.{number}.bias": (outputs,),
        }
        parts |= {f"{_UNITS}.snakes.{number}.{name}": (_FREE,) for name in ("alpha", "beta")}
    return parts


def _filterbank(weights: Weights) -> None:
    """Three phases of each mel band, whose rectified sum is its magnitude, and then about the logarithm of that."""
    edges = 500 * np.expm1(np.linspace(np.log1p(30 / 500), np.log1p(RATE / 2 / 500), _BANDS + 2))
    centres, time = edges[1:-1], (np.arange(2 * STEP) - STEP + 0.5)[:, None] / RATE
    lengths = np.minimum(2 * STEP / RATE, 5 / (edges[2:] - edges[:-2]))
    windows = np.cos(np.pi * (time / lengths).clip(-0.5, 0.5)) ** 2
    windows *= 20 * np.sqrt(1 + centres / 300) / windows.sum(axis=0)
    weights["encoder.input.weight"][-1, 0, :2] = 1, -1  # their difference undoes the rectifier that follows
    filters, unit = weights["encoder.stages.0.downsample.weight"], "encoder.stages.0.residuals.0"
    bands, same = [slice(n * _BANDS, (n + 1) * _BANDS) for n in range(_BAND_PHASES + 1)], np.eye(_BANDS)
    for phase, threshold in enumerate(_THRESHOLDS):
        waves = windows * np.cos(2 * np.pi * (centres * time + phase / _BAND_PHASES))
        filters[:, :2, bands[phase]] = np.stack([waves, -waves], axis=1)
        weights[f"{unit}.dilated.weight"][-1, :-_BANDS, bands[phase]] = np.tile(-same / threshold, (_BAND_PHASES, 1))
        weights[f"{unit}.dilated.bias"][bands[phase]] = 1
        weights[f"{unit}.plain.weight"][-1, bands[phase], bands[-1]] = -same / 2
    weights[f"{unit}.plain.bias"][bands[-1]] = len(_THRESHOLDS) / 2
    deviations = np.where(np.arange(LATENTS) < PITCH_LATENTS, 0.02, 0.05)
    weights["encoder.posterior.bias"][LATENTS:] = np.log(deviations)


def _phase(weights: Weights) -> None:
    """In cycles ahead of a tone at the centre pitch, summed frame by frame and then smoothed by a B-spline."""
    width, others = 4 * LATENTS, np.arange(1, LATENTS)
    weights["decoder.projection.weight"][...] = np.eye(LATENTS)
    weights["decoder.recurrence.input.weight"][others, others] = 1
    weights["decoder.recurrence.input.weight"][LATENTS, :PITCH_LATENTS] = 1 / PITCH_LATENTS
    weights["decoder.recurrence.lstm.0.input.bias"][[0, width, 3 * width]] = _OPEN
    weights["decoder.recurrence.lstm.0.input.weight"][2 * width, LATENTS] = _SMALL * UNIT_HZ * HOP / RATE
    weights["decoder.recurrence.output.weight"][others, others] = 1
    weights["decoder.recurrence.output.weight"][0, 0] = 1 / _SMALL
    weights["decoder.input.weight"][:4, 0, _KNOTS] = np.eye(4)
    weights["decoder.input.bias"][_ONE] = 1
    s, steps = np.arange(1, STEPS_PER_FRAME + 1) / STEPS_PER_FRAME, weights["decoder.stages.0.upsample.weight"]
    spline = [(1 - s) ** 3, 3 * s**3 - 6 * s**2 + 4, 3 * (1 - s) ** 3 - 6 * (1 - s) ** 2 + 4, s**3]
    steps[1, _KNOTS, :, _PHASE] = np.array(spline) / 6
    steps[1, _ONE, :, _PLACES] = np.eye(STEPS_PER_FRAME)


def _amplitudes(weights: Weights, squared: bool) -> None:
    weights[f"{_UNITS}.snakes.5.alpha"][...] = math.log(_SQUARING_ANGLE)
    weights[f"{_UNITS}.snakes.5.beta"][...] = _LARGE_GAIN if squared else _OPEN
    scale = _LARGE * _SQUARING_ANGLE**2 if squared else 1
    weights[f"{_UNITS}.convs.5.weight"][0, ROOTS, ROOTS] = np.eye(PARTIALS) / scale


def _oscillators(weights: Weights) -> None:
    """Each partial's amplitude and half its phase, sample by sample, and from that its carrier."""
    rising = np.arange(1, STEP + 1)[:, None] / STEP
    ramps, multiples = np.stack([1 - rising, rising]), np.pad(HARMONICS, (0, PARTIALS - len(HARMONICS)))
    # The offsets spread each pulse out, which would otherwise buzz.
    tones = 2 * np.pi * HARMONICS * CENTRE_HZ * np.arange(HOP)[:, None] / RATE + HARMONICS**2 / len(HARMONICS)
    phases = np.column_stack([tones % (2 * np.pi), *itertools.starmap(_noise_phase, itertools.pairwise(BAND_EDGES))])
    samples, same, unit = weights["decoder.stages.1.upsample.weight"], np.eye(PARTIALS), "decoder.stages.1.branches.0"
    samples[:, ROOTS, :, _FIRST] = _SWING * ramps[:, None] * same[:, None]
    # The phase travels scaled down, so that it vanishes beside what is added to its channel.
    samples[:, _PHASE, :, _SECOND] = _SMALL**2 * np.pi * ramps * multiples
    samples[1, _PLACES, :, _SECOND] = _SMALL**2 * phases.reshape(STEPS_PER_FRAME, STEP, PARTIALS) / 2
    weights[f"{unit}.convs.0.weight"][0] = np.diag(np.repeat([1, _SMALL**-2], PARTIALS))
    weights[f"{unit}.snakes.0.beta"][...] = weights[f"{unit}.snakes.1.beta"][_FIRST] = _OPEN
    weights[f"{unit}.snakes.1.beta"][_SECOND] = _LARGE_GAIN
    weights[f"{unit}.convs.1.weight"][0, _FIRST, _SECOND] = same
    weights["decoder.snake.beta"][...] = _LARGE_GAIN
    for channels, sign in ((_FIRST, 1), (_SECOND, -1)):
        weights[f"{unit}.convs.1.weight"][0, _SECOND, channels] = -2 * sign * _CARRIER * same / _LARGE
        weights[f"{unit}.convs.1.bias"][channels] = sign * _CARRIER
        weights["decoder.output.weight"][-1, channels, 0] = sign * FULL_SCALE / (4 * _SWING * _CARRIER * _LARGE)


def _noise_phase(low: float, high: float) -> np.ndarray:
    """A frame's phase of a noise with a constant envelope, which is 50 dB down away from its band."""
    hertz = np.fft.fftfreq(HOP, 1 / RATE)
    spectrum = np.exp(2j * np.pi * np.random.default_rng(int(low)).random(HOP))
    for turn in range(400):
        # First the band is filled evenly. Then only what leaks from it is taken away.
        spectrum, margin = (np.exp(1j * np.angle(spectrum)), 0) if turn < 20 else (spectrum, 50)
        phase = np.angle(np.fft.ifft(spectrum * ((low - margin <= hertz) & (hertz < high + margin))))
        spectrum = np.fft.fft(np.exp(1j * phase))
    return phase
