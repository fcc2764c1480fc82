"""Which mesh axes split which axes of a pass."""

import dataclasses
import math
from collections.abc import Mapping

import jax
from jax.sharding import PartitionSpec as P

from pallas_attn.core.arrays import Shape, Shaped
from pallas_attn.core.operands import Operands
from pallas_attn.core.passes import Arguments, Attended, Cotangents, Gradients, Results
from pallas_attn.core.problem import Problem
from pallas_attn.core.storage import Storage

type Axes = tuple[str, ...]


def _axes(spec: P, rank: int) -> list[Axes]:
    entries = (*spec, *[None] * (rank - len(spec)))
    return [() if entry is None else (entry,) if isinstance(entry, str) else tuple(entry) for entry in entries]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshAxes:
    batch: tuple[Axes, ...]
    heads: Axes
    key_heads: Axes  # The start of `heads`: all of it, unless there are too few key heads.
    queries: Axes
    keys: Axes  # Equal to `queries`, which makes a ring, or with no axis in common.

    @staticmethod
    def of(problem: Problem, query: P, key: P, sizes: Mapping[str, int]) -> "MeshAxes":
        """Follows the query's sharding, and the key's where the query has none."""
        of_query, of_key = (_axes(spec, problem.query.ndim) for spec in (query, key))
        key_tokens = () if problem.is_paged else of_key[-3]  # Any row may use any page, so a pool stays whole.
        used: set[str] = set()

        def usable(axes: Axes, length: int, least: int = 1) -> Axes:
            axes = tuple(axis for axis in axes if axis not in used and sizes[axis] > 1)
            while axes and (length % (n := math.prod(sizes[axis] for axis in axes)) or length < least * n):
                axes = axes[:-1]
            return axes

        def claim(axes: Axes, length: int, least: int = 1) -> Axes:
            used.update(axes := usable(axes, length, least))
            return axes

        # A share of one token would look like an axis that is broadcast.
        in_a_ring = usable(key_tokens, problem.keys, 2)
        queries = claim(of_query[-3], problem.queries, 2)
        key_heads = usable(of_query[-2] or of_key[-2], problem.key.shape[-2])
        heads = claim(of_query[-2] or of_key[-2], problem.heads)
        batch = tuple(claim(q or k, n) for q, k, n in zip(of_query, of_key, problem.batch, strict=False))
        keys = queries if in_a_ring == queries else claim(key_tokens, problem.keys, 2)
        return MeshAxes(batch=batch, heads=heads, key_heads=key_heads, queries=queries, keys=keys)

    @property
    def all_axes(self) -> frozenset[str]:
        return frozenset().union(*self.batch, self.heads, self.queries, self.keys)

    @property
    def is_ring(self) -> bool:
        return bool(self.keys) and self.keys == self.queries

    def _spec(self, shape: Shape, *last: Axes) -> P:
        return P(*(axes if axes and n > 1 else None for axes, n in zip((*self.batch, *last), shape, strict=True)))

    def by_query(self, x: Shaped) -> P:
        return self._spec(x.shape, self.queries, self.heads, ())

    def by_key(self, x: Shaped) -> P:
        return self._spec(x.shape, self.keys, self.key_heads, ())

    def _of_cache(self, array: Shaped, storage: Storage) -> tuple[P, Storage]:
        table = jax.tree.map(lambda x: self._spec(x.shape, ()), storage.table)
        specs = dataclasses.replace(storage, table=table, scales=jax.tree.map(self.by_key, storage.scales))
        return self.by_key(array) if table is None else self._spec(array.shape, (), self.key_heads, ()), specs

    def by_head(self, x: Shaped) -> P:
        return self._spec(x.shape, self.heads, (), ())

    def operand(self, x: Shaped) -> P:
        """In a ring, a device holds whole rows of a dense operand."""
        return self._spec(x.shape, self.heads, self.queries, () if self.is_ring and x.shape[-2] > 1 else self.keys)

    def of_operands[T: Shaped](self, operands: Operands[T]) -> Operands[P]:
        return operands.map(lambda x, declaration: self.operand(x) if declaration.tiled else self.by_head(x))

    def of_arguments(self, arguments: Arguments) -> Arguments:
        """The same tree, with a spec in place of each array."""
        problem, cotangents = arguments
        key, key_storage = self._of_cache(problem.key, problem.key_storage)
        value, value_storage = self._of_cache(problem.value, problem.value_storage)
        specs = {
            "query": self.by_query(problem.query),
            "key": key,
            "value": value,
            "key_storage": key_storage,
            "value_storage": value_storage,
            "operands": self.of_operands(problem.operands),
        }
        if cotangents:
            cotangents = Cotangents[P](
                attended=self._of_attended(cotangents.attended),
                d_out=self.by_query(cotangents.d_out),
                d_lse=jax.tree.map(self.operand, cotangents.d_lse),
            )  # type: ignore[assignment]
        return Arguments(dataclasses.replace(problem, **specs), cotangents)  # type: ignore[arg-type]

    def _of_attended[T: Shaped](self, attended: Attended[T]) -> Attended[P]:
        return Attended(
            out=jax.tree.map(self.by_query, attended.out),
            stats=jax.tree.map(self.operand, attended.stats),
            remainder=jax.tree.map(self.by_query, attended.remainder),
        )

    def of_results[T: Shaped](self, results: Results[T]) -> Results[P]:
        if isinstance(results, Attended):
            return self._of_attended(results)
        return Gradients(
            query=self.by_query(results.query),
            key=self.by_key(results.key),
            value=self.by_key(results.value),
            operands=self.of_operands(results.operands),
        )

    def summed_over(self, spec: P) -> Axes:
        """The axes whose devices each hold a part of a gradient with this spec."""
        return tuple(sorted(self.all_axes.difference(*_axes(spec, 0))))
