"""CAM++, the speaker encoder: filterbank frames to a speaker vector. Always exact float32."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dotsjax.audio import filterbank
from dotsjax.audio.resample import hann_kernel
from dotsjax.model.causal import Conv, Signal
from dotsjax.model.config import ModelConfig
from dotsjax.model.layers import Linear, constant, make_abstract_param

_PLANES = 32
_BOTTLENECK = 128
_GROWTH = 32
_BLOCKS = ((12, 1), (24, 2), (16, 2))  # layers and dilation
_SEGMENT = 100
# Frames must come in multiples of this, so that segments are whole after the stride of 2.
FRAME_MULTIPLE = 2 * _SEGMENT

Image = Float[Array, "batch mel time planes"]
Real = Bool[Array, "batch time 1"]


class BatchNorm(nnx.Module):
    def __init__(self, channels: int, *, affine: bool = True) -> None:
        self.running_mean, self.running_var = constant(channels), constant(channels)
        self.weight = make_abstract_param(channels) if affine else None
        self.bias = make_abstract_param(channels) if affine else None

    def __call__(self, x: Float[Array, "*batch channels"]) -> Float[Array, "*batch channels"]:
        x = (x - self.running_mean[...]) * lax.rsqrt(self.running_var[...] + 1e-5)
        return x if self.weight is None or self.bias is None else x * self.weight[...] + self.bias[...]


class Conv2dBatchNorm(nnx.Module):
    """A convolution over frequency and time, strided in frequency only, with its norm."""

    def __init__(self, inputs: int, size: int, stride: int) -> None:
        self.stride = stride
        self.weight = make_abstract_param(size, size, inputs, _PLANES)
        self.norm = BatchNorm(_PLANES)

    def __call__(self, x: Image, valid_mask: Real) -> Image:
        y = lax.conv_general_dilated(
            jnp.where(valid_mask[:, None], x, 0),
            self.weight[...],
            (self.stride, 1),
            [(self.weight.shape[0] // 2,) * 2] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision=lax.Precision.HIGHEST,
        )
        return self.norm(y)


class ImageResidual(nnx.Module):
    def __init__(self, stride: int) -> None:
        self.conv1, self.conv2 = Conv2dBatchNorm(_PLANES, 3, stride), Conv2dBatchNorm(_PLANES, 3, 1)
        self.shortcut = Conv2dBatchNorm(_PLANES, 1, stride) if stride > 1 else None

    def __call__(self, x: Image, valid_mask: Real) -> Image:
        y = self.conv2(jax.nn.relu(self.conv1(x, valid_mask)), valid_mask)
        return jax.nn.relu(y + (x if self.shortcut is None else self.shortcut(x, valid_mask)))


def _centred(conv: Conv, x: Signal) -> Signal:
    return conv.unpadded(jnp.pad(x, ((0, 0), (conv.context_size // 2,) * 2, (0, 0))))


class Bottleneck(nnx.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        self.norm = BatchNorm(inputs)
        self.linear = Linear(inputs, outputs, bias=False)

    def __call__(self, x: Signal) -> Signal:
        return self.linear(jax.nn.relu(self.norm(x)))


class CamLayer(nnx.Module):
    """A local convolution, gated by the mean of the recording and of the frame's own segment."""

    def __init__(self, inputs: int, dilation: int) -> None:
        self.bottleneck = Bottleneck(inputs, _BOTTLENECK)
        self.norm = BatchNorm(_BOTTLENECK)
        self.local = Conv(_BOTTLENECK, _GROWTH, 3, dilation=dilation, bias=False)
        self.squeeze = Linear(_BOTTLENECK, _BOTTLENECK // 2)
        self.excite = Linear(_BOTTLENECK // 2, _GROWTH)

    def __call__(self, x: Signal, valid_mask: Real) -> Signal:
        x = jnp.where(valid_mask, jax.nn.relu(self.norm(self.bottleneck(x))), 0)
        sums, counts = (y.reshape(len(x), -1, _SEGMENT, y.shape[-1]).sum(axis=2) for y in (x, valid_mask))
        context = sums / counts.clip(1) + sums.sum(axis=1, keepdims=True) / counts.sum(axis=1, keepdims=True)
        gate = jax.nn.sigmoid(self.excite(jax.nn.relu(self.squeeze(context))))
        return _centred(self.local, x) * jnp.repeat(gate, _SEGMENT, axis=1)


class DenseBlock(nnx.Module):
    def __init__(self, inputs: int, layers: int, dilation: int) -> None:
        self.dense = nnx.List([CamLayer(inputs + index * _GROWTH, dilation) for index in range(layers)])
        self.outputs = (inputs + layers * _GROWTH) // 2
        self.transit = Bottleneck(2 * self.outputs, self.outputs)

    def __call__(self, x: Signal, valid_mask: Real) -> Signal:
        for layer in self.dense:
            x = jnp.concatenate([x, layer(x, valid_mask)], axis=-1)
        return self.transit(x)


class SpeakerEncoder(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        rate = config.vae.sample_rate
        up, taps = hann_kernel(rate, filterbank.SAMPLE_RATE).shape
        self.resampler = None if rate == filterbank.SAMPLE_RATE else constant(up, 1, taps)
        self.conv1 = Conv2dBatchNorm(1, 3, 1)
        self.residuals = nnx.List([ImageResidual(stride) for stride in (2, 1, 2, 1)])
        self.conv2 = Conv2dBatchNorm(_PLANES, 3, 2)
        self.tdnn = Conv(_PLANES * filterbank.MEL_BINS // 8, _BOTTLENECK, 5, stride=2, bias=False)
        self.tdnn_norm = BatchNorm(_BOTTLENECK)
        blocks, channels = [], _BOTTLENECK
        for layers, dilation in _BLOCKS:
            blocks.append(DenseBlock(channels, layers, dilation))
            channels = blocks[-1].outputs
        self.blocks = nnx.List(blocks)
        self.norm = BatchNorm(channels)
        self.output = Linear(2 * channels, config.speaker_dim, bias=False)
        self.output_norm = BatchNorm(config.speaker_dim, affine=False)

    def __call__(
        self, features: Float[Array, "batch time mel"], frames: Int[Array, "batch"]
    ) -> Float[Array, "batch speaker"]:
        """Only each row's first `frames` count: padding does not change the vector."""
        valid_mask = (jnp.arange(features.shape[1]) < frames[:, None])[..., None]
        image = jax.nn.relu(self.conv1(features.swapaxes(1, 2)[..., None], valid_mask))
        for residual in self.residuals:
            image = residual(image, valid_mask)
        x = jax.nn.relu(self.conv2(image, valid_mask)).transpose(0, 2, 3, 1).reshape(*features.shape[:2], -1)
        x = jax.nn.relu(self.tdnn_norm(_centred(self.tdnn, jnp.where(valid_mask, x, 0))))
        valid_mask = valid_mask[:, ::2]
        for block in self.blocks:
            x = block(x, valid_mask)
        x, count = jax.nn.relu(self.norm(x)), valid_mask.sum(axis=1)
        mean = jnp.sum(x, axis=1, where=valid_mask) / count
        variance = jnp.sum(jnp.square(x - mean[:, None]), axis=1, where=valid_mask) / (count - 1).clip(1)
        return self.output_norm(self.output(jnp.concatenate([mean, jnp.sqrt(variance.clip(1e-2))], axis=-1)))
