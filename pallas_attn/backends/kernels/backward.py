"""Divides the gradients among backward launches and finishes their results.

With keys as rows, the transposed weights and score gradients feed dV and dK straight from registers,
and one pass of five matmuls gives everything:

    Sᵀ = K·Qᵀ    dPᵀ = V·dOᵀ    dV += Pᵀ·dO    dK += dSᵀ·Q    dQ += dS·K

dQ crosses blocks, so it is added up in float32 in global memory, in no fixed order. A pass can also
leave gradients out, and with queries as rows the same kernel gives dQ without any such sums.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_attn import dropout, plan
from pallas_attn.backends.kernels.feed import Feed, Inputs
from pallas_attn.backends.kernels.schedule import Schedule
from pallas_attn.backends.kernels.step import BackwardOutputs, Sums
from pallas_attn.backends.kernels.tiles import ROWS
from pallas_attn.backends.kernels.work import (
    Architecture,
    Kernel,
    Output,
    Work,
    first_that_fits,
    flat_shape,
    has_partial_tiles,
    launch,
    required,
)
from pallas_attn.problem import Gradients, Problem, Shape, Upstream, Wanted, query_gradients, round_up, sum_to
from pallas_attn.relative import Relative, Strip
from pallas_attn.scores import scale_of
from pallas_attn.target import Target


def run(
    architecture: Architecture, problem: Problem, upstream: Upstream, d_out: Array, wanted: Wanted, target: Target
) -> Gradients:
    def for_gradients(*tensors: str) -> _Pass:
        its_own = wanted if "key" in tensors else Wanted(scale=wanted.scale, mapped_axes=wanted.mapped_axes)
        return _Pass(architecture, problem, upstream, d_out, its_own, target, tensors)

    # A warpgroup has registers for dK and dV together only at the smaller head sizes.
    together = problem.key.shape[-1] + problem.value.shape[-1] <= 256
    if together and not problem.settings.reproducible and _prefers_one_pass(problem):
        whole = for_gradients("key", "value", "query")
        if found := whole.choose():
            return Gradients(**whole.run(*found))
    parts = [("key", "value"), ("query",)] if together else [("key",), ("value",), ("query",)]
    results: dict[str, Any] = {}
    for part in (for_gradients(*tensors) for tensors in parts):
        results |= part.run(*required(part.choose()))
    return Gradients(**results)


def _prefers_one_pass(problem: Problem) -> bool:
    """With a few tiles of keys, clearing and rounding a float32 dQ takes longer than two more small matmuls."""
    is_short = 2 * ROWS < problem.keys <= 512 and problem.key.shape[-1] <= 64 and not problem.settings.dropout_rate
    return not is_short if (fused := problem.settings.tuning.backward.fused) is None else fused


@dataclasses.dataclass(frozen=True)
class _Pass:
    """One launch. The gradients of the biases come with that of the key."""

    architecture: Architecture
    problem: Problem
    upstream: Upstream
    d_out: Array
    wanted: Wanted
    target: Target
    tensors: tuple[str, ...]

    @property
    def fused(self) -> bool:
        return len(self.tensors) == 3

    @property
    def bias_shapes(self) -> list[Shape]:
        return [self.wanted.shape_for(self.problem, self.problem.operands.biases[i]) for i in self.wanted.biases]

    def choose(self) -> tuple[Work, Kernel] | None:
        return first_that_fits(self._candidates(), lambda work: self.architecture.backward_kernel(work, self.target))

    def _candidates(self) -> Iterator[Work]:
        problem, transposed = self.problem, self.tensors != ("query",)
        by_query, by_key = (problem.query, self.d_out), (problem.key, problem.value)
        resident, streamed = (by_key, by_query) if transposed else (by_query, by_key)
        values_only = self.tensors == ("value",)
        upstream = self.upstream._replace(delta=None) if values_only else self.upstream
        choices = self.architecture.backward_tiles(problem, self.wanted, self.tensors)
        for rows, columns in problem.settings.tuning.backward.override(choices):
            grid = plan.Grid(problem.queries, problem.keys, rows, columns, transposed)
            strip = Strip.of(problem, rows, columns, math.gcd(ROWS, columns), transposed)
            relative = strip.build(problem.table, problem.operands.offset) if strip else None
            inputs = Inputs(dataclasses.replace(problem.operands, sinks=None), relative, upstream)
            feed, heads = Feed(inputs, grid, self.architecture.CLIPS), self._heads_per_item(grid)
            outputs = self._outputs(feed, strip, heads)
            added = [x.outer for x in (*outputs.biases, outputs.strip) if x]
            yield Work(
                "attention_backward" if self.fused else "attention_d_" + "_".join(self.tensors),
                problem, grid, feed, strip, resident[:1] if values_only else resident, streamed,
                Schedule.of(problem, feed, heads, grid.shape[0], self.target.cores, added), outputs, heads,
            )  # fmt: skip

    def _heads_per_item(self, grid: plan.Grid) -> int:
        """A block sums dK and dV over a whole group, unless that would leave too few items to fill the chip."""
        problem, group = self.problem, self.problem.group
        if not grid.transposed or problem.settings.reproducible:
            return group if grid.transposed else 1
        items = math.prod(problem.batch) * problem.key.shape[-2] * grid.shape[0]
        splits = problem.settings.tuning.backward.splits or -(-2 * self.target.cores // items)
        if splits > 1 and problem.queries >= 2048 and not problem.settings.tuning.backward.splits:
            return 1  # Blocks then share one head's Q, dO and dQ in L2, and long rows repay the extra sums.
        return max(n for n in range(1, max(group // splits, 1) + 1) if group % n == 0)

    def _outputs(self, feed: Feed, strip: Strip | None, heads_per_item: int) -> BackwardOutputs:
        problem, wanted, grid, (rows, columns) = self.problem, self.wanted, feed.grid, feed.multiples

        def tensor(name: str, multiple: int, is_wide: bool, zeroed: bool) -> Output | None:
            like = getattr(problem, name)
            dtype = jnp.float32 if is_wide else like.dtype
            return Output(flat_shape(like.shape, multiple), dtype, zeroed) if name in self.tensors else None

        def added(outer: Shape, *shape: int) -> Output:
            return Output((math.prod(outer), *shape), jnp.float32, zeroed=True, outer=outer)

        if not grid.transposed:
            return BackwardOutputs(rows=tensor("query", rows, wanted.scale, zeroed=False))
        is_split = heads_per_item < problem.group
        # With one tile of keys, each tile of dQ is complete at once, and is stored in its final form.
        adds_query = grid.shape[0] > 1 or wanted.scale
        dense = round_up(problem.keys, rows), round_up(problem.queries, max(columns, 32))
        sums = Output((math.prod(problem.batch), problem.heads, grid.shape[0] * grid.rows), jnp.float32)
        needed = any(shape[-2] == 1 for shape in self.bias_shapes), wanted.slopes, wanted.table, wanted.table
        d_strip = None
        if strip and wanted.table:
            *outer, height, width = strip.gradient_shape(
                wanted.shape_for(problem, problem.table), problem.operands.offset
            )
            d_strip = added(tuple(outer), grid.shape[0] if problem.settings.reproducible else 1, height, width)
        return BackwardOutputs(
            rows=tensor("key", rows, is_split, zeroed=is_split),
            values=tensor("value", rows, is_split, zeroed=is_split),
            columns=tensor("query", columns, adds_query, zeroed=adds_query or has_partial_tiles(problem, feed)),
            biases=tuple(added(shape[:-2], *dense) for shape in self.bias_shapes if shape[-2] > 1),
            strip=d_strip,
            sums=Sums(*(sums if is_needed else None for is_needed in needed)),
        )

    def run(self, work: Work, kernel: Kernel) -> dict[str, Any]:
        """The fields of `Gradients` that this pass computes."""
        problem, results = self.problem, dict[str, Any]()
        outputs = launch(work, kernel, plan.classify(problem, work.grid, work.strip))

        def restore(x: Array, like: Array, factor: Any = None) -> Array:
            x = x[:, : like.shape[-3]].reshape(like.shape)
            return x if factor is None or x.dtype == like.dtype else (x * factor).astype(like.dtype)

        if "query" in self.tensors:
            results["query"] = restore(outputs.columns if self.fused else outputs.rows, problem.query)
            if results["query"].dtype == jnp.float32:
                results["query"], results["scale"] = query_gradients(problem, self.wanted, results["query"])
        if "value" in self.tensors:
            results["value"] = restore(outputs.values, problem.value, dropout.gain(problem.settings.dropout_rate))
        if "key" in self.tensors:
            results["key"] = restore(outputs.rows, problem.key, scale_of(problem.operands, problem.settings))
            results |= self._bias_gradients(work, outputs)
        return results

    def _bias_gradients(self, work: Work, outputs: BackwardOutputs) -> dict[str, Any]:
        problem, wanted = self.problem, self.wanted
        sums = jax.tree.map(
            lambda x: x[..., : problem.keys].reshape(*problem.batch, problem.heads, 1, -1), outputs.sums
        )
        dense = (x[:, : problem.keys, : problem.queries].swapaxes(1, 2) for x in outputs.biases)
        biases = (
            next(dense).reshape(shape) if shape[-2] > 1 else sum_to(sums.plain, shape) for shape in self.bias_shapes
        )
        results: dict[str, Any] = {"biases": tuple(biases)}
        if wanted.slopes:
            results["slopes"] = -sum_to(sums.by_distance, wanted.shape_for(problem, problem.operands.slopes))
        if work.strip and wanted.table:
            d_strip = outputs.strip.sum(1).reshape(*work.outputs.strip.outer, *outputs.strip.shape[-2:])
            shape, gradient = wanted.shape_for(problem, problem.table), Relative(d_strip, sums.before, sums.after)
            results["table"] = work.strip.fold(gradient, shape, problem.operands.offset)
        return results
