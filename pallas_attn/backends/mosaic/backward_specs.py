"""Lays out one backward launch: its tiles, its schedule and its outputs."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from pallas_attn.algorithm.block_sparsity import TileGrid
from pallas_attn.algorithm.relative_bias import RelativeTiles, Strip
from pallas_attn.backends.mosaic import bundles
from pallas_attn.backends.mosaic.architecture import Architecture, Kernel, first_that_fits
from pallas_attn.backends.mosaic.aux_inputs import AuxInputs, AuxTree
from pallas_attn.backends.mosaic.float16 import BackwardInputs
from pallas_attn.backends.mosaic.outputs import BackwardOutputs, OutputSpec, Sums, flat_shape
from pallas_attn.backends.mosaic.padding import paddings, unpad, widen
from pallas_attn.backends.mosaic.schedule import Schedule
from pallas_attn.backends.mosaic.spec import BackwardSpec, LaunchSpec, Pass, Tensors
from pallas_attn.core.arrays import Shape, is_dense, map_present, round_up
from pallas_attn.core.operands import Operands
from pallas_attn.core.problem import Problem
from pallas_attn.core.target import Target

NAMES = {
    Pass.FUSED: "backward",
    Pass.DK | Pass.DV: "d_key_value",
    Pass.DK: "d_key",
    Pass.DV: "d_value",
    Pass.DQ: "d_query",
    Pass.D_BIAS: "d_bias",
}


def is_by_query(x: ShapeDtypeStruct) -> bool:
    return x.shape[-2] > 1 and x.shape[-1] == 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backward:
    """A backward pass, as its launches need it."""

    architecture: Architecture
    given: Problem  # Its tensors have the shapes and the dtype of the gradients.
    inputs: BackwardInputs
    wanted: Operands[ShapeDtypeStruct]
    is_final: bool  # Nothing will be added to the operands' gradients, so they may be rounded.
    target: Target

    @property
    def problem(self) -> Problem:
        return self.inputs.problem

    def launch_for(self, computes: Pass) -> tuple[BackwardSpec, Kernel]:
        build = functools.partial(self.architecture.backward_kernel, target=self.target)
        return first_that_fits(self._candidates(computes), build)

    def _candidates(self, computes: Pass) -> Iterator[BackwardSpec]:
        (problem, d_out, stats, gains), layout = self.inputs, self.architecture.LAYOUT
        if computes is Pass.DV:  # It needs no dP.
            stats = stats._replace(delta=None)  # type: ignore[arg-type]
        choices = problem.settings.tuning.backward.override(self.architecture.backward_tiles(problem, computes))
        for (rows, columns), unpadded in itertools.product(choices, paddings(problem, self.given, layout)):
            by_query, by_key = Tensors(problem.query, d_out), Tensors(problem.key, problem.value)
            if unpadded:
                by_query, by_key = (
                    jax.tree.map(unpad, x, Tensors(self.given.key, self.given.value)) for x in (by_query, by_key)
                )
            resident, streamed = (by_key, by_query) if computes.keys_are_rows else (by_query, by_key)
            transposed, granule = computes.keys_are_rows, math.gcd(layout.rows, columns)
            grid = TileGrid(
                queries=problem.queries, keys=problem.keys, rows=rows, columns=columns, transposed=transposed
            )
            strip = Strip.of(problem, rows=rows, columns=columns, granule=granule, transposed=transposed)
            relative = strip.build(problem.operands.table, problem.operands.offset) if strip else None
            aux = AuxInputs(AuxTree(problem.operands.tiled.replace(sinks=None), relative, stats, gains), grid, layout)
            heads_per_tile = self._heads_per_tile(grid)
            outputs = self._outputs(computes, aux, strip, heads_per_tile, unpadded)
            for members, schedule in self._schedules(computes, aux, outputs, problem.heads // heads_per_tile):
                yield LaunchSpec(
                    name=f"attention_{NAMES[computes]}",
                    computes=computes,
                    problem=problem,
                    aux=aux,
                    strip=strip,
                    resident=Tensors(resident.k_or_q, None) if computes is Pass.DV else resident,
                    streamed=streamed,
                    schedule=schedule,
                    outputs=outputs,
                    heads_per_tile=heads_per_tile,
                    unpadded=unpadded,
                    members=members,
                    key_splits=grid.shape[1] if computes is Pass.D_BIAS else 1,
                )

    def _schedules(
        self, computes: Pass, aux: AuxInputs, outputs: BackwardOutputs[OutputSpec], heads: int
    ) -> Iterator[tuple[int, Schedule]]:
        """One for each size of bundle."""
        problem, cores, (row_tiles, column_tiles) = self.problem, self.target.cores, aux.grid.shape
        outers = [x.outer for x in jax.tree.leaves((outputs.dense, outputs.d_strip))]
        if computes is Pass.D_BIAS:
            yield 1, Schedule(batch_size=1, heads=math.prod(*outers), row_tiles=row_tiles * column_tiles, cores=cores)
            return
        most = min(2 * aux.layout.bundle_width // computes.accumulator_width(problem), 2)  # Four spill at any size.
        asked, work_tiles = problem.settings.tuning.backward.bundle, math.prod(problem.batch) * heads * row_tiles
        schedule = functools.partial(
            Schedule.of, problem, aux, heads=heads, row_tiles=row_tiles, cores=cores, accumulated=outers
        )
        for n in bundles.sizes(problem, aux, most=most, asked=asked, work_tiles=work_tiles, cores=cores):
            yield n, schedule(members=n)

    def _heads_per_tile(self, grid: TileGrid) -> int:
        """A block sums dK and dV over a whole group, unless that would leave too few work tiles to fill the chip."""
        problem, group = self.problem, self.problem.group
        if not grid.transposed or problem.settings.reproducible:
            return group if grid.transposed else 1
        work_tiles = math.prod(problem.batch) * problem.key.shape[-2] * grid.shape[0]
        splits = problem.settings.tuning.backward.splits or -(-2 * self.target.cores // work_tiles)
        if splits > 1 and problem.queries >= 2048 and not problem.settings.tuning.backward.splits:
            return 1  # Blocks then share one head's Q, dO and dQ in L2, and long rows repay the extra sums.
        return max(n for n in range(1, max(group // splits, 1) + 1) if group % n == 0)

    def _wanted_from(self, computes: Pass) -> Operands[ShapeDtypeStruct]:
        """Those that a launch makes from its dS. It can sum only along its columns."""
        if computes is Pass.D_BIAS:
            return self.wanted
        wanted = self.wanted.replace(scale=None)  # That one comes from dQ.
        return wanted.where(lambda x, _: computes is Pass.DQ if is_by_query(x) else Pass.DK in computes)

    def _outputs(
        self, computes: Pass, aux: AuxInputs, strip: Strip | None, heads_per_tile: int, unpadded: bool
    ) -> BackwardOutputs[OutputSpec]:
        problem, wanted, grid = self.problem, self._wanted_from(computes), aux.grid

        def tensor(given: Array, multiple: int, *, accumulated: bool, scaled: bool = True) -> OutputSpec:
            like = unpad(widen(given), given) if unpadded else widen(given)
            scaled = scaled and not accumulated
            shape = flat_shape(like.shape, 1 if unpadded else multiple)
            dtype = self.given.query.dtype if scaled else jnp.float32
            return OutputSpec(shape=shape, dtype=dtype, accumulated=accumulated, scaled=scaled, unpadded=unpadded)

        def in_place(outer: Shape, *shape: int) -> OutputSpec:
            return OutputSpec(shape=(math.prod(outer), *shape), dtype=jnp.float32, accumulated=True, outer=outer)

        dk, dv = (
            tensor(x, aux.row_multiple, accumulated=heads_per_tile < problem.group)
            for x in (self.given.key, self.given.value)
        )
        is_wide = self.wanted.scale is not None or problem.settings.keys_are_split
        if computes is Pass.FUSED:  # With one tile of keys, each tile of dQ is complete at once.
            accumulated = grid.shape[0] > 1 or is_wide
            dq = tensor(self.given.query, aux.column_multiple, accumulated=accumulated)
        else:
            dq = tensor(self.given.query, aux.row_multiple, accumulated=False, scaled=not is_wide)

        def dense(gradient: ShapeDtypeStruct, operand: Array) -> OutputSpec:
            outer, (rows, columns) = gradient.shape[:-2], grid.extent
            # A store that starts past an array only one panel wide lands inside it. Adding zeros there does no harm.
            multiple = grid.columns if computes is Pass.D_BIAS else max(aux.column_multiple, 32)
            spec = in_place(outer, round_up(rows, aux.row_multiple), round_up(columns, multiple))
            if computes is not Pass.D_BIAS:
                return spec
            return dataclasses.replace(spec, accumulated=False, dtype=operand.dtype if self.is_final else jnp.float32)

        by_row = OutputSpec(
            shape=(math.prod(problem.batch), problem.heads, grid.shape[0] * grid.rows), dtype=jnp.float32
        )
        d_strip = ends = None
        if strip and wanted.table:
            *outer, height, width = strip.gradient_shape(wanted.table.shape, problem.operands.offset)
            d_strip = in_place(tuple(outer), grid.shape[0] if problem.settings.reproducible else 1, height, width)
            ends = RelativeTiles[OutputSpec | None](strip=None, before=by_row, after=by_row)
        return BackwardOutputs(
            dk=dk if Pass.DK in computes else None,
            dv=dv if Pass.DV in computes else None,
            dq=dq if Pass.DQ in computes else None,
            dense=map_present(dense, wanted.tiled.where(lambda x, _: is_dense(x)), problem.operands),
            d_strip=d_strip,
            sums=Sums(wanted.tiled.map(lambda x, _: None if is_dense(x) else by_row), ends),
        )
