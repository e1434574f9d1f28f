"""The AudioVAE's encoder: a waveform to the mean and log deviation of each frame's latent. Always exact float32."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from dotsjax.model.causal import Conv, ResidualLstm, Signal, StreamingState
from dotsjax.model.config import VaeConfig
from dotsjax.model.layers import Linear

_RESIDUALS = 6
_SLOPE_BETWEEN_STAGES = 0.2
_SLOPE_IN_STAGES = 0.01


class Residual(nnx.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        self.dilated = Conv(channels, channels, 3, dilation=dilation)
        self.plain = Conv(channels, channels, 3)

    def __call__(self, x: Signal, stream_state: StreamingState) -> Signal:
        y = self.dilated(jax.nn.leaky_relu(x, _SLOPE_IN_STAGES), stream_state)
        return x + self.plain(jax.nn.leaky_relu(y, _SLOPE_IN_STAGES), stream_state)


class EncoderStage(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rate: int) -> None:
        self.downsample = Conv(inputs, outputs, 2 * rate, stride=rate)
        self.residuals = nnx.List([Residual(outputs, 2**index) for index in range(_RESIDUALS)])

    def __call__(self, x: Signal, stream_state: StreamingState) -> Signal:
        x = self.downsample(x, stream_state)
        for residual in self.residuals:
            x = residual(x, stream_state)
        return jax.nn.leaky_relu(x, _SLOPE_BETWEEN_STAGES)


class VaeEncoder(nnx.Module):
    def __init__(self, config: VaeConfig) -> None:
        channels = config.downsample_channels
        self.hop, self.delay = config.hop, config.num_encoder_lookahead
        self.input = Conv(1, channels[0], 3)
        widths = zip(itertools.pairwise(channels), config.downsample_rates, strict=True)
        self.stages = nnx.List([EncoderStage(inputs, outputs, rate) for (inputs, outputs), rate in widths])
        self.output = Conv(channels[-1], config.latent_dim, 2 * self.delay + 1 if self.delay else 3)
        self.recurrence = ResidualLstm(config.latent_dim, config.mi_num_layers)
        self.posterior = Linear(config.latent_dim, 2 * config.latent_dim)

    def __call__(
        self, samples: Float[Array, "batch samples"], frames: Int[Array, "batch"]
    ) -> Float[Array, "batch frames 2*latent"]:
        """Encode whole recordings, each `frames` long and padded with anything."""
        padded = jnp.pad(samples, ((0, 0), (0, self.delay * self.hop)))
        return self.chunk(padded, StreamingState(), jnp.array(0), frames)[:, self.delay :]

    def chunk(
        self,
        samples: Float[Array, "batch samples"],
        stream_state: StreamingState,
        first_frame: Int[Array, ""],
        frames: Int[Array, "batch"],
    ) -> Float[Array, "batch frames 2*latent"]:
        """Encode the samples from `first_frame` on. The last convolution looks ahead, so outputs run `delay` late."""
        x = jax.nn.leaky_relu(self.input(samples[..., None], stream_state), _SLOPE_BETWEEN_STAGES)
        for stage in self.stages:
            x = stage(x, stream_state)
        frame = first_frame + jnp.arange(x.shape[1])
        x = self.output(jnp.where((frame < frames[:, None])[..., None], x, 0), stream_state)
        return self.posterior(self.recurrence(x, stream_state, advance=frame >= self.delay))
