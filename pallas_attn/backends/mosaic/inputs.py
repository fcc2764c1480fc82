"""A kernel's inputs in global memory, and where a tile finds its part of each."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_attn.algorithm import block_sparsity
from pallas_attn.algorithm.block_sparsity import BlockMask, TileIterator
from pallas_attn.backends.mosaic import bundles
from pallas_attn.backends.mosaic.aux_inputs import AuxKind, AuxSpec, outer_index
from pallas_attn.backends.mosaic.caches import Source
from pallas_attn.backends.mosaic.outputs import flat_shape
from pallas_attn.backends.mosaic.refs import Ref, divide
from pallas_attn.backends.mosaic.schedule import WorkTile
from pallas_attn.backends.mosaic.spec import Pass, Spec, Tensors, TileInfo
from pallas_attn.core.arrays import Index, Shape, pad_axes
from pallas_attn.core.storage import Storage


class InputTree[T](NamedTuple):
    resident: Tensors[T]
    streamed: Tensors[T]
    tables: Tensors[T | None]  # Of the streamed tensors, if they are paged.
    aux: list[T]
    records: T  # Those of the block mask: [outer, row tiles, record].
    sharers: T | None  # For a bias's gradient: the heads, counted through the batch, that share each of its own.
    order: T | None  # The row tiles from the shortest to the longest, where that is not known while tracing.


def for_work_tiles(spec: Spec, block_mask: BlockMask) -> BlockMask:
    """The block mask with a row for each work tile, and a column for each of its possible steps."""
    if spec.computes is Pass.D_BIAS:
        return jax.tree.map(lambda x: _by_sharer(spec, x.reshape(*x.shape[:-2], -1))[None], block_mask)
    return block_mask if spec.members == 1 else bundles.block_mask(block_mask, spec.problem.batch, spec.members)


def _by_sharer(spec: Spec, x: Array) -> Array:
    """`[*b, h, n]` as `[the gradient's own heads, n, the heads that share each]`."""
    (output,), heads = jax.tree.leaves(spec.outputs), (*spec.problem.batch, spec.problem.heads)
    shared = [axis for axis, size in enumerate(output.outer) if size == 1]
    x = jnp.moveaxis(jnp.broadcast_to(x, (*heads, x.shape[-1])), shared, range(-len(shared), 0))
    return x.reshape(math.prod(output.outer), -1, math.prod(heads) // math.prod(output.outer))


def arrays_for(spec: Spec, block_mask: BlockMask) -> InputTree[Array]:
    records, schedule, order = block_sparsity.records(block_mask), spec.schedule, None
    records = records.reshape(-1, *records.shape[-2:])
    rules = spec.aux.tree.operands.where(lambda _, declaration: declaration.hides).leaves()
    is_uneven = any(rule.kind in (AuxKind.ROWS, AuxKind.BITS) for rule in rules)
    sharers = None
    if spec.computes is Pass.D_BIAS:
        heads = (*spec.problem.batch, spec.problem.heads)
        sharers = _by_sharer(spec, jnp.arange(math.prod(heads), dtype=jnp.int32).reshape(*heads, 1))[:, 0]
    elif is_uneven and schedule.row_tiles >= 8 and schedule.work_ids > schedule.cores:
        order = jnp.argsort(records[..., block_sparsity.STEPS], dtype=jnp.int32)

    def flat(x: Array, multiple: int, is_paged: bool = False) -> Array:
        x = pad_axes(x.reshape(flat_shape(x.shape, 1)), {1: 1 if spec.unpadded or is_paged else multiple})
        return x if spec.layout.staged else x.reshape(*x.shape[:2], -1)  # cp.async tiles only the last two axes.

    tables: Tensors[Array | None] = Tensors._make(storage.table for storage in spec.storages)
    return InputTree(
        resident=jax.tree.map(lambda x: flat(x, spec.aux.row_multiple), spec.resident),
        streamed=Tensors._make(
            flat(x, spec.aux.column_multiple, table is not None) for x, table in zip(spec.streamed, tables, strict=True)
        ),
        tables=jax.tree.map(lambda table: table.reshape(-1, table.shape[-1]), tables),
        aux=spec.aux.arrays(),
        records=records,
        sharers=sharers,
        order=order,
    )


@dataclasses.dataclass(frozen=True)
class Inputs:
    spec: Spec
    refs: InputTree[Ref]
    records_outer: Shape  # The axes `[*b, h]` of the block mask.

    @property
    def resident(self) -> Tensors[Source]:
        batch = self.spec.problem.batch
        return jax.tree.map(
            lambda ref: Source(ref=ref, table=None, storage=Storage(), own_batch=batch, batch=batch),
            self.refs.resident,
        )

    @property
    def streamed(self) -> Tensors[Source]:
        each = zip(self.refs.streamed, self.refs.tables, self.spec.storages, self.spec.streamed, strict=True)
        return Tensors._make(
            Source(ref=ref, table=table, storage=storage, own_batch=array.shape[:-3], batch=self.spec.problem.batch)
            for ref, table, storage, array in each
        )

    def head_tile(self, work: WorkTile, n: Index) -> tuple[TileInfo, TileIterator]:
        """The `n`th head tile of a work tile, and its column tiles."""
        spec, first_head = self.spec, work.head * self.spec.heads_per_tile

        def outer(head: Array) -> Index:
            is_regrouped = spec.members > 1 or spec.computes is Pass.D_BIAS
            batch_shape = (spec.schedule.batch_size,) if is_regrouped else spec.problem.batch
            return outer_index(self.records_outer, batch_shape, work.batch, head)

        if self.refs.order is not None:
            row_tile = self.refs.order[outer(first_head), spec.schedule.row_tiles - 1 - work.rank]
        else:  # Under causality the last queries and the first keys have the most to do.
            row_tile = work.rank if spec.grid.transposed else spec.schedule.row_tiles - 1 - work.rank
        record = self.refs.records.at[outer(first_head + n), row_tile]
        tiles = TileIterator.of(lambda i: record[i], record.shape[0])
        info = TileInfo(
            steps=tiles.steps, masked_steps=tiles.masked_steps, batch=work.batch, head=first_head + n, row_tile=row_tile
        )
        return info, tiles

    def member(self, info: TileInfo, n: Index) -> TileInfo:
        """The head tile of a bundle's `n`th member. A short bundle repeats its last."""
        if self.spec.members == 1:
            return info
        return info._replace(
            batch=jnp.minimum(info.batch * self.spec.members + n, math.prod(self.spec.problem.batch) - 1)
        )

    def sharer(self, info: TileInfo, n: Index) -> TileInfo:
        """For a bias's gradient: the head tile of the `n`th head that shares a work tile."""
        assert self.refs.sharers is not None
        batch, head = divide(self.refs.sharers[info.head, n], self.spec.problem.heads)
        return info._replace(batch=batch, head=head)

    def _locate(self, aux: AuxSpec, info: TileInfo) -> tuple[Ref, Index]:
        array = self.refs.aux[self.spec.aux.specs.index(aux)]
        head = self.spec.head_among(aux.outer[-1], info) if 1 < aux.outer[-1] < self.spec.problem.heads else info.head
        return array, outer_index(aux.outer, self.spec.problem.batch, info.batch, head)

    def scalar(self, aux: AuxSpec, info: TileInfo) -> Array:
        """As a word, still to be decoded."""
        array, index = self._locate(aux, info)
        return array[index]

    def window(self, aux: AuxSpec, info: TileInfo, column: Index) -> Ref:
        """The part of an operand that a tile needs."""
        spec, (array, index), row = self.spec, self._locate(aux, info), self.spec.first_row(info)
        if spec.strip and aux.kind is AuxKind.STRIP:
            offset = spec.aux.tree.operands.offset
            shift = 0 if offset is None else self.scalar(offset, info) * (-1 if spec.grid.transposed else 1)
            return array.at[index, *spec.aux.window(aux, 0, spec.strip.start(row, column, shift))]
        return array.at[index, *spec.aux.window(aux, row, column)]
