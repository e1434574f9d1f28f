"""Causal layers that give the same result on a whole signal and on its chunks."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float

from dotsjax.model.layers import FLOAT32_HIGHEST, Linear, PrecisionPolicy, make_abstract_param

Signal = Float[Array, "batch time channels"]


class StreamingState:
    """What the layers keep from one chunk for the next, in the order they run. Empty, it is a signal's start."""

    def __init__(self, previous: Sequence[Array] | None = None) -> None:
        self._previous = None if previous is None else iter(previous)
        self.next_state: list[Array] = []
        self.started: Bool[Array, ""] = self.read_state() > 0
        self.write_state(jnp.ones(()))

    def read_state(self, *shape: int) -> Float[Array, "..."]:
        """What the previous chunk kept at this point. Each `read_state` is followed by one `write_state`."""
        return jnp.zeros(shape) if self._previous is None else next(self._previous)

    def write_state(self, value: Float[Array, "..."]) -> None:
        self.next_state.append(value)

    def prepend_context(self, x: Signal, steps: int, lookahead: int = 0) -> Signal:
        """`x` behind the `steps` before it. Its last `lookahead` steps will come again in the next chunk."""
        if steps == 0:
            return x
        extended = jnp.concatenate([self.read_state(len(x), steps, x.shape[2]), x], axis=1)
        end = extended.shape[1] - lookahead
        self.write_state(extended[:, end - steps : end])
        return extended


def convolve(
    x: Signal,
    kernel: Float[Array, "taps inputs outputs"],
    precision_policy: PrecisionPolicy,
    stride: int = 1,
    dilation: int = 1,
) -> Signal:
    return lax.conv_general_dilated(
        x,
        kernel,
        (stride,),
        "VALID",
        rhs_dilation=(dilation,),
        dimension_numbers=("NWC", "WIO", "NWC"),
        precision=precision_policy.precision,
    )


class Conv(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel_size: int,
        precision_policy: PrecisionPolicy = FLOAT32_HIGHEST,
        *,
        stride: int = 1,
        dilation: int = 1,
        bias: bool = True,
    ) -> None:
        self.precision_policy, self.stride, self.dilation = precision_policy, stride, dilation
        self.context_size = dilation * (kernel_size - 1)
        self.weight = make_abstract_param(kernel_size, inputs, outputs)
        self.bias = make_abstract_param(outputs) if bias else None

    def __call__(self, x: Signal, stream_state: StreamingState) -> Signal:
        return self.unpadded(stream_state.prepend_context(x, self.context_size))

    def unpadded(self, x: Signal) -> Signal:
        y = convolve(x, self.weight[...], self.precision_policy, self.stride, self.dilation)
        return y if self.bias is None else y + self.bias[...]


class CausalConvTranspose(nnx.Module):
    """A causal transposed convolution, as two taps that make all `rate` phases at once."""

    def __init__(self, inputs: int, outputs: int, rate: int, precision_policy: PrecisionPolicy) -> None:
        self.precision_policy = precision_policy
        self.weight = make_abstract_param(2, inputs, rate, outputs)
        self.bias = make_abstract_param(outputs)

    def __call__(self, x: Signal, stream_state: StreamingState) -> Signal:
        _, inputs, _, outputs = self.weight.shape
        phases = convolve(
            stream_state.prepend_context(x, 1), self.weight[...].reshape(2, inputs, -1), self.precision_policy
        )
        return phases.reshape(len(x), -1, outputs) + self.bias[...]


class LstmLayer(nnx.Module):
    def __init__(self, width: int) -> None:
        self.input = Linear(width, 4 * width)
        self.recurrent = Linear(width, 4 * width)

    def __call__(self, x: Signal, stream_state: StreamingState, advance: Bool[Array, "time"], lookahead: int) -> Signal:
        def step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            (output, cell), (gates, moves) = state, inputs
            write, forget, candidate, read = jnp.split(gates + self.recurrent(output), 4, axis=-1)
            cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(write) * jnp.tanh(candidate)
            state = jnp.where(moves, jnp.stack([jax.nn.sigmoid(read) * jnp.tanh(cell), cell]), state)
            return state, state

        _, states = lax.scan(
            step, stream_state.read_state(2, len(x), x.shape[2]), (self.input(x).swapaxes(0, 1), advance)
        )
        stream_state.write_state(states[-1 - lookahead])
        return states[:, 0].swapaxes(0, 1)


class ResidualLstm(nnx.Module):
    """The LSTM with a skip connection on each side of the VAE's latents. Always exact float32."""

    def __init__(self, latent_dim: int, layers: int) -> None:
        self.input = Linear(latent_dim, 4 * latent_dim)
        self.lstm = nnx.List([LstmLayer(4 * latent_dim) for _ in range(layers)])
        self.output = Linear(4 * latent_dim, latent_dim)

    def __call__(
        self, x: Signal, stream_state: StreamingState, advance: Bool[Array, "time"] | None = None, lookahead: int = 0
    ) -> Signal:
        """The state stands still where `advance` is false, and is kept as it was before the `lookahead`."""
        advance = jnp.ones(x.shape[1], bool) if advance is None else advance
        skip = x = self.input(x)
        for layer in self.lstm:
            x = layer(x, stream_state, advance, lookahead)
        return self.output(x + skip)
