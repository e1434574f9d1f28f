"""The decoder's anti-aliased Snake: upsample by two, add a squared sine, filter and downsample.

It is written on the two phases of the upsampled signal, as shifted sums that XLA fuses on every back end.
"""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from dotsjax.model.causal import Signal, StreamingState
from dotsjax.model.config import VaeConfig
from dotsjax.model.layers import constant, make_abstract_param

TAPS = 12
_PHASE_TAPS = TAPS // 2


def _sine_coefficients() -> list[float]:
    """sin(pi t) / t as a polynomial in t squared, for t within a half of zero: within 2e-8."""
    fit = np.polynomial.Chebyshev.interpolate(lambda square: np.pi * np.sinc(np.sqrt(square)), 4, domain=[0, 0.25])
    return [float(term) for term in fit.convert(kind=np.polynomial.Polynomial).coef]


_SINE = _sine_coefficients()


def sine_squared(angle: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Equal to `sin(angle) ** 2` within rounding, and several times as fast on a CPU."""
    turns = angle * (1 / math.pi)
    turns = turns - jnp.round(turns)
    square, series = turns * turns, jnp.asarray(_SINE[-1], angle.dtype)
    for coefficient in _SINE[-2::-1]:
        series = series * square + coefficient
    return square * series * series


def lowpass_filter() -> Float[np.ndarray, "taps"]:
    """The half-band Kaiser filter that an untrained decoder starts from."""
    attenuation = 2.285 * (_PHASE_TAPS - 1) * math.pi * 1.2 + 7.95
    taps = np.kaiser(TAPS, 0.1102 * (attenuation - 8.7)) * np.sinc((np.arange(TAPS) - (TAPS - 1) / 2) / 2)
    return taps / taps.sum()


class Snake(nnx.Module):
    def __init__(self, channels: int, config: VaeConfig, *, learned_filters: bool = False) -> None:
        self.log_scale = config.snake_logscale
        self.alpha = make_abstract_param(channels)
        self.beta = make_abstract_param(channels) if config.activation == "snakebeta" else None
        self.up_filter = make_abstract_param(TAPS, 1, channels) if learned_filters else constant(TAPS, 1, 1)
        self.down_filter = make_abstract_param(TAPS, 1, channels) if learned_filters else constant(TAPS, 1, 1)

    def unfiltered(self, x: Signal) -> Signal:
        alpha, beta = self.alpha[...], (self.alpha if self.beta is None else self.beta)[...]
        if self.log_scale:
            alpha, beta = jnp.exp(alpha), jnp.exp(beta)
        gain = 1 / (beta + 1e-9)
        return x + gain * sine_squared(alpha * x)

    def __call__(self, x: Signal, stream_state: StreamingState) -> Signal:
        steps, up, down = x.shape[1], 2 * self.up_filter[...], self.down_filter[...]
        # The down filter reads six upsampled pairs back, and each of those reads five inputs back.
        x = stream_state.prepend_context(x, TAPS - 1)
        span = steps + _PHASE_TAPS

        def phase(offset: int) -> Signal:
            y = sum(up[TAPS - 2 + offset - 2 * shift] * x[:, shift : shift + span] for shift in range(_PHASE_TAPS))
            return self.unfiltered(y)  # type: ignore[arg-type]

        even, odd = phase(0), phase(1)
        # Before the signal's start, the down filter sees the first upsampled value repeated.
        before_start = (jnp.arange(span) < _PHASE_TAPS)[:, None] & ~stream_state.started
        first = even[:, _PHASE_TAPS, None]
        even, odd = jnp.where(before_start, first, even), jnp.where(before_start, first, odd)
        return sum(  # type: ignore[return-value]
            down[2 * shift] * odd[:, shift : shift + steps] + down[2 * shift + 1] * even[:, shift + 1 :][:, :steps]
            for shift in range(_PHASE_TAPS)
        )
