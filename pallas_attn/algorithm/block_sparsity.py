"""The block mask: which tiles a pass visits, and which of those need masking.

Plain JAX sorts every tile into empty, masked or full, from all rules at once. The
result is two bits for each tile, so it stays small at any length. Each row of tiles has a record:

    masked tiles, all tiles, first word in use, bits of the masked tiles..., bits of the full tiles...
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.algorithm import bounds
from pallas_attn.algorithm.masking import Band
from pallas_attn.algorithm.relative_bias import Strip
from pallas_attn.algorithm.scores import LOWEST
from pallas_attn.core.arrays import Index, pad_axes
from pallas_attn.core.formula import Formula
from pallas_attn.core.problem import Problem

MASKED_STEPS, STEPS, FIRST_WORD, HEADER = range(4)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileGrid:
    """How the scores are cut. Rows are queries, or keys if `transposed`."""

    queries: int
    keys: int
    rows: int
    columns: int
    transposed: bool = False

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

    def cut(self, operand: Array, filler: float | Array) -> Array:
        """`[*b, h, query tiles, queries in each, key tiles, keys in each]`, with size 1 where it is shared."""
        sizes = (self.columns, self.rows) if self.transposed else (self.rows, self.columns)
        t, s = (min(size, n) for size, n in zip(sizes, operand.shape[-2:], strict=True))
        overhang = [(0, 0)] * (operand.ndim - 2) + [(0, -operand.shape[-2] % t), (0, -operand.shape[-1] % s)]
        x = jnp.pad(operand, overhang, constant_values=filler)
        return x.reshape(*x.shape[:-2], x.shape[-2] // t, t, x.shape[-1] // s, s)

    def reduce(self, operand: Array, how: Callable[..., Array], neutral: float | Array) -> Array:
        """One number for each tile of an operand: `[*b, h, row tiles or 1, column tiles or 1]`."""
        return self.orient(how(self.cut(operand, neutral), (-3, -1)))


class BlockMask(NamedTuple):
    """For each tile, `[*b, h, row tiles, column tiles]`."""

    nonempty: Array  # Some score may be visible.
    full: Array  # All are, no relative bias varies within it, and it holds no outlier.

    def merged(self, axis: int) -> "BlockMask":
        """The block mask for tiles that span this axis."""
        return BlockMask(self.nonempty.any(axis, keepdims=True), self.full.all(axis, keepdims=True))


def classify(problem: Problem, grid: TileGrid, strip: Strip | None = None) -> BlockMask:
    operands = problem.operands
    band = Band.of(operands, problem.settings, grid.transposed, grid.ends)
    shape = (1,) * (len(problem.batch) + 1) + grid.shape
    row = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 2) * grid.rows
    column = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) * grid.columns
    rules = [_by_band(band, grid, row, column)]
    if operands.query_segments is not None and operands.key_segments is not None:
        rules.append(_by_segments(grid, operands.query_segments, operands.key_segments))
    if operands.mask is not None:
        rules.append(BlockMask(grid.reduce(operands.mask, jnp.any, False), grid.reduce(operands.mask, jnp.all, True)))
    for formula in operands.mask_formulas:
        everywhere, anywhere = _bounds(grid, formula)
        rules.append(BlockMask(anywhere, everywhere))
    for bias in _hiding_biases(problem):
        greatest = _bounds(grid, bias).high if isinstance(bias, Formula) else grid.reduce(bias, jnp.max, -jnp.inf)
        rules.append(BlockMask(nonempty=~(greatest.astype(jnp.float32) <= LOWEST), full=jnp.bool(True)))
    for outliers in (operands.query_outliers, operands.key_outliers, operands.value_outliers):
        if outliers is not None:
            rules.append(BlockMask(nonempty=jnp.bool(True), full=grid.reduce(outliers == 1, jnp.all, True)))
    nonempty = full = jnp.ones(shape, bool)
    for rule in rules:
        nonempty, full = nonempty & rule.nonempty, full & rule.full
    if strip is not None:
        full &= ~strip.is_near(row, column, band.shift)
    nonempty, full = jnp.broadcast_arrays(nonempty, full)
    return BlockMask(nonempty, full & nonempty)


def _hiding_biases(problem: Problem) -> list[Array | Formula[Array]]:
    """Those that may well be additive masks, and cost little to look at.

    An array that all heads share is read once to plan, and once for each head to attend. One with a head axis is
    likely learned. A formula can hide whole tiles if it makes a choice.
    """

    def is_shared(bias: Array) -> bool:
        heads, queries, keys = bias.shape[-3:]
        return heads == 1 < keys and (problem.heads > 1 or queries == 1)

    choosing = (f for f in problem.operands.bias_formulas if any(line.operation.dtype == jnp.bool for line in f.lines))
    return [*filter(is_shared, problem.operands.biases), *choosing]


def _bounds(grid: TileGrid, formula: Formula[Array]) -> bounds.Bounds:
    """Those of its values on each tile.

    Ids that are tested for equality often have a low one for "none", which would make all tiles' ranges overlap. So
    the tokens of a tile with its least ids are bounded apart from the rest. A leading axis for each side holds the two.
    """
    constants = {i for i, line in enumerate(formula.lines) if line.operation.name == "constant"}
    tests = (line.args for line in formula.lines if line.operation.name in ("eq", "ne"))
    ids = formula.inputs_behind([i for args in tests if constants.isdisjoint(args) for i in args], lambda x: x.args)

    def side(x: Array) -> tuple[bool, bool]:
        return x.shape[-2] > 1, x.shape[-1] > 1

    def groups(its_side: tuple[bool, bool]) -> Array | None:
        if not (chosen := [x for i, x in enumerate(formula.inputs) if i in ids and side(x) == its_side]):
            return None
        tiles = (grid.cut(x, bounds.extremes(x.dtype).high) for x in chosen)
        least = functools.reduce(operator.and_, (x == x.min((-3, -1), keepdims=True) for x in tiles))
        both = jnp.stack([least, ~least]) & grid.cut(jnp.ones_like(chosen[0], bool), False)
        return jnp.expand_dims(both | ~both.any((-3, -1), keepdims=True), int(its_side[0]))

    members = {its_side: groups(its_side) for its_side in ((True, False), (False, True))}

    def of_input(x: Array) -> bounds.Bounds:
        def end(how: Callable[..., Array], neutral: Array) -> Array:
            tiles, group = grid.cut(x, neutral)[None, None], members.get(side(x))
            return grid.orient(how(tiles if group is None else jnp.where(group, tiles, neutral), (-3, -1)))

        least, greatest = bounds.extremes(x.dtype)
        return bounds.Bounds(end(jnp.min, greatest), end(jnp.max, least))

    low, high = formula.fold([of_input(x) for x in formula.read(formula.inputs)], bounds.apply)
    return bounds.Bounds(low.min((0, 1)), high.max((0, 1)))


def _by_band(band: Band, grid: TileGrid, row: Array, column: Array) -> BlockMask:
    """Both ends of a span grow with the row, so a tile's corners decide."""
    last_row, last_column = jnp.minimum(row + grid.rows, grid.extent[0]) - 1, column + grid.columns - 1
    nonempty = full = jnp.bool(True)
    if band.row_limit is not None:
        nonempty, full = row < band.row_limit, row + grid.rows <= band.row_limit
        last_row = jnp.minimum(last_row, band.row_limit - 1)
    (top_first, top_last), (bottom_first, bottom_last) = band.span(row), band.span(last_row)
    if top_first is not None and bottom_first is not None:
        end = last_column if band.column_limit is None else jnp.minimum(last_column, band.column_limit - 1)
        nonempty, full = nonempty & (top_first <= end), full & (bottom_first <= column)
    if top_last is not None and bottom_last is not None:
        nonempty, full = nonempty & (bottom_last >= column), full & (top_last >= last_column)
    return BlockMask(nonempty, full)


