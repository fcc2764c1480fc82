"""Meshes of four CPU devices, against one device."""

import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support.compare import LEARNED, assert_close, attend, qkv
from tests.support.options import OPTIONS, options_for

EVERYTHING = [name for name in OPTIONS if name != "reproducible"]
LAYOUTS = {  # The specs of the query and of the keys, query heads, and key heads.
    "batch and heads": (P("a", None, "b"), P("a", None, "b"), 4, 2),
    "fewer key heads than devices": (P(None, None, ("a", "b")), P(None, None, "a"), 8, 2),
    "groups that straddle devices": (P("a", None, "b"), P("a"), 6, 3),
    "ring": (P(None, ("a", "b")), P(None, ("a", "b")), 2, 1),
    "ring and heads": (P(None, "a", "b"), P(None, "a"), 2, 1),
    "queries only": (P("b", "a"), P("b"), 2, 1),
    "split cache": (P("b"), P("b", "a"), 2, 1),
}


def case(names, H, K, dtype="float32"):
    q, k, v = qkv(B=2, T=32, S=48, H=H, K=K, D=16, dtype=dtype)
    options = options_for(names, q, k)
    x = {"q": q, "k": k, "v": v} | {name: options.pop(name) for name in (*LEARNED, "scale") if name in options}
    return {name: a.astype(np.promote_types(a.dtype, dtype)) for name, a in x.items()}, options


def with_gradients(f):
    def step(x):
        out, pull = jax.vjp(f, x)
        return out, pull(jax.tree.map(jnp.cos, out))

    return jax.jit(step)


def mesh_of(axis_type):
    return jax.make_mesh((2, 2), ("a", "b"), axis_types=(axis_type,) * 2, devices=jax.devices("cpu"))


def placed(x, mesh, query, key):
    specs = {"q": query, "k": key, "v": key}
    return {name: jax.device_put(a, NamedSharding(mesh, specs.get(name, P()))) for name, a in x.items()}


def assert_same(got, want, tolerance=2e-5):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_close(a, b, tolerance, floor=1.0)


@pytest.mark.slow
@pytest.mark.parametrize(  # Both kinds of axis run the same code on each device.
    ("layout", "axis_type"),
    [*((name, AxisType.Explicit) for name in LAYOUTS), *((name, AxisType.Auto) for name in list(LAYOUTS)[:4:3])],
    ids=str,
)
def test_every_option_on_a_mesh(layout, axis_type):
    query, key, *heads = LAYOUTS[layout]
    x, options = case(EVERYTHING, *heads)
    step, mesh = with_gradients(lambda x: attend(x, implementation="xla", **options)), mesh_of(axis_type)
    got = step(placed(x, mesh, query, key))
    assert got[0][0].sharding.is_equivalent_to(NamedSharding(mesh, query), 4)
    assert_same(got, step(x))


@pytest.mark.parametrize(
    "names", [["causal", "bias", "key bias", "lengths"], pytest.param(["segments", "relative"], marks=pytest.mark.slow)]
)
def test_a_ring_that_swaps_tokens_and_one_that_does_not(names):
    x, options = case(names, 2, 1)
    step = with_gradients(lambda x: attend(x, **options))
    assert_same(step(placed(x, mesh_of(AxisType.Explicit), *LAYOUTS["ring"][:2])), step(x))


@pytest.mark.slow
def test_every_option_in_a_ring_that_swaps_tokens():
    x, options = case([name for name in EVERYTHING if name != "window"], 2, 1)
    del options["local_window_size"]
    query_ids, key_ids = options["segment_ids"]
    query_ids[1, :24], key_ids[1, :30] = 4, 4  # A long document.
    step = with_gradients(lambda x: attend(x, **options))
    assert_same(step(placed(x, mesh_of(AxisType.Auto), *LAYOUTS["ring"][:2])), step(x))


@pytest.mark.parametrize(
    "axis_type", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)], ids=lambda t: t.name
)
@pytest.mark.parametrize("layout", list(LAYOUTS)[:5])
def test_nothing_is_gathered(layout, axis_type):
    query, key, *heads = LAYOUTS[layout]
    x, options = case(["causal", "segments"], *heads)
    mesh = mesh_of(axis_type)
    with jax.set_mesh(mesh):
        text = with_gradients(lambda x: attend(x, **options)).lower(placed(x, mesh, query, key)).compile().as_text()
    assert not re.search("all-gather|all-to-all", text)
    assert ("collective-permute" in text) == ("ring" in layout)


def test_inside_shard_map_a_shared_bias_is_summed_once():
    x, options = case(["causal", "bias", "sinks", "scale"], 4, 1)
    specs = {"q": P("a", None, "b"), "k": P("a"), "v": P("a"), "bias": P(None, "b"), "sinks": P("b"), "scale": P()}
    f = lambda x: attend(x, implementation="xla", **options)
    sharded = jax.shard_map(f, mesh=mesh_of(AxisType.Auto), in_specs=(specs,), out_specs=specs["q"])
    assert_same(with_gradients(sharded)(x), with_gradients(f)(x))


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=lambda t: t.name)
def test_vmap_over_a_sharded_axis(axis_type):
    x, options = case(["causal", "bias"], 2, 2)
    bias, mesh = x.pop("bias")[0], mesh_of(axis_type)
    step = with_gradients(jax.vmap(lambda x: attend(x | {"bias": bias}, implementation="xla", **options)))
    with jax.set_mesh(mesh):
        got = step(placed(x, mesh, P("a", None, "b"), P("a", None, "b")))
    assert_same(got, step(x))


def test_the_reference_on_an_explicit_mesh():
    x, options = case(["causal", "relative", "lengths", "sinks", "lse"], 4, 2)
    step = with_gradients(lambda x: attend(x, implementation="reference", **options))
    assert_same(step(placed(x, mesh_of(AxisType.Explicit), P("a", None, "b"), P("a", None, "b"))), step(x))


@pytest.mark.slow
def test_a_ring_of_kernels(kernel):
    if len(jax.devices()) < 2:
        pytest.skip("needs two devices")
    x, options = case(["causal", "segments", "relative"], 1, 1, "bfloat16")
    step = lambda name: with_gradients(lambda x: attend(x, implementation=name, **options))
    mesh = jax.make_mesh((2,), ("a",))
    assert_same(step(kernel)(placed(x, mesh, P(None, "a"), P(None, "a"))), step("xla")(x), 1e-2)


@pytest.mark.slow
def test_two_hosts_match_one_device(pytestconfig):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.support.two_hosts", address]
    hosts = [subprocess.Popen([*command, str(rank)], cwd=pytestconfig.rootpath) for rank in range(2)]
    try:
        assert [host.wait(timeout=180) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()


@pytest.mark.slow
def test_the_persistent_cache_tells_calls_with_other_options_apart(tmp_path, pytestconfig):
    subprocess.run([sys.executable, "-m", "tests.support.cached", tmp_path], cwd=pytestconfig.rootpath, check=True)
    assert len(list(tmp_path.glob("jit_attend-*"))) == 3


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=lambda t: t.name)
@pytest.mark.slow
def test_a_users_strict_promotion_rules_do_not_reach_inside(axis_type):
    query, key, *heads = LAYOUTS["ring and heads"]
    x, options = case(EVERYTHING, *heads, dtype="bfloat16")
    step = with_gradients(lambda x: attend(x, **options))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert "collective-permute" in step.lower(placed(x, mesh_of(axis_type), query, key)).compile().as_text()
