"""Checks a training attention kernel against dense attention in float32, gradients included."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dotsjax.diagnostics.inference import Check, compute_relative_error
from dotsjax.model.attention import CausalMask, Mask, make_segment_attention
from dotsjax.model.dit import BlockCausalMask
from dotsjax.model.layers import BFLOAT16, FLOAT32_HIGHEST, PrecisionPolicy
from dotsjax.runtime.sharding import make_mesh
from dotsjax.training.attention import PackedAttention, default_kernel
from dotsjax.training.config import Kernel

_LENGTHS = (9, 60, 3, 38)  # the last is padding


def compute_attention_errors(
    kernel: Kernel, precision_policy: PrecisionPolicy, *, emulated: bool = False
) -> Iterator[tuple[str, float]]:
    """For the LM's and the DiT's masks and heads, the worst error of the output and its three gradients."""
    units = np.repeat([0, 1, 2, -1], _LENGTHS)
    cases: dict[str, tuple[Mask, np.ndarray, tuple[int, int, int]]] = {
        "LM": (CausalMask(window_size=6 * 60), np.repeat(units, 6), (1, 2, 128)),
        "DiT": (BlockCausalMask(len(units), 5, window_size=60), np.tile(np.repeat(units, 5), 2), (2, 1, 64)),
    }
    packed = functools.partial(
        PackedAttention, kernel=kernel, mesh=make_mesh(jax.local_devices()[:1]), emulated=emulated
    )
    for name, (mask, segments, (heads, group, width)) in cases.items():
        q, cotangent, kv = np.random.default_rng(0).standard_normal((3, 1, len(segments), heads, 2, width), np.float32)
        arrays = q[..., :group, :] / width**0.5, kv[..., 0, :], kv[..., 1, :], cotangent[..., :group, :]
        actual = _compute_with_gradients(packed(mask, jnp.asarray(segments[None])), precision_policy, *arrays)
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            expected = _compute_with_gradients(
                make_segment_attention(mask, jnp.asarray(segments[None])), FLOAT32_HIGHEST, *arrays
            )
        yield (
            name,
            float(
                np.max([compute_relative_error(*map(np.asarray, pair)) for pair in zip(actual, expected, strict=True)])
            ),
        )


@functools.partial(jax.jit, static_argnums=1)
def _compute_with_gradients(attend: Any, precision_policy: PrecisionPolicy, *arrays: Any) -> tuple[Any, ...]:
    out, backward = jax.vjp(lambda *qkv: attend(*qkv, jnp.zeros((), int), precision_policy), *arrays[:3])
    return out, *backward(arrays[3])


def run_attention_checks(*, is_plain: bool) -> Iterator[Check]:
    kernel = "plain" if is_plain else default_kernel(jax.default_backend(), "bfloat16")
    for name, error in compute_attention_errors(kernel, BFLOAT16):
        yield Check(f"bfloat16: training, {name} with {kernel} attention", error, 2e-2)
