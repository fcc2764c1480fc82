"""What a kernel writes."""

import dataclasses
import math
from typing import NamedTuple, Protocol

from jax import Array
from jax.typing import DTypeLike

from pallas_attn.algorithm.relative_bias import RelativeTiles
from pallas_attn.backends.mosaic.refs import Ref, Window
from pallas_attn.core.arrays import Index, Shape, round_up
from pallas_attn.core.operands import Operands

DEPTH = 16  # Of one matmul instruction. On chip, a head's size is a multiple of it.


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputSpec:
    shape: Shape
    dtype: DTypeLike
    accumulated: bool = False  # Several tiles add into each place.
    scaled: bool = True  # The kernel applies a gradient's last factor. If not, XLA does once the sum is complete.
    outer: Shape = ()  # For the gradient of an operand: the axes `[*b, h]` that its first axis stands for.
    unpadded: bool = False  # It may end at any token and any eighth column.

    @property
    def width(self) -> int:
        """That of the tiles that are sent to it."""
        return round_up(self.shape[-1], DEPTH) if self.unpadded else self.shape[-1]


@dataclasses.dataclass(frozen=True)
class Output:
    """An output inside a kernel."""

    spec: OutputSpec
    ref: Ref


class Store(Protocol):
    def __call__(self, tile: Array, output: Output, index: Window, column: Index) -> None:
        """An architecture's way to store a tile at `output.ref[*index, column:]`, or to add it there."""


class Sums[T](NamedTuple):
    """Gradients of operands that do not vary along a tile's columns: one sum for each head and row of the tiles."""

    operands: Operands[T]
    relative: RelativeTiles[T | None] | None = None  # Only its two ends.


class BackwardOutputs[T](NamedTuple):
    """A launch computes those that are not `None`."""

    dk: T | None
    dv: T | None
    dq: T | None
    dense: Operands[T]  # Gradients of operands of the size of the scores, as [outer, rows, columns].
    d_strip: T | None  # [outer, copies, rows, width]
    sums: Sums[T]


def flat_shape(shape: Shape, multiple: int) -> Shape:
    """A tensor as kernels take it: one batch axis, and a multiple of so many tokens."""
    return math.prod(shape[:-3]), round_up(shape[-3], multiple), *shape[-2:]
