"""Attention over packed rows: Splash on a TPU, cuDNN on a GPU, and plain tiles anywhere."""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from dotsjax.model.attention import Keys, Mask, Queries, dense
from dotsjax.model.layers import PrecisionPolicy
from dotsjax.runtime.sharding import BY_HEAD, get_row_sharding
from dotsjax.training.config import Kernel
from dotsjax.training.tiled_attention import RESIDUALS, TILE, live_tiles, tiled_attention

_TILES = {"plain": TILE, "splash": 512, "cudnn": 256}
_FILLER = -2  # the segment of the tokens that fill up the last tile


def default_kernel(platform: str, precision: str) -> Kernel:
    """The fast kernels multiply in bfloat16."""
    kernels: dict[str, Kernel] = {"tpu": "splash", "gpu": "cudnn"}
    return kernels.get(platform, "plain") if precision == "bfloat16" else "plain"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedAttention:
    """With `emulated`, the kernel's stand-in runs: Pallas's interpreter, or XLA in cuDNN's place."""

    mask: Mask = field(metadata={"static": True})
    segments: Int[Array, "rows tokens"]
    kernel: Kernel = field(metadata={"static": True})
    mesh: Mesh = field(metadata={"static": True})
    emulated: bool = field(default=False, metadata={"static": True})

    def __call__(
        self, q: Queries, k: Keys, v: Keys, layer: Int[Array, ""], precision_policy: PrecisionPolicy
    ) -> Queries:
        tokens = q.shape[1]

        def filled(x: Array, value: int = 0) -> Array:
            widths = [(0, 0), (0, -tokens % _TILES[self.kernel])] + [(0, 0)] * (x.ndim - 2)
            return jnp.pad(x, widths, constant_values=value)

        # Kernels cannot be partitioned automatically: each device attends over its own rows and heads.
        attend = jax.shard_map(
            functools.partial(getattr(self, f"_{self.kernel}"), precision_policy),
            mesh=self.mesh,
            in_specs=(BY_HEAD, BY_HEAD, BY_HEAD, get_row_sharding(self.mesh).spec),
            out_specs=BY_HEAD,
            check_vma=False,
        )
        narrow = (filled(x.astype(precision_policy.dtype)) for x in (q, k, v))
        return attend(*narrow, filled(self.segments, _FILLER))[:, :tokens].astype(jnp.float32)

    def _plain(self, precision_policy: PrecisionPolicy, *rows: Array) -> Queries:
        # A row's loop over small tiles fills one core, so two run side by side.
        attend = functools.partial(tiled_attention, self.mask, precision_policy)
        return jax.lax.scan(lambda _, row: (None, attend(*row)), None, rows, unroll=2)[1]

    def _splash(self, precision_policy: PrecisionPolicy, q: Queries, k: Keys, v: Keys, segments: Array) -> Queries:
        from jax.experimental.pallas.ops.tpu.splash_attention import SegmentIds

        rows, tokens, _, _, width = q.shape
        heads_first = [x.reshape(rows, tokens, -1, width).swapaxes(1, 2) for x in (q, k, v)]
        kernel = _splash_kernel(self.mask, tokens, heads_first[0].shape[1], self.emulated)
        return jax.vmap(kernel)(*heads_first, SegmentIds(segments, segments)).swapaxes(1, 2).reshape(q.shape)

    def _cudnn(self, precision_policy: PrecisionPolicy, q: Queries, k: Keys, v: Keys, segments: Array) -> Queries:
        """cuDNN takes a mask only as a dense bias, so each tile of queries is handed just the keys that it may see."""
        (rows, tokens, _, _, width), tile = q.shape, _TILES["cudnn"]
        live = live_tiles(self.mask, tokens, tile)
        # Dead tiles fill up the shorter lists, and the mask hides them.
        seen = np.argsort(~live, axis=1, kind="stable")[:, : live.sum(axis=1).max()]

        def windows(x: Array) -> Array:
            return x.reshape(len(x), -1, tile, *x.shape[2:])[:, seen].reshape(len(x) * len(seen), -1, *x.shape[2:])

        index = jnp.broadcast_to(jnp.arange(tokens), segments.shape)
        visible = self.mask(index.reshape(-1, tile, 1), windows(index)[:, None])
        visible &= segments.reshape(-1, tile, 1) == windows(segments)[:, None]
        out = jax.nn.dot_product_attention(
            q.reshape(rows * len(seen), tile, -1, width),
            windows(k),
            windows(v),
            mask=visible[:, None],
            scale=1.0,
            implementation="xla" if self.emulated else "cudnn",
        )
        return out.reshape(q.shape)


@functools.cache
def _splash_kernel(mask: Mask, tokens: int, heads: int, interpret: bool) -> Any:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    names = "block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"
    with jax.ensure_compile_time_eval(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([splash.NumpyMask(dense(mask, tokens))] * heads),
            block_sizes=splash.BlockSizes(**dict.fromkeys(names, _TILES["splash"])),  # type: ignore[arg-type]
            residual_checkpoint_name=RESIDUALS,
            interpret=interpret,
        )
    return jax.tree.map(np.asarray, kernel)  # its tables serve many traces
