"""Reading keys and values where they lie: in pages, in eight bits, or shared by the batch."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.mosaic.aux_inputs import outer_index
from pallas_attn.backends.mosaic.refs import Ref, divide, span
from pallas_attn.core.arrays import Index, Shape, per_query
from pallas_attn.core.problem import Problem
from pallas_attn.core.storage import Storage

EIGHT_BITS = (jnp.int8, jnp.float8_e4m3fn, jnp.float8_e5m2)  # Those that the cards convert in few instructions.
LEAST_PAGE = 16


def in_place(problem: Problem) -> Problem:
    """Turns the caches' scales into operands, and gathers any cache that the kernels cannot read as it is."""
    lengths = problem.operands.key_lengths

    def prepare(array: Array, storage: Storage) -> tuple[Array, Storage, Array | None]:
        scales, is_float32 = storage.scales, problem.query.dtype == jnp.float32
        has_known_dtype = not is_float32 and (scales is None or array.dtype in EIGHT_BITS)
        granule = 32 if array.shape[-1] <= 256 else 64  # Wide values are read in halves.
        if not (has_known_dtype and array.shape[-1] % granule == 0 and storage.page % LEAST_PAGE == 0):
            return storage.expand(array, lengths).astype(problem.query.dtype), Storage(), None
        by_key_head = None if scales is None else per_query(scales[..., 0]).mT
        return array, dataclasses.replace(storage, scales=None), by_key_head

    key, key_storage, key_scales = prepare(problem.key, problem.key_storage)
    value, value_storage, value_scales = prepare(problem.value, problem.value_storage)
    problem = dataclasses.replace(problem, key=key, value=value, key_storage=key_storage, value_storage=value_storage)
    return problem.with_operands(key_scales=key_scales, value_scales=value_scales)


def piece_size(storage: Storage, tokens: int) -> int:
    """So many tokens of a tile lie together."""
    return math.gcd(storage.page, tokens)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source:
    """A tensor in global memory."""

    ref: Ref  # [rows, tokens, ...], where the rows are its own batch axes, flattened.
    table: Ref | None  # [rows, N], if it is paged.
    storage: Storage
    own_batch: Shape
    batch: Shape  # The problem's.

    def each_piece(self, tile: Ref, body: Callable[[Index, Ref], None]) -> None:
        """Calls `body(first row, piece)` for each run of a tile's rows that one copy can fill."""
        tokens = tile.shape[0]
        if (size := piece_size(self.storage, tokens)) == tokens:
            return body(0, tile)
        each = pl.loop(jnp.int32(0), jnp.int32(tokens // size))
        return each(lambda i: body(i * size, tile.at[span(i * size, size)]))

    def locate(self, batch: Array, token: Index) -> tuple[Index, Index]:
        """Where a token of a batch index lies along the first two axes of `ref`."""
        row = outer_index((*self.own_batch, 1), self.batch, batch, 0)
        if self.table is None or self.storage.table is None:
            return row, token
        entry, within = divide(token, self.storage.page)
        table_row = outer_index((*self.storage.table.shape[:-1], 1), self.batch, batch, 0)
        page = self.table[table_row, jnp.minimum(entry, self.table.shape[1] - 1)]
        return row, page * self.storage.page + within


def convert(raw: Ref, tile: Ref, *, from_hopper_on: bool = True) -> None:
    """Widens an 8-bit tile in shared memory into another, 32 numbers of each thread at a time."""
    tokens, size = tile.shape
    width = math.gcd(size, 128)
    height = min(tokens, 4096 // width)
    tiling = plgpu.Tiling(((32, 32), (8, 32), (8,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
    for row in range(0, tokens, height):
        for column in range(0, size, width):
            window = slice(row, row + height), slice(column, column + width)
            x = plgpu.load(raw.at[window], layout=layout)
            if x.dtype == jnp.int8 and not (from_hopper_on and tile.dtype == jnp.bfloat16):
                x = _integers_as_floats(x)
            elif x.dtype != jnp.int8 and not from_hopper_on:
                x = _float8_by_its_bits(x)
            elif x.dtype != jnp.int8 and tile.dtype == jnp.bfloat16:  # The card converts only to float16.
                x = x.astype(jnp.float16).astype(jnp.float32)
            tile[window] = x.astype(tile.dtype)


def _integers_as_floats(x: Array) -> Array:
    """The card's own conversion runs at an eighth of the rate. Near 1.5 * 2**23, a float's bits count in ones."""
    return lax.bitcast_convert_type(x.astype(jnp.int32) + 0x4B400000, jnp.float32) - 1.5 * 2**23


def _float8_by_its_bits(x: Array) -> Array:
    """Moves its exponent and mantissa into a float16's, which takes the subnormals along, and corrects the bias."""
    bits, info = lax.bitcast_convert_type(x, jnp.int8).astype(jnp.int32), jnp.finfo(x.dtype)
    moved = (bits << 10 - info.nmant) & (0x8000 | 0x7F << 10 - info.nmant)
    wide = lax.bitcast_convert_type(moved.astype(jnp.int16), jnp.float16).astype(jnp.float32)
    return wide if x.dtype == jnp.float8_e5m2 else jnp.where(bits & 0x7F == 0x7F, jnp.nan, wide * 2**8)