def _by_segments(grid: TileGrid, query_ids: Array, key_ids: Array) -> BlockMask:
    """Compares each tile's least and greatest id, which is safe for ids in any order."""
    most = jnp.iinfo(jnp.int32).max

    def summary(ids: Array) -> tuple[Array, Array, Array]:
        least_real = grid.reduce(jnp.where(ids < 0, most, ids), jnp.min, most)
        return grid.reduce(ids, jnp.min, most), least_real, grid.reduce(ids, jnp.max, -2)

    (q_least, q_real, q_most), (k_least, k_real, k_most) = summary(query_ids), summary(key_ids)
    return BlockMask((q_real <= k_most) & (k_real <= q_most), (q_least == k_most) & (k_least == q_most))


def pack_bits(flags: Array) -> Array:
    """Words of 32 flags along the last axis, the first flag in the highest bit."""
    flags = pad_axes(flags, {-1: 32})
    flags = flags.reshape(*flags.shape[:-1], -1, 32)
    return (flags.astype(jnp.int32) << (31 - jnp.arange(32, dtype=jnp.int32))).sum(-1, dtype=jnp.int32)


def records(block_mask: BlockMask) -> Array:
    """`[*b, h, row tiles, record]`."""
    bits = pack_bits(jnp.stack([block_mask.nonempty & ~block_mask.full, block_mask.full], -2))
    masked, nonempty, words = bits[..., 0, :], bits[..., 0, :] | bits[..., 1, :], bits.shape[-1]
    of_words = (
        lax.population_count(masked),
        lax.population_count(nonempty),
        jnp.where(nonempty != 0, jnp.arange(words, dtype=jnp.int32), words),
    )

    def combine(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, ...]:
        return a[0] + b[0], a[1] + b[1], jnp.minimum(a[2], b[2])

    # On a GPU each reduction is a launch. So there is one for the entire header, or none for a few words.
    if words <= 8:
        header = functools.reduce(combine, zip(*(jnp.unstack(x, axis=-1) for x in of_words), strict=True))
    else:
        header = lax.reduce(of_words, (jnp.int32(0), jnp.int32(0), jnp.int32(words)), combine, (masked.ndim - 1,))
    return jnp.concatenate([jnp.stack(header, -1), bits.reshape(*bits.shape[:-2], -1)], -1)


