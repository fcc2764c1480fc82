"""Reads the tensors of a tile, scores it and multiplies it. Here heads come before tokens."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_attn.algorithm import scores
from pallas_attn.algorithm.block_sparsity import TileGrid
from pallas_attn.algorithm.masking import Band, Frame
from pallas_attn.algorithm.relative_bias import Strip
from pallas_attn.backends.xla.place import Place, Span
from pallas_attn.core.arrays import Index, round_to
from pallas_attn.core.operands import Operands
from pallas_attn.core.problem import Problem
from pallas_attn.core.storage import Storage
from pallas_attn.core.target import Target


class Tile(NamedTuple):
    operands: Operands[Array]
    frame: Frame
    key: Array
    value: Array
    scores: scores.Scores


def _mantissa(problem: Problem, target: Target) -> DTypeLike | None:
    """A dtype with as many bits of mantissa as the device's matmuls read, unless they read all of the accumulator's."""
    dtype, precision = problem.query.dtype, problem.settings.precision
    if dtype == jnp.float32 and target.capability >= (8, 0) and precision is not lax.Precision.HIGHEST:
        return jnp.float16  # TF32's.
    if dtype == jnp.float32 and target.platform == "tpu" and precision is lax.Precision.DEFAULT:
        return jnp.bfloat16
    return None if dtype == problem.accumulator else dtype


def _as_operand(x: Index) -> Index:
    """A number for each row of the batch, `[*b, 1]`, with the axes of the scores."""
    return x[..., None, None] if isinstance(x, Array) and x.ndim else x


class TileMath:
    def __init__(self, problem: Problem, grid: TileGrid, target: Target) -> None:
        self.problem, self.mantissa, self.on_cpu = problem, _mantissa(problem, target), target.platform == "cpu"
        self.strip = Strip.of(problem, rows=grid.rows, columns=grid.columns, granule=1, transposed=False)
        self.relative = self.strip.build(problem.operands.table, None).strip if self.strip else None

    def rounded(self, x: Array) -> Array:
        """The numbers that a matmul will see, in the accumulator's dtype.

        Row sums and delta cancel against the matmuls only if all use the same numbers. Left to itself, XLA gives some
        of them a float32 from before a cast to 16 bits, and a GPU rounds to TF32 in some matmuls and not in others.
        """
        x = x.astype(self.problem.accumulator)
        return x if self.mantissa is None else round_to(x, self.mantissa)

    def factor(self, tokens: Array) -> Array:
        """From `[*b, tokens, heads, size]` to what a matmul takes."""
        x = self.rounded(tokens).astype(self.problem.query.dtype)
        # Fused, a slice and its transposition are not vectorised on a CPU, and take twice as long as they do apart.
        return (lax.optimization_barrier(x) if self.on_cpu else x).swapaxes(-2, -3)

    def tile(self, place: Place, query: Array) -> Tile:
        problem, operands = self.problem, place.tile(self.problem.operands.tiled)
        frame = Frame(
            band=Band.of(operands, problem.settings, False, (None, None)),
            rows=place.queries.start + jnp.arange(place.queries.size, dtype=jnp.int32)[:, None],
            origin=_as_operand(place.keys.start),
            steps=jnp.arange(place.keys.size, dtype=jnp.int32),
            spread=lambda x: x,
        )
        in_use = jnp.ones((place.keys.size, 1, 1), bool)  # Along the axes of a tile of keys.
        if operands.key_lengths is not None:
            in_use &= frame.steps[:, None, None] + frame.origin < operands.key_lengths
        if place.keys.overlap is not None:
            own = frame.steps[None, None] >= _as_operand(place.keys.overlap)
            operands = operands.replace(mask=own if operands.mask is None else operands.mask & own)
            in_use &= own.swapaxes(-1, -3)
        if self.relative is not None:
            operands = operands.replace(table=place.take(self.relative, *self.in_strip(place, frame)))
        key = self.factor(jnp.where(in_use, self._read(place, problem.key, problem.key_storage), 0))
        value = self.factor(jnp.where(in_use, self._read(place, problem.value, problem.value_storage), 0))
        products, units = self.per_head("td,sd->ts", query, key), scores.Units.of(problem, operands)
        x = scores.score(products, operands, frame, units, problem.settings, masked=True)
        return Tile(operands=operands, frame=frame, key=key, value=value, scores=x)

    def _read(self, place: Place, array: Array, storage: Storage) -> Array:
        slots = place.keys
        if storage.table is not None:
            keys = slots.start + jnp.arange(slots.size, dtype=jnp.int32)
            slots = Span(
                place.take(storage.table, Span(keys // storage.page, 1)) * storage.page + keys % storage.page, 1
            )
        x = place.take(array, slots, place.key_heads, None)
        return (
            x if storage.scales is None else x.astype(storage.scales.dtype) * place.take(storage.scales, *place.of_keys)
        )

    def in_strip(self, place: Place, frame: Frame) -> tuple[Span | None, ...]:
        assert self.strip
        start = self.strip.start(place.queries.start, frame.origin, frame.band.shift)
        return place.heads, None, Span(start.reshape(()) if start.size == 1 else start[..., 0, 0], place.keys.size)

    def per_head(self, formula: str, a: Array, b: Array) -> Array:
        """Multiplies the queries of each head by its group's keys or values, which are never repeated."""
        product = self._einsum(formula, self._by_group(a), b)
        return product.reshape(*a.shape[:-1], product.shape[-1])

    def per_group(self, a: Array, b: Array) -> Array:
        """Sums `aᵀ·b` over the queries of all heads of a group, into `[*b, keys, key heads, size]`."""
        return self._einsum("ts,td->sd", self._by_group(a), self._by_group(b)).swapaxes(-2, -3)

    def _by_group(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-3], x.shape[-3] // self.problem.group, -1, x.shape[-1])

    def _einsum(self, formula: str, a: Array, b: Array) -> Array:
        formula = "..." + formula.replace(",", ",...").replace(">", ">...")
        if a.dtype != b.dtype:  # P and dS lie below float16's range in a long row.
            a, b = (a, b.astype(a.dtype)) if b.dtype == jnp.float16 else (a.astype(b.dtype), b)
        precision, accumulator = self.problem.settings.precision, self.problem.accumulator
        return jnp.einsum(formula, a, b, precision=precision, preferred_element_type=accumulator)
