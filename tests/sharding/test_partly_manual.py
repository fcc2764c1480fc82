"""Meshes on which some axes are Auto while others are not, as in a pipeline."""

import re

import jax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from tests.sharding.test_sharding import assert_same, case, placed, with_gradients
from tests.support.compare import attend


def pipeline(shape, spec):
    """Each stage of the first mesh axis takes its own rows. XLA cannot sum a shared gradient over a lone stage."""
    x, options = case(["causal", "bias", "sinks"] if shape[0] > 1 else ["causal"], 4, 2)
    x |= {name: x[name].repeat(2, 0) * (1 + jax.numpy.arange(4.0)[:, None, None, None] / 4) for name in "qkv"}
    types = (AxisType.Auto,) * 3
    mesh = jax.make_mesh(shape, ("stage", "data", "model"), axis_types=types, devices=jax.devices("cpu"))
    f = lambda x: attend(x, **options)
    specs = {name: P("stage") if name in "qkv" else P() for name in x}
    staged = jax.shard_map(f, mesh=mesh, in_specs=(specs,), out_specs=P("stage"), axis_names={"stage"})
    sharded = placed(x, mesh, spec, spec)
    compiled = with_gradients(staged).lower(sharded).compile()
    assert_same(compiled(sharded), with_gradients(f)(x))
    return compiled.as_text()


@pytest.mark.parametrize(
    "shape",
    [(2, 2, 1), pytest.param((1, 2, 2), marks=pytest.mark.slow), pytest.param((4, 1, 1), marks=pytest.mark.slow)],
)
def test_stages_by_hand_with_batch_and_heads_left_to_the_compiler(shape):
    assert not re.search("all-gather|all-to-all", pipeline(shape, P(("stage", "data"), None, "model")))


@pytest.mark.slow
@pytest.mark.parametrize("spec", [P("stage", None, "model"), P("stage", "model")], ids=["heads", "tokens"])
def test_any_other_layout_is_still_right(spec):
    pipeline((2, 1, 2), spec)


@pytest.mark.slow
def test_a_ring_on_an_explicit_axis_beside_an_auto_one():
    x, options = case(["causal", "segments", "bias"], 2, 2)
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto, AxisType.Explicit), devices=jax.devices("cpu"))
    step = with_gradients(lambda x: attend(x, **options))
    assert_same(step(placed(x, mesh, P("a", "b"), P("a", "b"))), step(x))
