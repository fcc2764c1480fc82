"""Where a tile lies, and how it is read from and written to whole arrays."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.core.arrays import Index, Shape, sum_to


class Span(NamedTuple):
    """Part of an axis. Nothing is padded: the last one is moved back to fit, and overlaps the one before."""

    start: Index  # For reading, it may be `[*b, n]`: n spans for each row of the batch, to be joined.
    size: int
    overlap: Index | None = None  # So many of its first entries belong to another span.

    @staticmethod
    def numbered(index: Index, size: int, length: int) -> "Span":
        if size == length:
            return Span(0, size)
        start = jnp.minimum(index * size, length - size)
        return Span(start, size, index * size - start if length % size else None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Place:
    """Some rows of the batch, some key heads with their query heads, and one tile of their scores."""

    batch: tuple[Span, ...]
    key_heads: Span
    group: int
    queries: Span
    keys: Span

    @property
    def heads(self) -> Span:
        start, size, overlap = self.key_heads
        return Span(start * self.group, size * self.group, None if overlap is None else overlap * self.group)

    def _window(self, shape: Shape, spans: tuple[Span | None, ...]) -> tuple[list[Array], Shape]:
        """`None` takes a whole axis, and an axis of size 1 is shared."""
        each = zip((*self.batch, *spans), shape, strict=True)
        cuts = [Span(0, n) if span is None or n == 1 else span for span, n in each]
        return [jnp.asarray(cut.start, jnp.int32) for cut in cuts], tuple(cut.size for cut in cuts)

    def take(self, x: Array, *spans: Span | None) -> Array:
        """`spans` are for the axes after the batch."""
        (starts, sizes), rank = self._window(x.shape, spans), len(self.batch)
        if all(start.size == 1 for start in starts):
            return lax.dynamic_slice(x, [start.reshape(()) for start in starts], sizes, allow_negative_indices=False)
        rows = (starts[axis] + lax.broadcasted_iota(jnp.int32, (*sizes[:rank], 1), axis) for axis in range(rank))
        corners = jnp.stack(jnp.broadcast_arrays(*rows, *starts[rank:]), -1)
        axes = tuple(range(x.ndim))
        numbers = lax.GatherDimensionNumbers(tuple(axis + 1 for axis in axes[rank:]), axes[:rank], axes)
        parts = lax.gather(x, corners, numbers, (1,) * rank + sizes[rank:], mode="promise_in_bounds")
        return parts.reshape(*parts.shape[:rank], -1, *sizes[rank + 1 :])

    def put(self, x: Array, part: Array, *spans: Span | None) -> Array:
        starts, _ = self._window(x.shape, spans)
        return lax.dynamic_update_slice(x, part.astype(x.dtype), starts, allow_negative_indices=False)

    def add(self, x: Array, part: Array, *spans: Span | None) -> Array:
        so_far = self.take(x, *spans)
        return self.put(x, so_far + sum_to(part, so_far.shape), *spans)

    @property
    def of_scores(self) -> tuple[Span | None, ...]:
        return self.heads, self.queries, self.keys

    @property
    def of_queries(self) -> tuple[Span | None, ...]:
        return self.queries, self.heads, None

    @property
    def of_keys(self) -> tuple[Span | None, ...]:
        return self.keys, self.key_heads, None

    def tile[T](self, operands: T) -> T:
        return jax.tree.map(lambda x: self.take(x, *self.of_scores), operands)

    def own_rows(self) -> Array:
        """As an operand: the rows of scores that no other place has."""
        own, spans = jnp.bool(True), (*self.batch, self.heads, self.queries)
        for axis, (_, size, overlap) in enumerate(spans):
            if overlap is not None:
                own &= (jnp.arange(size) >= overlap).reshape(-1, *[1] * (len(spans) - axis))
        return own
