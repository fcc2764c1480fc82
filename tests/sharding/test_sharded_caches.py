"""Paged, quantized and shared keys on meshes of four CPU devices."""

import re

import jax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_attn import Paged, dot_product_attention
from tests.support.caches import LENGTHS, cache, decode, decode_dense, with_gradients
from tests.support.compare import assert_close, normal

LAYOUTS = {  # The kind of cache, its key heads, and the specs of the query, the cache and its table.
    "batch and heads": ("paged int8", 2, P("a", None, "b"), P(None, None, "b"), P("a")),
    "shared keys": ("shared", 2, P("a", None, "b"), P(None, None, "b"), None),
    "one key head": ("paged", 1, P("a", None, "b"), P(), P("a")),
    "groups that straddle devices": ("paged int8", 3, P("a", None, "b"), P(), P("a")),
    "a split pool": ("paged int8", 2, P(None, "a"), P("a", "b"), P(None, "b")),
    "a split cache": ("int8", 2, P("b"), P("b", "a"), None),
    "a ring": ("int8", 2, P(None, "a", "b"), P(None, "a", "b"), None),
}
both_kinds_of_axis = pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=lambda t: t.name)


def case(layout, axis_type):
    kind, K, query, pool, table = LAYOUTS[layout]
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(axis_type,) * 2, devices=jax.devices("cpu"))
    x = normal(0, 2, 4, 2 * K, 16, dtype="float32"), cache(kind, 1, K), cache(kind, 2, K)
    spec = pool if table is None else Paged(pool, table)
    return x, jax.device_put(x, jax.tree.map(lambda spec: NamedSharding(mesh, spec), (query, spec, spec))), mesh


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "axis_type"),
    [*((name, AxisType.Explicit) for name in LAYOUTS), *((name, AxisType.Auto) for name in list(LAYOUTS)[::4])],
    ids=str,
)
def test_results_and_gradients(layout, axis_type):
    x, placed, _ = case(layout, axis_type)
    for got, want in zip(with_gradients(decode)(*placed), with_gradients(decode_dense)(*x), strict=True):
        assert_close(got, want, 2e-5)


@both_kinds_of_axis
def test_decoding_moves_nothing(axis_type):
    x, placed, mesh = case("batch and heads", axis_type)
    with jax.set_mesh(mesh):
        compiled = jax.jit(decode).lower(*placed).compile()
    assert not re.search("all-gather|all-to-all|collective-permute|all-reduce", compiled.as_text())
    assert_close(compiled(*placed), jax.jit(decode_dense)(*x), 2e-5)


@pytest.mark.slow
def test_inside_shard_map_a_shared_pool_gets_every_row_s_gradient():
    x, placed, mesh = case("batch and heads", AxisType.Auto)

    def local(q, k, v, lengths):
        return dot_product_attention(q, k, v, is_causal=True, query_offset=lengths - 4, key_value_seq_lengths=lengths)

    specs = jax.tree.map(lambda a: a.sharding.spec, placed)
    sharded = jax.shard_map(local, mesh=mesh, in_specs=(*specs, P("a")), out_specs=specs[0])
    results = with_gradients(lambda *x: sharded(*x, LENGTHS))(*placed), with_gradients(decode_dense)(*x)
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 2e-5)
