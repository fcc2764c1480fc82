"""Paged, quantized and shared keys under grad and vmap."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_attn import Paged, Quantized, dot_product_attention
from pallas_attn.backends import dispatch
from tests.support.caches import KINDS, TABLE, cache, decode, decode_dense, with_gradients
from tests.support.compare import assert_close, normal

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def passes(monkeypatch):
    """The problems that back ends are chosen for."""
    seen, choose = [], dispatch.choose
    monkeypatch.setattr(dispatch, "choose", lambda problem, target: seen.append(problem) or choose(problem, target))
    return seen


@pytest.mark.parametrize(
    "kind", [kind if kind == "paged int8" else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS]
)
def test_gradients_are_those_of_the_arrays_that_caches_stand_for(kind):
    x = normal(0, 2, 3, 4, 16, dtype="float32"), cache(kind, 1), cache(kind, 2)
    for got, want in zip(with_gradients(decode)(*x), with_gradients(decode_dense)(*x), strict=True):
        assert got.dtype == want.dtype
        assert_close(got, want, 2e-5 if got.dtype == jnp.float32 else 2e-2)


def test_rows_that_share_a_page_add_up_their_gradients_in_float32():
    q, pages = jnp.ones((1000, 1, 1, 8), jnp.bfloat16), jnp.ones((1, 1, 1, 8), jnp.bfloat16)
    paged = lambda pages: Paged(pages, np.zeros((1000, 1), int))
    gradient = jax.grad(lambda v: dot_product_attention(q, paged(pages), paged(v)).astype(jnp.float32).sum())(pages)
    np.testing.assert_array_equal(gradient, 1000)


def test_only_an_undifferentiated_pass_is_given_the_cache(passes):
    q, k = normal(0, 2, 5, 4, 16), cache("paged int8", 1)
    jax.jit(decode).lower(q, k, k)
    assert [(p.key.dtype, p.key.shape, p.settings.training) for p in passes] == [(jnp.int8, (1, 64, 2, 16), False)]
    passes.clear()
    jax.jit(jax.grad(lambda q: decode(q, k, k).astype(jnp.float32).sum())).lower(q)
    assert [(p.has_caches, p.settings.training) for p in passes] == [(False, True)] * 2


def test_vmap_does_not_copy_keys_that_it_does_not_map(passes):
    q, k = normal(0, 7, 2, 1, 4, 16), normal(1, 2, 48, 2, 16)
    jax.jit(jax.vmap(decode, (0, None, None))).lower(q, k, cache("paged int8", 2))
    assert [(p.key.shape, p.value.shape) for p in passes] == [((1, *k.shape), (1, 1, 64, 2, 16))]


@pytest.mark.slow
@pytest.mark.parametrize("mapped", ["query", "table", "values", "scales"])
def test_vmap_over_one_part_of_a_cache(mapped):
    pool = cache("paged int8", 1).pages
    parts = {"query": normal(0, 2, 3, 4, 16, dtype="float32"), "table": TABLE} | vars(pool)
    other = TABLE[:, [1, 0, 2, 3, 4, 5]].clip(0) if mapped == "table" else parts[mapped][:, :, ::-1]

    def step(f, parts):
        def one(part):
            x = parts | {mapped: part}
            k = Paged(Quantized(x["values"], x["scales"]), x["table"])
            return f(x["query"], k, k)

        return jax.vmap(one)(parts[mapped])

    parts[mapped] = np.stack([parts[mapped], other])
    results = (with_gradients(functools.partial(step, f))(parts) for f in (decode, decode_dense))
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 2e-5)


def test_a_table_without_entries_gives_zeros():
    k = Paged(cache("paged int8", 1).pages, TABLE[:, :0])
    np.testing.assert_array_equal(dot_product_attention(normal(0, 2, 1, 4, 16), k, k), 0)
