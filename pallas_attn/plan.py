"""The tile plan: which tiles a pass visits, and which of those need a mask.

Plain JAX sorts every tile into hidden, partly visible or wholly visible, from all rules at once. The
result is two bits for each tile, so it stays small at any length. Each row of tiles has a record:

    partial tiles, all tiles, first word in use, bits of the partial tiles..., bits of the whole tiles...
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.problem import Index, Problem, pad_axes
from pallas_attn.relative import Strip
from pallas_attn.visibility import Band

PARTIAL, COUNT, FIRST_WORD, HEADER = range(4)


@dataclasses.dataclass(frozen=True)
class Grid:
    """How the scores are cut. Rows are queries, or keys if `transposed`."""

    queries: int
    keys: int
    rows: int
    columns: int
    transposed: bool

    @property
    def extent(self) -> tuple[int, int]:
        return (self.keys, self.queries) if self.transposed else (self.queries, self.keys)

    @property
    def shape(self) -> tuple[int, int]:
        return -(-self.extent[0] // self.rows), -(-self.extent[1] // self.columns)

    @property
    def ends(self) -> tuple[int | None, int | None]:
        """T and S, where a tile's overhang must be masked. Overhanging rows of queries are simply never stored."""
        if self.transposed:
            return self.queries if self.queries % self.columns else None, self.keys if self.keys % self.rows else None
        return None, self.keys if self.keys % self.columns else None

    def orient(self, operand: Array) -> Array:
        return operand.swapaxes(-1, -2) if self.transposed else operand

    def reduce(self, operand: Array, how: Callable[..., Array], neutral: Any) -> Array:
        """One number for each tile of an operand: `[*b, h, row tiles or 1, column tiles or 1]`."""
        sizes = (self.columns, self.rows) if self.transposed else (self.rows, self.columns)
        t, s = (min(size, n) for size, n in zip(sizes, operand.shape[-2:], strict=True))
        overhang = [(0, 0)] * (operand.ndim - 2) + [(0, -operand.shape[-2] % t), (0, -operand.shape[-1] % s)]
        x = jnp.pad(operand, overhang, constant_values=neutral)
        return self.orient(how(x.reshape(*x.shape[:-2], x.shape[-2] // t, t, x.shape[-1] // s, s), (-3, -1)))


class Kinds(NamedTuple):
    """For each tile, `[*b, h, row tiles, column tiles]`."""

    touched: Array  # Some score may be visible.
    whole: Array  # All are, and no relative bias varies within it.

    def merged(self, axis: int) -> "Kinds":
        """The kinds for a tile that spans this axis."""
        return Kinds(self.touched.any(axis, keepdims=True), self.whole.all(axis, keepdims=True))


def classify(problem: Problem, grid: Grid, strip: Strip | None = None) -> Kinds:
    operands = problem.operands
    band = Band.of(operands, problem.settings, grid.transposed, grid.ends)
    shape = (1,) * (len(problem.batch) + 1) + grid.shape
    row = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 2) * grid.rows
    column = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) * grid.columns
    rules = [_by_band(band, grid, row, column)]
    if operands.query_segments is not None:
        rules.append(_by_segments(grid, operands.query_segments, operands.key_segments))
    if operands.mask is not None:
        rules.append(Kinds(grid.reduce(operands.mask, jnp.any, False), grid.reduce(operands.mask, jnp.all, True)))
    touched = whole = jnp.ones(shape, bool)
    for rule in rules:
        touched, whole = touched & rule.touched, whole & rule.whole
    if strip is not None:
        whole &= ~strip.is_near(row, column, band.shift)
    touched, whole = jnp.broadcast_arrays(touched, whole)
    return Kinds(touched, whole & touched)


def _by_band(band: Band, grid: Grid, row: Array, column: Array) -> Kinds:
    """Both ends of a span grow with the row, so a tile's corners decide."""
    last_row, last_column = jnp.minimum(row + grid.rows, grid.extent[0]) - 1, column + grid.columns - 1
    touched = whole = jnp.bool(True)
    if band.row_limit is not None:
        touched, whole = row < band.row_limit, row + grid.rows <= band.row_limit
        last_row = jnp.minimum(last_row, band.row_limit - 1)
    (top_first, top_last), (bottom_first, bottom_last) = band.span(row), band.span(last_row)
    if top_first is not None and bottom_first is not None:
        end = last_column if band.column_limit is None else jnp.minimum(last_column, band.column_limit - 1)
        touched, whole = touched & (top_first <= end), whole & (bottom_first <= column)
    if top_last is not None and bottom_last is not None:
        touched, whole = touched & (bottom_last >= column), whole & (top_last >= last_column)
    return Kinds(touched, whole)


def _by_segments(grid: Grid, query_ids: Array, key_ids: Array) -> Kinds:
    """Compares each tile's least and greatest id, which is safe for ids in any order."""
    most = jnp.iinfo(jnp.int32).max

    def summary(ids: Array) -> tuple[Array, Array, Array]:
        least_real = grid.reduce(jnp.where(ids < 0, most, ids), jnp.min, most)
        return grid.reduce(ids, jnp.min, most), least_real, grid.reduce(ids, jnp.max, -2)

    (q_least, q_real, q_most), (k_least, k_real, k_most) = summary(query_ids), summary(key_ids)
    return Kinds((q_real <= k_most) & (k_real <= q_most), (q_least == k_most) & (k_least == q_most))


def pack_bits(flags: Array) -> Array:
    """Words of 32 flags along the last axis, the first flag in the highest bit."""
    flags = pad_axes(flags, {-1: 32})
    flags = flags.reshape(*flags.shape[:-1], -1, 32)
    return (flags.astype(jnp.int32) << (31 - jnp.arange(32, dtype=jnp.int32))).sum(-1, dtype=jnp.int32)


def records(kinds: Kinds) -> Array:
    """`[*b, h, row tiles, record]`."""
    bits = pack_bits(jnp.stack([kinds.touched & ~kinds.whole, kinds.whole], -2))
    partial, touched, words = bits[..., 0, :], bits[..., 0, :] | bits[..., 1, :], bits.shape[-1]
    # One reduction for the whole header, because on a GPU each is a launch.
    header = lax.reduce(
        (
            lax.population_count(partial),
            lax.population_count(touched),
            jnp.where(touched != 0, jnp.arange(words, dtype=jnp.int32), words),
        ),
        (jnp.int32(0), jnp.int32(0), jnp.int32(words)),
        lambda a, b: (a[0] + b[0], a[1] + b[1], jnp.minimum(a[2], b[2])),
        (partial.ndim - 1,),
    )
    return jnp.concatenate([jnp.stack(header, -1), bits.reshape(*bits.shape[:-2], -1)], -1)


@dataclasses.dataclass(frozen=True)
class Walk:
    """Visits the tiles of one record, the partial ones first. It runs inside kernels too."""

    read: Callable[[Index], Array]
    words: int
    partial: Array
    count: Array
    first_word: Array

    @staticmethod
    def of(read: Callable[[Index], Array], record_size: int) -> "Walk":
        return Walk(read, (record_size - HEADER) // 2, read(PARTIAL), read(COUNT), read(FIRST_WORD))

    def start(self) -> tuple[Array, Array]:
        return self.first_word - 1, jnp.int32(0)

    def advance(self, step: Array, cursor: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        """The tile of this step, and the cursor for the next."""
        word, bits = cursor
        word = jnp.where(step == self.partial, self.first_word + (self.words - 1), word)
        word, bits = lax.while_loop(
            lambda c: c[1] == 0, lambda c: (c[0] + 1, self.read(c[0] + (1 + HEADER))), (word, bits)
        )
        bit = lax.clz(bits)
        tile = jnp.where(step < self.partial, word, word - self.words) * 32 + bit
        return tile, (word, bits ^ (jnp.int32(1) << (31 - bit)))
