"""The block mask, against the visibility of every single score."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_attn.algorithm import block_sparsity
from pallas_attn.algorithm.block_sparsity import TileGrid, TileIterator
from pallas_attn.core.operands import Operands
from pallas_attn.core.problem import Problem, Settings


def visited(record):
    iterator = TileIterator.of(lambda i: record[i], len(record))

    def step(i, state):
        tile, cursor = iterator.advance(i, state[1])
        return state[0].at[i].set(tile), cursor

    tiles, _ = jax.lax.fori_loop(0, iterator.steps, step, (-jax.numpy.ones(70, int), iterator.start()))
    return tiles, iterator.masked_steps


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 999), rule=st.sampled_from(["band", "segments", "mask"]), transposed=st.booleans())
def test_exactly_the_tiles_with_a_visible_score_are_visited(seed, rule, transposed):
    rng, T, S, size = np.random.default_rng(seed), 280, 272, 4
    i, j = np.arange(T)[:, None], np.arange(S)
    left = right = None
    if rule == "band":
        (left, right), (offset, queries, keys) = rng.integers(0, 90, 2).tolist(), rng.integers([-99, 0, 0], [99, T, S])
        seen = (j >= i + offset - left) & (j <= i + offset + right) & (i < queries) & (j < keys)
        operands = {"offset": offset, "query_lengths": queries, "key_lengths": keys}
    elif rule == "segments":
        q, k = (np.where(np.arange(n) < n - 9, np.sort(rng.integers(0, 6, n)), pad) for n, pad in ((T, -1), (S, -2)))
        seen, operands = q[:, None] == k, {"query_segments": q[:, None], "key_segments": k}
    else:
        seen = np.kron(rng.random((T // 10, S // 8)) < 0.3, np.ones((10, 8), bool))
        operands = {"mask": seen}
    operands = Operands(**{name: jax.numpy.array(x, ndmin=3) for name, x in operands.items()})
    problem = Problem(
        query=np.zeros((T, 1, 1)),
        key=np.zeros((S, 1, 1)),
        value=None,
        operands=operands,
        settings=Settings(scale=1.0, left=left, right=right),
    )
    records = block_sparsity.records(
        block_sparsity.classify(problem, TileGrid(queries=T, keys=S, rows=size, columns=size, transposed=transposed))
    )[0]

    seen = seen.T if transposed else seen
    counts = seen.reshape(-1, size, seen.shape[1] // size, size).sum((1, 3))
    for row, tiles, partial in zip(counts, *jax.device_get(jax.lax.map(visited, records)), strict=True):
        assert tiles[:partial].tolist() == np.flatnonzero((row > 0) & (row < size**2)).tolist()
        assert tiles[partial:][tiles[partial:] >= 0].tolist() == np.flatnonzero(row == size**2).tolist()


@pytest.mark.parametrize("transposed", [False, True])
def test_the_plan_of_a_million_tokens_is_small(transposed):
    x, ids = jax.ShapeDtypeStruct((2**20, 1, 128), "bfloat16"), np.zeros(2**20, np.int32)
    problem = Problem(
        query=x,
        key=x,
        value=x,
        operands=Operands(query_segments=ids[None, :, None], key_segments=ids[None, None]),
        settings=Settings(scale=1.0),
    )
    records = jax.eval_shape(
        lambda p: block_sparsity.records(
            block_sparsity.classify(p, TileGrid(queries=2**20, keys=2**20, rows=128, columns=64, transposed=transposed))
        ),
        problem,
    )
    assert 4 * records.size < 2 * x.size / 7
