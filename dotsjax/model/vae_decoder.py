"""The AudioVAE's decoder, a causal BigVGAN: latent frames to a waveform."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from dotsjax.model.causal import CausalConvTranspose, Conv, ResidualLstm, Signal, StreamingState
from dotsjax.model.config import VaeConfig
from dotsjax.model.layers import Linear, PrecisionPolicy
from dotsjax.model.snake import Snake


class Branch(nnx.Module):
    """Residual units of one kernel size. A unit is a dilated convolution, in kind "1" followed by a plain one."""

    def __init__(
        self,
        channels: int,
        kernel_size: int,
        dilations: tuple[int, ...],
        config: VaeConfig,
        precision_policy: PrecisionPolicy,
    ) -> None:
        self.unit = 2 if config.resblock == "1" else 1
        chain = [d for dilation in dilations[:3] for d in (dilation, 1)] if self.unit == 2 else dilations[:2]
        self.snakes = nnx.List([Snake(channels, config) for _ in chain])
        self.convs = nnx.List(
            [Conv(channels, channels, kernel_size, precision_policy, dilation=dilation) for dilation in chain]
        )

    def __call__(self, x: Signal, stream_state: StreamingState) -> Signal:
        y = x
        for index, (snake, conv) in enumerate(zip(self.snakes, self.convs, strict=True), start=1):
            y = conv(snake(y, stream_state), stream_state)
            if index % self.unit == 0:
                x = y = x + y
        return x


class DecoderStage(nnx.Module):
    def __init__(self, inputs: int, rate: int, config: VaeConfig, precision_policy: PrecisionPolicy) -> None:
        self.upsample = CausalConvTranspose(inputs, inputs // 2, rate, precision_policy)
        kernels = zip(config.resblock_kernel_sizes, config.resblock_dilation_sizes, strict=True)
        self.branches = nnx.List([Branch(inputs // 2, *kernel, config, precision_policy) for kernel in kernels])

    def __call__(self, x: Signal, stream_state: StreamingState) -> Signal:
        x = self.upsample(x, stream_state)
        first, *others = [branch(x, stream_state) for branch in self.branches]
        return sum(others, first) / len(self.branches)


class VaeDecoder(nnx.Module):
    def __init__(self, config: VaeConfig, precision_policy: PrecisionPolicy) -> None:
        width, rates = config.upsample_initial_channel, config.upsample_rates
        self.lookahead, self.tanh = config.num_decoder_lookahead, config.use_tanh_at_final
        self.projection = Linear(config.latent_dim, config.latent_dim)
        self.recurrence = ResidualLstm(config.latent_dim, config.mi_num_layers)
        self.input = Conv(config.latent_dim, width, 2 * self.lookahead + 1, precision_policy)
        self.stages = nnx.List(
            [DecoderStage(width >> i, rate, config, precision_policy) for i, rate in enumerate(rates)]
        )
        self.snake = Snake(width >> len(rates), config, learned_filters=True)
        self.output = Conv(width >> len(rates), 1, 7, precision_policy, bias=config.use_bias_at_final)

    def __call__(self, latents: Signal, frames: Int[Array, "batch"]) -> Float[Array, "batch samples"]:
        """Decode whole sequences, each `frames` long and padded with anything finite."""
        return self.chunk(jnp.pad(latents, ((0, 0), (0, self.lookahead), (0, 0))), StreamingState(), frames)

    def chunk(
        self, latents: Signal, stream_state: StreamingState, frames: Int[Array, "batch"]
    ) -> Float[Array, "batch samples"]:
        """Decode all but the last `lookahead` latents, which open the next chunk. Only the first `frames` are real."""
        x = self.recurrence(self.projection(latents), stream_state, lookahead=self.lookahead)
        x = jnp.where((jnp.arange(x.shape[1]) < frames[:, None])[..., None], x, 0)
        x = self.input.unpadded(stream_state.prepend_context(x, self.lookahead, self.lookahead))
        for stage in self.stages:
            x = stage(x, stream_state)
        samples = self.output(self.snake(x, stream_state), stream_state)[..., 0]
        return jnp.tanh(samples) if self.tanh else jnp.clip(samples, -1, 1)
