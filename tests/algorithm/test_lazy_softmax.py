"""Lazy rescaling and the polynomial exponential, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_attn.algorithm.scores import Units
from pallas_attn.algorithm.softmax import OnlineSoftmax, polynomial_exp2


@pytest.mark.parametrize(("dtype", "error"), [("bfloat16", 1.1e-4), ("float16", 3.1e-6)])
def test_the_polynomial_exponential(dtype, error):
    exp2 = jax.jit(functools.partial(polynomial_exp2, dtype=dtype))
    x = np.linspace(-125, 127, 100_001, dtype=np.float32)
    np.testing.assert_allclose(exp2(x), 2 ** x.astype(np.float64), rtol=error)
    np.testing.assert_array_equal(exp2(np.float32([-np.inf, -3e38, -127, 0, 15])), [0, 0, 0, 1, 2**15])


@functools.partial(jax.jit, static_argnums=(1, 2))
def lazily(tiles, dtype, units):
    """The normalised weights, the statistics and each step's rescaling, for scores `[steps, rows, columns]`."""
    softmax = OnlineSoftmax.start(jnp.zeros(tiles.shape[1]), dtype, fused=units.bounded).lazy(jnp.exp2)
    acc, factors = jnp.zeros_like(tiles), []
    for i, tile in enumerate(tiles):
        softmax, weights, rescale = softmax.absorb(tile, units, lambda x: x[:, None])
        weights = weights.astype(dtype).astype(jnp.float32)
        softmax, acc = softmax.count(weights), (acc * rescale[:, None]).at[i].set(weights)
        factors.append(rescale)
    factor, stats = softmax.finish(units, None)
    return acc * factor[:, None], stats, jnp.stack(factors)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("dtype", "error"), [(jnp.bfloat16, 2**-7), (jnp.float16, 2**-10)])
def test_a_growing_maximum_is_followed_late_and_saved_exactly(dtype, error, fused):
    growth = np.float32([0, 0.5, 2.7, 5.5, 30, -4])  # Of each row at each step. 5.5 is just under 8 powers of two.
    tiles = np.random.default_rng(0).normal(0, 0.003, (5, 6, 8)).astype(np.float32)
    tiles += np.arange(5, dtype=np.float32)[:, None, None] * growth[:, None]
    weights, stats, factors = lazily(tiles, dtype, Units(bounded=fused))
    row_max = tiles.max((0, 2))
    want = np.exp(tiles.astype(np.float64) - row_max[:, None])
    np.testing.assert_array_equal(stats.row_max, row_max)
    np.testing.assert_allclose(stats.log_sum, np.log2(want.sum((0, 2))), atol=error)
    np.testing.assert_allclose(weights, want / want.sum((0, 2))[:, None], rtol=error, atol=1e-8)
    np.testing.assert_array_equal((factors[1:] != 1).sum(0), [0, 0, 1, 2, 4, 0])


@pytest.mark.parametrize("fused", [False, True])
def test_the_log_sum_of_a_sharp_row_is_not_rounded(fused):
    greatest = np.linspace(0, 5, 100, dtype=np.float32)
    softmax = OnlineSoftmax.start(jnp.zeros(100), jnp.bfloat16, fused=fused).lazy(jnp.exp2)
    for scores in (greatest * 0, greatest):
        softmax, weights, _ = softmax.absorb(scores[:, None], Units(), lambda x: x[:, None])
        softmax = softmax.count(weights.astype(jnp.bfloat16).astype(jnp.float32))
    np.testing.assert_allclose(softmax.finish(Units(), None)[1].log_sum, np.log2(1 + np.exp(-greatest)), atol=1e-5)


def test_float16_weights_stay_finite_where_the_scores_are_rounded_coarsely():
    first = np.float32(2 ** np.linspace(22, 26.5, 500))
    tiles = np.stack([first, first + 5])[..., None]
    weights, _, _ = lazily(tiles, jnp.float16, Units(bounded=True))
    np.testing.assert_allclose(weights.sum((0, 2)), 1, rtol=1e-5)
