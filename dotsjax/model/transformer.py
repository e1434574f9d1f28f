"""The pre-norm transformer behind the LM, the semantic encoder and the DiT."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from dotsjax.model.attention import AttentionFunction, Rotary
from dotsjax.model.layers import FLOAT32_HIGHEST, Linear, Norm, PrecisionPolicy
from dotsjax.model.paged_cache import KeyValues

Tokens = Float[Array, "rows tokens width"]


@dataclass(frozen=True, kw_only=True)
class TransformerSpec:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_width: int
    ffn: Literal["silu", "gelu", "swiglu"]
    norm: str
    norm_epsilon: float | None = None
    qk_norm: str | None = None
    qkv_bias: bool = False
    other_biases: bool = True
    rotary_theta: float | None = None
    adaptive: bool = False  # adaLN: the norms' shift and scale, and a gate, come from a condition


def per_token(
    modulation: Float[Array, "rows segments terms width"], segments: Int[Array, "rows units"] | None, tokens: int
) -> list[Float[Array, "rows #tokens width"]]:
    """Give each token the modulation of its unit's segment. Without `segments`, a row has one."""
    terms = list(jnp.moveaxis(modulation, 2, 0))
    if segments is None:
        return terms
    # A product and not a gather, whose gradient would be a slow scatter.
    chosen = jax.nn.one_hot(segments, modulation.shape[1])
    return [
        jnp.repeat(FLOAT32_HIGHEST.einsum("rus,rsw->ruw", chosen, term), tokens // segments.shape[1], 1)
        for term in terms
    ]


class Block(nnx.Module):
    def __init__(self, spec: TransformerSpec, precision_policy: PrecisionPolicy) -> None:
        self.spec, self.precision_policy = spec, precision_policy
        width, bias = spec.width, spec.other_biases
        self.attention_norm = Norm(width, spec.norm, affine=not spec.adaptive, epsilon=spec.norm_epsilon)
        # Each key-value head holds its queries, then its key, then its value.
        fused = (spec.kv_heads, spec.heads // spec.kv_heads + 2, spec.head_dim)
        self.qkv = Linear(width, fused, precision_policy, bias=spec.qkv_bias)
        self.q_norm = Norm(spec.head_dim, spec.qk_norm) if spec.qk_norm else None
        self.k_norm = Norm(spec.head_dim, spec.qk_norm) if spec.qk_norm else None
        self.out = Linear(spec.heads * spec.head_dim, width, precision_policy, bias=bias)
        self.ffn_norm = Norm(width, spec.norm, affine=not spec.adaptive, epsilon=spec.norm_epsilon)
        self.up = Linear(
            width, (2, spec.ffn_width) if spec.ffn == "swiglu" else spec.ffn_width, precision_policy, bias=bias
        )
        self.down = Linear(spec.ffn_width, width, precision_policy, bias=bias)
        self.modulation = Linear(width, (6, width), precision_policy) if spec.adaptive else None

    def __call__(
        self,
        x: Tokens,
        layer: Int[Array, ""],
        modulation: Float[Array, "rows segments 6 width"] | None,
        attend: AttentionFunction,
        rotary: Rotary | None,
        segments: Int[Array, "rows units"] | None,
    ) -> tuple[Tokens, KeyValues]:
        if modulation is None:
            attended, new_kv = self._attention(self.attention_norm(x), layer, attend, rotary)
            x = x + attended
            return x + self._ffn(self.ffn_norm(x)), new_kv
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = per_token(modulation, segments, x.shape[1])
        attended, new_kv = self._attention(self.attention_norm(x) * (1 + scale) + shift, layer, attend, rotary)
        x = x + gate * attended
        return x + ffn_gate * self._ffn(self.ffn_norm(x) * (1 + ffn_scale) + ffn_shift), new_kv

    def _attention(
        self, x: Tokens, layer: Int[Array, ""], attend: AttentionFunction, rotary: Rotary | None
    ) -> tuple[Tokens, KeyValues]:
        fused = self.qkv(x)
        q, k, v = fused[..., :-2, :], fused[..., -2:-1, :], fused[..., -1, :]
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotary is not None:
            q, k = rotary(q), rotary(k)
        attended = attend(q * self.spec.head_dim**-0.5, k[..., 0, :], v, layer, self.precision_policy)
        flat = (*x.shape[:2], -1)
        new_kv = KeyValues(*(part.reshape(flat).astype(self.precision_policy.dtype) for part in (k, v)))
        return self.out(attended.reshape(flat)), new_kv

    def _ffn(self, x: Tokens) -> Tokens:
        hidden = self.up(x)
        if self.spec.ffn == "swiglu":
            return self.down(jax.nn.silu(hidden[..., 0, :]) * hidden[..., 1, :])
        return self.down(jax.nn.gelu(hidden, approximate=True) if self.spec.ffn == "gelu" else jax.nn.silu(hidden))


class Transformer(nnx.Module):
    """Blocks either stacked on a layer axis and scanned, as stored and trained, or unrolled, which decodes faster."""

    def __init__(self, spec: TransformerSpec, precision_policy: PrecisionPolicy, *, unrolled: bool) -> None:
        self.spec = spec
        self.run_block: Callable[..., tuple[Tokens, KeyValues]] = _run_block  # training wraps it
        self.layers: Any = (
            nnx.List([Block(spec, precision_policy) for _ in range(spec.layers)])
            if unrolled
            else jax.tree.map(
                lambda w: jax.ShapeDtypeStruct((spec.layers, *w.shape), w.dtype), Block(spec, precision_policy)
            )
        )

    def __call__(
        self,
        x: Tokens,
        attend: AttentionFunction,
        positions: Int[Array, "rows tokens"] | None = None,
        modulations: Float[Array, "layers rows segments 6 width"] | None = None,
        segments: Int[Array, "rows units"] | None = None,
    ) -> tuple[Tokens, KeyValues]:
        """The outputs, and the new tokens' cache entries."""
        rotary = None
        if self.spec.rotary_theta is not None and positions is not None:
            rotary = Rotary.at(positions, self.spec.head_dim, self.spec.rotary_theta)
        per_layer = jnp.arange(self.spec.layers), modulations
        x, new_kv = self._sweep(
            lambda block, x, own: self.run_block(block, x, *own, attend, rotary, segments), x, per_layer
        )
        return x, jax.tree.map(lambda part: jnp.swapaxes(part, 0, 1), new_kv)

    def unroll(self) -> None:
        """Split stacked weights by layer. Gradients still reach the stack."""
        stacked, structure = jax.tree.flatten(self.layers)
        layers = zip(*map(jnp.unstack, stacked), strict=True)
        self.layers = nnx.List([jax.tree.unflatten(structure, own) for own in layers])

    def modulations(self, condition: Float[Array, "*batch width"]) -> Float[Array, "layers *batch 6 width"]:
        return self._sweep(lambda block, _, __: (None, block.modulation(condition)), None, None)[1]

    def _sweep(self, visit: Callable[[Any, Any, Any], tuple[Any, Any]], carry: Any, per_layer: Any) -> tuple[Any, Any]:
        """`lax.scan` over the blocks, in either layout."""
        if isinstance(self.layers, Block):
            return lax.scan(lambda carry, own: visit(own[0], carry, own[1]), carry, (self.layers, per_layer))
        outputs = []
        for index, block in enumerate(self.layers):
            carry, output = visit(block, carry, jax.tree.map(lambda x, index=index: x[index], per_layer))
            outputs.append(output)
        return carry, jax.tree.map(lambda *parts: jnp.stack(parts), *outputs)


# Jitted so that unrolled layers are traced and lowered once.
_run_block = jax.jit(Block.__call__)
