"""Divides the gradients among backward kernels, launches them and finishes their results."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_attn import dropout, plan
from pallas_attn.backends.hopper import backward_kernel, memory, tiling
from pallas_attn.backends.hopper.backward_kernel import Outputs, Scratch, Sums
from pallas_attn.backends.hopper.feed import Feed, Inputs
from pallas_attn.backends.hopper.memory import ROWS, Ring
from pallas_attn.backends.hopper.pipeline import Pipeline, Tensor, flat_like
from pallas_attn.backends.hopper.worker import launch
from pallas_attn.problem import Gradients, Problem, Shape, Upstream, Wanted, query_gradients, round_up, sum_to
from pallas_attn.relative import Relative, Strip
from pallas_attn.scores import scale_of
from pallas_attn.target import Target


def run(problem: Problem, upstream: Upstream, d_out: Array, wanted: Wanted, target: Target) -> Gradients:
    def make(*tensors: str) -> _Pass:
        return _Pass(problem, upstream, d_out, wanted if "key" in tensors else Wanted(scale=wanted.scale), target, tensors)

    if tiling.prefers_one_pass(problem) and (whole := make("key", "value", "query")).fits():
        return Gradients(**whole.run())
    # A warpgroup has registers for dK and dV together only at the smaller head sizes.
    together = problem.key.shape[-1] + problem.value.shape[-1] <= 256
    parts = [("key", "value")] if together else [("key",), ("value",)]
    return Gradients(**{name: x for part in (*parts, ("query",)) for name, x in make(*part).run().items()})


@dataclasses.dataclass(frozen=True)
class _Pass:
    """One launch. The gradients of the biases come with that of the key."""

    problem: Problem
    upstream: Upstream
    d_out: Array
    wanted: Wanted
    target: Target
    tensors: tuple[str, ...]

    @property
    def transposed(self) -> bool:
        return self.tensors != ("query",)

    @property
    def fused(self) -> bool:
        return self.transposed and "query" in self.tensors

    @property
    def stores_query(self) -> bool:
        """With one tile of keys a fused pass has each tile of dQ complete, and stores it in its final form."""
        return self.problem.keys <= 2 * ROWS and not self.wanted.scale

    @property
    def bias_shapes(self) -> list[Shape]:
        return [self.wanted.shape_for(self.problem, self.problem.operands.biases[i]) for i in self.wanted.biases]

    def _strip_shape(self, strip: Strip | None) -> Shape | None:
        if strip is None or not self.wanted.table:
            return None
        return strip.gradient_shape(self.wanted.shape_for(self.problem, self.problem.table), self.problem.operands.offset)

    def _outer(self, strip: Strip | None) -> Outputs:
        """The axes `[*b, h]` of the gradients that are added tile by tile."""
        shape = self._strip_shape(strip)
        return Outputs(biases=tuple(s[:-2] for s in self.bias_shapes if s[-2] > 1), strip=shape and shape[:-2])

    def fits(self) -> bool:
        return any(map(tiling.fits, self._candidates()))

    def _candidates(self) -> Iterator[tuple[Pipeline, Scratch]]:
        problem, tuning = self.problem, self.problem.settings.tuning.backward
        size, dtype = problem.key.shape[-1], problem.key.dtype
        for rows, columns in tiling.backward_tiles(problem, self.wanted, self.tensors):
            grid = plan.Grid(problem.queries, problem.keys, rows, columns, self.transposed)
            strip = Strip.of(problem, rows, columns, ROWS, self.transposed)
            relative = strip and strip.build(problem.table, problem.operands.offset)
            upstream = self.upstream._replace(delta=None) if self.tensors == ("value",) else self.upstream
            feed = Feed(Inputs(dataclasses.replace(problem.operands, sinks=None), relative, upstream), grid)
            heads_per_item = tiling.heads_per_item(problem, grid, self.target)
            outer = self._outer(strip)
            added = [shape for shape in (*outer.biases, outer.strip) if shape]
            schedule = tiling.schedule(
                feed, problem, problem.heads // heads_per_item, grid.shape[0], problem.group // heads_per_item, self.target, added
            )
            # wgmma wants one swizzle for both factors, and with 64 queries each warpgroup takes half of K's columns.
            swizzle = memory.swizzle_for(size // 2 if self.fused and columns == ROWS else size, dtype)
            value_swizzle = memory.swizzle_for(problem.value.shape[-1], dtype)
            by_query = Tensor(problem.query, swizzle), Tensor(self.d_out, value_swizzle)
            by_key = Tensor(problem.key, swizzle, clean=True), Tensor(problem.value, value_swizzle, clean=True)
            resident, streamed = (by_key, by_query) if self.transposed else (by_query, by_key)
            is_wide = heads_per_item < problem.group if self.transposed else self.wanted.scale
            sizes = [getattr(problem, name).shape[-1] for name in self.tensors[:2]]
            wide_sizes, narrow_sizes = sizes * is_wide + [columns] * bool(added), sizes * (not is_wide)
            (narrow_sizes if self.stores_query else wide_sizes).extend([size * columns // 128] * self.fused)
            for depths, width in tiling.buffering(tuning, max(sizes), dtype, in_place=not self.fused and sizes == [size]):
                pipeline = Pipeline(
                    problem, grid, feed, strip, resident[: 1 if self.tensors == ("value",) else 2], streamed, depths,
                    schedule, heads_per_item,
                )
                exchange = memory.tiles((depths.resident, rows, columns), dtype, swizzle)
                yield pipeline, Scratch(
                    memory.outbox(rows // ROWS, width, math.gcd(*narrow_sizes), dtype) if width and narrow_sizes else None,
                    memory.outbox(rows // ROWS, min(max(wide_sizes), max(width, 32), 64), math.gcd(*wide_sizes), jnp.float32) if wide_sizes else None,
                    Ring.allocate(exchange, depths.resident, writes=2, readers=2) if self.fused else None,
                )

    def _outputs(self, pipeline: Pipeline, outer: Outputs) -> Outputs:
        problem, wanted, grid = self.problem, self.wanted, pipeline.grid

        def zeros(*shape: int) -> Array:
            return jnp.zeros(shape, jnp.float32)

        def by_key(name: str) -> Any:
            like = flat_like(getattr(problem, name))
            return None if name not in self.tensors else like if pipeline.heads_per_item == problem.group else zeros(*like.shape)

        if not self.transposed:
            return Outputs(rows=flat_like(problem.query, jnp.float32 if wanted.scale else None))
        sums = jax.ShapeDtypeStruct((pipeline.schedule.rows, problem.heads, grid.shape[0] * grid.rows), jnp.float32)
        needed = any(shape[-2] == 1 for shape in self.bias_shapes), wanted.slopes, wanted.table, wanted.table
        d_query = flat_like(problem.query)
        if pipeline.has_partial_tiles or not self.stores_query:  # Hidden tiles are never written.
            d_query = jnp.zeros(d_query.shape, d_query.dtype if self.stores_query else jnp.float32)
        copies = grid.shape[0] if problem.settings.reproducible else 1
        strip = self._strip_shape(pipeline.strip)
        return Outputs(
            rows=by_key("key"),
            values=by_key("value"),
            columns=d_query if self.fused else None,
            biases=tuple(zeros(math.prod(s), round_up(problem.keys, 8), round_up(problem.queries, 32)) for s in outer.biases),
            strip=strip and zeros(math.prod(outer.strip), copies, *strip[-2:]),
            sums=Sums(*(sums if is_needed else None for is_needed in needed)),
        )

    def run(self) -> dict[str, Any]:
        """The fields of `Gradients` that this pass computes."""
        problem = self.problem
        pipeline, scratch = tiling.first_that_fits(self._candidates())
        kinds, outer = plan.classify(problem, pipeline.grid, pipeline.strip), self._outer(pipeline.strip)
        name = "attention_backward" if self.fused else "attention_d_" + "_".join(self.tensors)
        outputs = launch(name, pipeline, kinds, backward_kernel.Kernel(outer).compute, self._outputs(pipeline, outer), scratch)

        def restore(x: Array, like: Array, factor: Any = None) -> Array:
            x = x[:, : like.shape[-3]].reshape(like.shape)
            return x if factor is None or x.dtype == like.dtype else (x * factor).astype(like.dtype)

        results: dict[str, Any] = {}
        if "query" in self.tensors:
            results["query"] = restore(outputs.columns if self.fused else outputs.rows, problem.query)
            if results["query"].dtype == jnp.float32:
                results["query"], results["scale"] = query_gradients(problem, self.wanted, results["query"])
        if "value" in self.tensors:
            results["value"] = restore(outputs.values, problem.value, dropout.gain(problem.settings.dropout_rate))
        if "key" in self.tensors:
            results["key"] = restore(outputs.rows, problem.key, scale_of(problem.operands, problem.settings))
            results |= self._bias_gradients(outputs, pipeline.strip)
        return results

    def _bias_gradients(self, outputs: Outputs, strip: Strip | None) -> dict[str, Any]:
        problem, wanted = self.problem, self.wanted
        sums = jax.tree.map(lambda x: x[..., : problem.keys].reshape(*problem.batch, problem.heads, 1, -1), outputs.sums)
        tiles = (x[:, : problem.keys, : problem.queries].swapaxes(1, 2) for x in outputs.biases)
        biases = (next(tiles).reshape(shape) if shape[-2] > 1 else sum_to(sums.plain, shape) for shape in self.bias_shapes)
        results = {"biases": tuple(biases)}
        if wanted.slopes:
            results["slopes"] = -sum_to(sums.by_distance, wanted.shape_for(problem, problem.operands.slopes))
        if strip and wanted.table:
            gradient = Relative(outputs.strip.sum(1).reshape(self._strip_shape(strip)), sums.before, sums.after)
            results["table"] = strip.fold(gradient, wanted.shape_for(problem, problem.table), problem.operands.offset)
        return results
