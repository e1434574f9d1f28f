"""How one of our tensors is made from PyTorch's tensors, and split back into them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Shape = tuple[int, ...]


class Layout:
    """The tensor is the same on both sides. `shape` is always ours."""

    def shapes(self, shape: Shape) -> list[Shape]:
        return [shape]

    def join(self, parts: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
        return parts[0].reshape(shape)

    def split(self, tensor: np.ndarray) -> list[np.ndarray]:
        return [tensor.reshape(self.shapes(tensor.shape)[0])]


@dataclass
class Windowed(Layout):
    """A convolution whose windows do not overlap, held as a matrix."""

    taps: int = 1

    def shapes(self, shape: Shape) -> list[Shape]:
        return [(shape[0], shape[1] // self.taps, self.taps)]


class Flattened(Layout):
    def shapes(self, shape: Shape) -> list[Shape]:
        return [(shape[0] * shape[1], *shape[2:])]


class Kernel(Layout):
    """A convolution: ours is [*taps, inputs, outputs], theirs [outputs, inputs, *taps]."""

    def shapes(self, shape: Shape) -> list[Shape]:
        return [(shape[-1], shape[-2], *shape[:-2])]

    def join(self, parts: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
        return np.moveaxis(parts[0], (0, 1), (-1, -2))

    def split(self, tensor: np.ndarray) -> list[np.ndarray]:
        return [np.moveaxis(tensor, (-1, -2), (0, 1))]


class WeightNormed(Kernel):
    """A gain and a direction, folded into one kernel. The only layout whose round trip is not bit-exact."""

    def shapes(self, shape: Shape) -> list[Shape]:
        return [(shape[-1], 1, 1), *super().shapes(shape)]

    def join(self, parts: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
        gain, direction = parts
        return super().join([(direction * (gain / _lengths(direction))).astype(direction.dtype)], shape)

    def split(self, tensor: np.ndarray) -> list[np.ndarray]:
        (kernel,) = super().split(tensor)
        gain = _lengths(kernel).astype(kernel.dtype)
        return [gain, np.where(gain == 0, 1, kernel)]  # PyTorch would divide by a zero direction's length


def _lengths(kernel: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(kernel, dtype=np.float64).sum(axis=(1, 2), keepdims=True))


class Polyphase(Layout):
    """A transposed convolution [inputs, outputs, 2 * rate] as [previous or current step, inputs, rate, outputs]."""

    def shapes(self, shape: Shape) -> list[Shape]:
        return [(shape[1], shape[3], 2 * shape[2])]

    def join(self, parts: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
        return parts[0].reshape(shape[1], shape[3], 2, shape[2]).transpose(2, 0, 3, 1)[::-1]

    def split(self, tensor: np.ndarray) -> list[np.ndarray]:
        return [tensor[::-1].transpose(1, 3, 0, 2).reshape(self.shapes(tensor.shape)[0])]


class Pair(Layout):
    """Gate and up projections, stacked."""

    def shapes(self, shape: Shape) -> list[Shape]:
        return [shape[1:]] * 2

    def join(self, parts: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
        return np.stack(parts)

    def split(self, tensor: np.ndarray) -> list[np.ndarray]:
        return list(tensor)


class FusedHeads(Layout):
    """Query, key and value projections as [kv_heads, the head's queries + 2, head_dim, ...]."""

    def shapes(self, shape: Shape) -> list[Shape]:
        return [(shape[0] * heads * shape[2], *shape[3:]) for heads in (shape[1] - 2, 1, 1)]

    def join(self, parts: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
        return np.concatenate([part.reshape(shape[0], -1, *shape[2:]) for part in parts], axis=1)

    def split(self, tensor: np.ndarray) -> list[np.ndarray]:
        return [part.reshape(-1, *tensor.shape[3:]) for part in np.split(tensor, [-2, -1], axis=1)]
