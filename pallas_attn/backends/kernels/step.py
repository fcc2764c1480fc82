"""A job and its steps, as one warpgroup sees them: everything between the matmuls."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn import dropout, scores
from pallas_attn.backends.kernels import tiles
from pallas_attn.backends.kernels.feed import Kind, Source, slab
from pallas_attn.backends.kernels.tiles import PER_ROW, Ref, divide, span
from pallas_attn.backends.kernels.work import Header, Work
from pallas_attn.problem import Index, Normaliser, Operands
from pallas_attn.softmax import Running
from pallas_attn.visibility import Band, Frame

# Stores a tile at `target[*index, column:]`, or adds it there: (tile, target, index, column, add).
type Store = Callable[[Array, Ref, tuple[Any, ...], Index, bool], None]


class Sums(NamedTuple):
    """Sums of dS over the queries, one for each head and key. A pass has those that are not `None`."""

    plain: Any = None  # For a bias that all queries share.
    by_distance: Any = None  # For the slopes.
    before: Any = None  # For the ends of a relative bias.
    after: Any = None


class BackwardOutputs(NamedTuple):
    """A pass computes those that are not `None`. Tensors in float32 are left unscaled."""

    rows: Any = None  # dK, or dQ if the rows are queries.
    values: Any = None
    columns: Any = None  # dQ, when the rows are keys.
    biases: tuple[Any, ...] = ()  # [slabs, S, T]
    strip: Any = None  # [slabs, copies, rows, width]
    sums: Sums = Sums()


@dataclasses.dataclass(frozen=True)
class Job:
    work: Work
    header: Header
    held: dict[Source, Array]  # The scalars and the vectors along the rows.
    within: Index  # The warpgroup's first row, within the row tile.
    height: int

    @property
    def first_row(self) -> Array:
        return self.work.first_row(self.header.tile) + self.within

    @property
    def rows(self) -> Any:
        return span(self.first_row, self.height)

    @property
    def scalars(self) -> Operands:
        """The operands that are one number for the whole job; `None` for the others."""
        return jax.tree.map(lambda s: self.held[s] if s.kind is Kind.SCALAR else None, self.work.feed.tree.operands)

    @property
    def units(self) -> scores.Units:
        return scores.Units.of(self.work.problem, self.scalars)

    @property
    def scale(self) -> Array:
        return scores.scale_of(self.scalars, self.work.problem.settings) + jnp.float32(0)

    def start_softmax(self) -> tuple[Array, Running]:
        total = tiles.zeros(self.height, self.work.problem.value.shape[-1])
        return total, Running.start(tiles.zeros(self.height), fused=self.units.bounded)

    def finish_softmax(self, total: Array, running: Running, outputs: tuple[Ref, Normaliser], store: Store) -> None:
        work, header, sinks = self.work, self.header, self.work.feed.tree.operands.sinks
        factor, normaliser = running.finish(self.units, None if sinks is None else self.held[sinks])
        row = divide(header.tile, work.key_splits)[1] * work.schedule.rows + header.row
        out = tiles.scale_rows(total, factor * dropout.gain(work.problem.settings.dropout_rate))
        store(out, outputs[0], (row, self.rows, header.head), 0, False)
        for ref, vector in zip(outputs[1], normaliser, strict=True):
            ref[row, header.head, self.rows] = vector

    def start_sums(self) -> Sums:
        return jax.tree.map(lambda _: tiles.zeros(self.height), self.work.outputs.sums)

    def store_sums(self, refs: Sums, sums: Sums) -> None:
        for ref, vector in zip(refs, sums, strict=True):
            if ref is not None:
                ref[self.header.row, self.header.head, self.rows] = vector

    def store_gradients(self, outputs: BackwardOutputs, totals: Any, store: Store) -> None:
        """`totals` are the item's sums for `outputs.rows` and `outputs.values`, in registers or accumulators."""
        factors = self.scale, dropout.gain(self.work.problem.settings.dropout_rate)
        for target, total, factor in zip(outputs[:2], totals, factors, strict=True):
            if target is not None:
                index = self.header.row, self.rows, self.work.head_of(target, self.header.head)
                is_wide = target.dtype == jnp.float32
                tile = total[...] if is_wide else total[...] * factor
                store(tile, target, index, 0, is_wide and self.work.grid.transposed)

    def store_query_gradient(
        self, d_query: Array, target: Ref, first_query: Array, column: Index, store: Store
    ) -> None:
        index = self.header.row, span(first_query, len(d_query)), self.header.head
        is_wide = target.dtype == jnp.float32
        store(d_query if is_wide else d_query * self.scale, target, index, column, is_wide)


def each_job[C](
    work: Work, within: Index, height: int, body: Callable[[Array, C], tuple[Job, C]], carry: C
) -> tuple[Job, C]:
    """Runs `body(n, carry)` for each head of an item. The last job comes back, to store what they have summed."""
    sources = work.feed.of(Kind.SCALAR)

    def run(n: Array, state: tuple[Header, list[Array], C]) -> tuple[Header, list[Array], C]:
        job, carry = body(n, state[2])
        return job.header, [job.held[source] for source in sources], carry

    zero = jnp.int32(0)
    start = Header(*[zero] * len(Header._fields)), [work.feed.decode(source, zero) for source in sources], carry
    header, scalars, carry = lax.fori_loop(zero, jnp.int32(work.heads_per_item), run, start)
    return Job(work, header, dict(zip(sources, scalars, strict=True)), within, height), carry