class Cursor(NamedTuple):
    word: Array
    bits: Array  # Those of its tiles that are still to come.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileIterator:
    """Visits the tiles of one record, the masked ones first. It runs inside kernels too."""

    read: Callable[[Index], Array]
    words: int
    masked_steps: Array
    steps: Array
    first_word: Array

    @staticmethod
    def of(read: Callable[[Index], Array], record_size: int) -> "TileIterator":
        return TileIterator(
            read=read,
            words=(record_size - HEADER) // 2,
            masked_steps=read(MASKED_STEPS),
            steps=read(STEPS),
            first_word=read(FIRST_WORD),
        )

    def start(self) -> Cursor:
        return Cursor(self.first_word - 1, jnp.int32(0))

    def advance(self, step: Array, cursor: Cursor) -> tuple[Array, Cursor]:
        """The tile of this step, and the cursor for the next."""
        word = jnp.where(step == self.masked_steps, self.first_word + (self.words - 1), cursor.word)
        word, bits = lax.while_loop(
            lambda c: c.bits == 0,
            lambda c: Cursor(c.word + 1, self.read(c.word + (1 + HEADER))),
            Cursor(word, cursor.bits),
        )
        bit = lax.clz(bits)
        tile = jnp.where(step < self.masked_steps, word, word - self.words) * 32 + bit
        return tile, Cursor(word, bits ^ (jnp.int32(1) << (31 - bit)))
