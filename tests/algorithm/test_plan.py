"""The tile plan, against the visibility of every single score."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_attn import plan
from pallas_attn.problem import Operands, Problem, Settings


def visited(record):
    walk = plan.Walk.of(lambda i: record[i], len(record))
    tiles = jax.lax.fori_loop(
        0, walk.count, lambda i, s: (lambda tile, cursor: (s[0].at[i].set(tile), cursor))(*walk.advance(i, s[1])),
        (-jax.numpy.ones(70, int), walk.start()),
    )[0]  # fmt: skip
    return tiles, walk.partial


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
    problem = Problem(np.zeros((T, 1, 1)), np.zeros((S, 1, 1)), None, None, operands, Settings(1.0, left, right))
    records = plan.records(plan.classify(problem, plan.Grid(T, S, size, size, transposed)))[0]

    seen = seen.T if transposed else seen
    counts = seen.reshape(-1, size, seen.shape[1] // size, size).sum((1, 3))
    for row, tiles, partial in zip(counts, *jax.device_get(jax.lax.map(visited, records)), strict=True):
        assert tiles[:partial].tolist() == np.flatnonzero((row > 0) & (row < size**2)).tolist()
        assert tiles[partial:][tiles[partial:] >= 0].tolist() == np.flatnonzero(row == size**2).tolist()


@pytest.mark.parametrize("transposed", [False, True])
def test_the_plan_of_a_million_tokens_is_small(transposed):
    x, ids = jax.ShapeDtypeStruct((2**20, 1, 128), "bfloat16"), np.zeros(2**20, np.int32)
    problem = Problem(
        x, x, x, None, Operands(query_segments=ids[None, :, None], key_segments=ids[None, None]), Settings(1.0)
    )
    records = jax.eval_shape(
        lambda p: plan.records(plan.classify(p, plan.Grid(2**20, 2**20, 128, 64, transposed))), problem
    )
    assert 4 * records.size < 2 * x.size / 7
