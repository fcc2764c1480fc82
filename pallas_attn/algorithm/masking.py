"""Who sees whom, on tiles in either orientation. Each rule here has its twin for whole tiles in `block_sparsity`."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Protocol

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_attn.core.arrays import Index
from pallas_attn.core.operands import Operands
from pallas_attn.core.problem import Settings

FAR = 2**30  # Past any position, with room left to add one.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Band:
    """Causality, windows and lengths together: each row sees one run of columns."""

    shift: Index  # Row r stands level with column r + shift.
    before: int | None
    after: int | None
    row_limit: Index | None
    column_limit: Index | None

    @staticmethod
    def of(
        operands: Operands[Array], settings: Settings, transposed: bool, ends: tuple[int | None, int | None]
    ) -> "Band":
        """Rows are queries, or keys if `transposed`. `ends` is T and S, each where tiles overhang it."""
        lengths = operands.query_lengths, operands.key_lengths
        queries, keys = (end if length is None else length for length, end in zip(lengths, ends, strict=True))
        offset = 0 if operands.offset is None else operands.offset
        if transposed:
            return Band(
                shift=0 - offset, before=settings.right, after=settings.left, row_limit=keys, column_limit=queries
            )
        return Band(shift=offset, before=settings.left, after=settings.right, row_limit=queries, column_limit=keys)

    def span(self, rows: Array) -> tuple[Array | None, Array | None]:
        """The first and last column that each row sees, or `None` for a side that no rule limits."""
        first = None if self.before is None else rows + (self.shift - self.before)
        last = None if self.after is None else rows + (self.shift + self.after)
        if last is None and (self.column_limit is not None or self.row_limit is not None):
            last = rows * 0 + FAR
        if last is not None and self.column_limit is not None:
            last = jnp.minimum(last, self.column_limit - 1)
        if last is not None and self.row_limit is not None:
            last = jnp.where(rows < self.row_limit, last, jnp.int32(-1))
        return first, last


class Runner(Protocol):
    def __call__[T](self, function: Callable[[], T], /) -> T: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Frame:
    """Where a tile lies. Its columns are `origin + steps`.

    A kernel puts the part that differs between lanes into `origin`, so that `steps` compiles to
    immediates and a mask costs one comparison for each score.
    """

    band: Band
    rows: Array
    origin: Index
    steps: Array
    spread: Callable[[Array], Array]  # Repeats one number for each row along the columns.
    run: Runner = operator.call  # Runs code that comes from a user's function, which a kernel must translate.
    masked: bool = True  # The tile may have hidden scores, or overhang.

    def distance(self, dtype: DTypeLike) -> Array:
        """|key position - query position|. Integers carry the large part, so it is exact at any position."""
        level = self.spread(self.rows + self.band.shift)
        return abs((self.origin - level).astype(dtype) + self.steps.astype(dtype))


def visible(frame: Frame, tile: Operands[Array]) -> Array | None:
    """Which scores of a tile count, or `None` if there is no rule."""
    first, last = frame.band.span(frame.rows)
    rules: list[Array] = []
    if first is not None:
        rules.append(frame.steps >= frame.spread(first) - frame.origin)
    if last is not None:
        rules.append(frame.steps <= frame.spread(last) - frame.origin)
    if tile.query_segments is not None and tile.key_segments is not None:
        rules.append(jnp.equal(tile.query_segments, tile.key_segments))
    if tile.mask is not None:
        rules.append(tile.mask)
    rules += [frame.run(functools.partial(formula.evaluate, formula.inputs)) for formula in tile.mask_formulas]
    return functools.reduce(operator.and_, rules) if rules else None
