"""Seeded random expressions, each against its stored form."""

import functools

import jax
import numpy as np
import pytest

from pallas_attn import Tiles, Tuning, api, dot_product_attention
from pallas_attn.algorithm import block_sparsity
from pallas_attn.backends.mosaic import elementwise
from tests.support.compare import TOLERANCE, assert_close, normal, qkv
from tests.support.expressions import Expressions, captured


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, quick + slow))]


@pytest.mark.parametrize("seed", seeds(4, 24))
def test_a_mask_keeps_its_values_and_its_plan_is_safe(seed):
    (q, k, v), size, transposed = qkv(B=2, T=42, S=58, H=2), 4, seed % 2 == 1
    grid = block_sparsity.TileGrid(queries=42, keys=58, rows=size, columns=size, transposed=transposed)

    def mask():
        return Expressions(seed, captured(2, 2, 42, 58), wild=True).mask(2 + seed % 3)

    def forms():
        problem = api.problem_of(q, k, v, mask=mask)
        outside = in_a_kernel = problem.operands.mask
        for formula in problem.operands.mask_formulas:
            outside = formula.evaluate(formula.inputs)
            in_a_kernel = elementwise.run(functools.partial(formula.evaluate, formula.inputs))
        return mask(), outside, in_a_kernel, block_sparsity.classify(problem, grid)

    with jax.enable_x64(seed % 4 == 3):
        *masks, plan = jax.device_get(jax.jit(forms)())
    want, outside, in_a_kernel = np.broadcast_arrays(*masks, np.empty((2, 2, 42, 58)))[:3]
    np.testing.assert_array_equal(outside, want)
    np.testing.assert_array_equal(in_a_kernel, want)
    nonempty, full = (grid.orient(x).repeat(size, -2).repeat(size, -1)[..., :42, :58] for x in plan)
    assert not (want & ~nonempty).any()
    assert not (full & ~want).any()


def compare_with_the_stored_form(seed, implementation, tensors, **options):
    (batch, queries, heads, _), keys = tensors[0].shape, tensors[1].shape[1]
    d_out = normal(9, *tensors[0].shape, dtype=tensors[0].dtype)

    def attend(implementation, prepare, tensors, learned):
        bias = prepare(lambda: Expressions(seed, learned).bias(1 + seed % 3))
        mask = prepare(lambda: Expressions(seed, learned).mask(seed % 4))
        return dot_product_attention(*tensors, bias, mask, implementation=implementation, **options)

    def results(implementation, prepare, tensors):
        out, pull = jax.vjp(
            functools.partial(attend, implementation, prepare), tensors, captured(batch, heads, queries, keys)
        )
        return out, *pull(d_out.astype(out.dtype))

    got = jax.jit(functools.partial(results, implementation, lambda f: f))(tensors)
    want = jax.jit(functools.partial(results, "reference", lambda f: f()))([x.astype(np.float32) for x in tensors])
    tolerance = TOLERANCE[tensors[0].dtype.name]
    for a, b in zip(jax.tree.leaves(got[:2]), jax.tree.leaves(want[:2]), strict=True):
        assert_close(a, b, tolerance)
    for a, b in zip(got[2], want[2], strict=True):  # These are sums of terms that cancel.
        assert_close(a, b, tolerance, "a captured gradient", floor=np.linalg.norm(want[1][0]))


@pytest.mark.parametrize("seed", seeds(2, 5))
def test_attention_and_all_gradients(seed):
    tuning = Tuning(Tiles(rows=16, columns=8), Tiles(rows=8, columns=16))
    compare_with_the_stored_form(seed, "xla", qkv(B=2, T=38, S=46, H=2, K=1, D=8, dtype="float32"), tuning=tuning)


@pytest.mark.slow
def test_on_the_kernels(kernel):
    compare_with_the_stored_form(5, kernel, qkv(T=136, S=72, H=2, K=1))