class Scored(NamedTuple):
    scores: scores.Scores
    tile: Operands
    frame: Frame


@dataclasses.dataclass(frozen=True)
class Step:
    job: Job
    column: Array
    partial: bool
    buffer: Callable[[Source], Ref]  # Where the tile's part of an operand is.

    def _spread(self, vector: Array) -> Array:
        return tiles.spread_rows(vector, self.job.work.grid.columns)

    def _read(self, sources: Any) -> Any:
        """A tile or a scalar for each of a tree of sources."""
        job = self.job

        def read(source: Source) -> Array | None:
            if source.partial_only and not self.partial:
                return None
            if source in job.held:
                return job.held[source] if source.kind is Kind.SCALAR else self._spread(job.held[source])
            return job.work.feed.read(source, self.buffer(source), job.within, job.height)

        return jax.tree.map(read, sources)

    def _frame(self) -> Frame:
        job, work = self.job, self.job.work
        rows = job.first_row + plgpu.broadcasted_iota(jnp.int32, (job.height,), 0, layout=PER_ROW)
        if work.folded_tokens:
            rows = lax.rem(rows, jnp.int32(work.folded_tokens))
        lane, steps = tiles.column_indices(job.height, work.grid.columns)
        band = Band.of(job.scalars, work.problem.settings, work.grid.transposed, work.grid.ends)
        return Frame(band, rows, lane + self.column, steps, self._spread)

    def _lies_before(self, frame: Frame) -> Array:
        """For a tile that is out of the relative bias's reach: on which side."""
        return self.column - self.job.work.first_row(self.job.header.tile) < frame.band.shift

    def score(self, products: Array) -> Scored:
        work, frame = self.job.work, self._frame()
        tile, relative = self._read(work.feed.tree[:2])
        if relative is not None:
            relative = (
                relative.strip if self.partial else jnp.where(self._lies_before(frame), relative.before, relative.after)
            )
        x = scores.score(products, tile, relative, frame, self.job.units, work.problem.settings, masked=self.partial)
        return Scored(x, tile, frame)

    def drop(self, weights: Array, scored: Scored) -> Array:
        return dropout.drop(weights, scored.tile, self.job.work.problem.settings.dropout_rate)

    def absorb(self, running: Running, scored: Scored) -> tuple[Running, Array, Array]:
        running, weights, decay = running.absorb(scored.scores.values, self.job.units, self._spread)
        return running, self.drop(weights, scored), decay

    def weights(self, scored: Scored) -> Array:
        upstream = self._read(self.job.work.feed.tree.upstream._replace(delta=None))
        return scores.weights(scored.scores, upstream, self.job.units)

    def differentiate(
        self, scored: Scored, weights: Array, d_weights: Array, sums: Sums, outputs: BackwardOutputs, store: Store
    ) -> tuple[Array, Sums]:
        """The gradient of `scale * q·k`. Those of the biases are stored or summed on the way."""
        settings, delta = self.job.work.problem.settings, self._read(self.job.work.feed.tree.upstream.delta)
        if not jax.tree.leaves(self.job.work.outputs[3:]):
            # The cap's factor joins the weights early, which frees the registers of the tanh.
            return scores.score_gradient(
                scores.through_cap(weights, scored.scores), d_weights, delta, scored.tile, settings
            ), sums
        d_scores = scores.score_gradient(weights, d_weights, delta, scored.tile, settings)
        self._add_to_biases(d_scores, scored.frame, outputs, store)
        return scores.through_cap(d_scores, scored.scores), self._add_to_sums(d_scores, scored.frame, sums)

    def _add_to_biases(self, d_scores: Array, frame: Frame, outputs: BackwardOutputs, store: Store) -> None:
        job, work, header = self.job, self.job.work, self.job.header
        for target, like in zip(outputs.biases, work.outputs.biases, strict=True):
            index = slab(like.outer, work.problem.batch, header.row, header.head), job.rows
            store(d_scores, target, index, self.column, True)
        if work.strip and outputs.strip is not None and self.partial:
            where = slab(work.outputs.strip.outer, work.problem.batch, header.row, header.head)
            copy = header.tile if outputs.strip.shape[1] > 1 else 0
            start = work.strip.start(work.first_row(header.tile), self.column, frame.band.shift)
            store(d_scores, outputs.strip, (where, copy, span(job.within, job.height)), start, True)

    def _add_to_sums(self, d_scores: Array, frame: Frame, sums: Sums) -> Sums:
        plain, by_distance, before, after = sums
        if plain is not None:
            plain += d_scores.sum(1)
        if by_distance is not None:
            by_distance += (d_scores * frame.distance(jnp.float32)).sum(1)
        if before is not None and not self.partial:
            total, is_before = d_scores.sum(1), self._lies_before(frame)
            before, after = before + jnp.where(is_before, total, 0), after + jnp.where(is_before, 0, total)
        return Sums(plain, by_distance, before, after)
