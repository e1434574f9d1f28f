"""Weights, linear maps and norms. Activations are float32; only matrix products take a narrower type."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

# Up to this many tokens, XLA's CPU product is up to twice as fast with the weights as its left operand.
_FEW_TOKENS = 128


class Constant(nnx.Variable):
    """A stored tensor that is never trained."""


def make_abstract_param(*shape: int, dtype: Any = jnp.float32) -> nnx.Param:
    return nnx.Param(jax.ShapeDtypeStruct(shape, dtype))


def constant(*shape: int) -> Constant:
    return Constant(jax.ShapeDtypeStruct(shape, jnp.float32))


@dataclass(frozen=True)
class PrecisionPolicy:
    """How matrix products are computed. They always accumulate in float32."""

    dtype: str
    precision: lax.Precision

    def einsum(self, pattern: str, left: Float[Array, "..."], right: Float[Array, "..."]) -> Float[Array, "..."]:
        return _product(pattern, self.precision, left.astype(self.dtype), right.astype(self.dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(pattern: str, precision: lax.Precision, left: Array, right: Array) -> Array:
    return _product_forward(pattern, precision, left, right)[0]


def _product_forward(pattern: str, precision: lax.Precision, *operands: Array) -> tuple[Array, tuple[Array, ...]]:
    return jnp.einsum(pattern, *operands, precision=precision, preferred_element_type=jnp.float32), operands


def _product_backward(pattern: str, precision: lax.Precision, operands: tuple[Array, ...], cotangent: Array) -> Any:
    """Left to JAX, the float32 cotangent would widen both backward products, which halves their speed on a GPU."""
    narrow = functools.partial(jnp.einsum, pattern, precision=precision)
    return jax.vjp(narrow, *operands)[1](cotangent.astype(operands[0].dtype))


_product.defvjp(_product_forward, _product_backward)


FLOAT32_HIGHEST = PrecisionPolicy("float32", lax.Precision.HIGHEST)
DEVICE_FLOAT32 = PrecisionPolicy("float32", lax.Precision.DEFAULT)
BFLOAT16 = PrecisionPolicy("bfloat16", lax.Precision.DEFAULT)


class Linear(nnx.Module):
    """`outputs` may have several axes, so that fused projections can still be sharded by head."""

    def __init__(
        self,
        inputs: int,
        outputs: int | tuple[int, ...],
        precision_policy: PrecisionPolicy = FLOAT32_HIGHEST,
        *,
        bias: bool = True,
    ) -> None:
        self.outputs = (outputs,) if isinstance(outputs, int) else outputs
        self.precision_policy = precision_policy
        self.weight = make_abstract_param(*self.outputs, inputs, dtype=precision_policy.dtype)
        self.bias = make_abstract_param(*self.outputs) if bias else None
        self.adapter: LoraAdapter | None = nnx.data(None)

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        if math.prod(x.shape[:-1]) <= _FEW_TOKENS:
            y = lax.platform_dependent(x, cpu=self._weights_first, default=self._tokens_first)
        else:
            y = self._tokens_first(x)
        if self.adapter is not None:
            y += self.adapter(x, self.precision_policy).reshape(y.shape)
        return y if self.bias is None else y + self.bias[...]

    def _tokens_first(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        axes = "abc"[: len(self.outputs)]
        return self.precision_policy.einsum(f"...i,{axes}i->...{axes}", x, self.weight[...])

    def _weights_first(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        tokens = x.reshape(-1, x.shape[-1])
        token_count, weights = len(tokens), self.weight[...].reshape(-1, x.shape[-1])
        # XLA's matrix-vector product is five times slower than its product with two tokens.
        tokens = jnp.tile(tokens, (2, 1)) if token_count == 1 else tokens
        # Without the barriers XLA folds the transpose back into the slower product.
        y = self.precision_policy.einsum("oi,ti->ot", weights, lax.optimization_barrier(tokens))
        return lax.optimization_barrier(y)[:, :token_count].T.reshape(*x.shape[:-1], *self.outputs)


class LoraAdapter(nnx.Module):
    """LoRA: adds `scale * up @ down` to a `Linear`'s weight, which may be stacked."""

    def __init__(self, linear: Linear, rank: int, scale: float) -> None:
        *leading, inputs = linear.weight.shape
        self.scale = scale
        self.down = make_abstract_param(*leading[: -len(linear.outputs)], rank, inputs)
        self.up = make_abstract_param(*leading, rank)

    def __call__(
        self, x: Float[Array, "*batch inputs"], precision_policy: PrecisionPolicy
    ) -> Float[Array, "*batch outputs"]:
        low = self.scale * precision_policy.einsum("...i,ri->...r", x, self.down[...])
        return precision_policy.einsum("...r,or->...o", low, self.up[...].reshape(-1, low.shape[-1]))


class Norm(nnx.Module):
    """LayerNorm or RMSNorm over the last axis, with PyTorch's default epsilons."""

    def __init__(self, size: int, kind: str, *, affine: bool = True, epsilon: float | None = None) -> None:
        self.centred = kind == "LayerNorm"
        self.epsilon = epsilon or (1e-5 if self.centred else float(jnp.finfo(jnp.float32).eps))
        self.weight = make_abstract_param(size) if affine else None
        self.bias = make_abstract_param(size) if affine and self.centred else None

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        if self.centred:
            x = x - x.mean(axis=-1, keepdims=True)
        x = x * lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.epsilon)
        if self.weight is not None:
            x = x * self.weight[...]
        return x if self.bias is None else x + self.bias[...]


class SiluMlp(nnx.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, precision_policy: PrecisionPolicy) -> None:
        self.up = Linear(inputs, hidden, precision_policy)
        self.down = Linear(hidden, outputs, precision_policy)

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return self.down(jax.nn.silu(self.up(x)))
