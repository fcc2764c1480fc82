"""The card comes from the devices that a program is for, whatever the default device is."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from bench import compiler
from pallas_attn import dot_product_attention
from pallas_attn.backends import dispatch
from tests.support import compiled

pytestmark = compiled.needs_cuda


def compile_on_a100s(layouts):
    """Hopper's instructions would abort the process here."""
    assert jax.extend.backend.get_default_device().platform == "cpu"
    devices, texts = compiler.devices("A100", 2), []
    for tokens, layout in enumerate(layouts, 1):
        f, sharding = dot_product_attention, jax.sharding.make_single_device_sharding(devices[0])
        if layout != "one device":
            axis_type = AxisType.Explicit if layout == "Explicit" else AxisType.Auto
            sharding = NamedSharding(Mesh(devices, ("rows",), axis_types=(axis_type,)), P("rows"))
        if layout == "shard_map":
            f = jax.shard_map(f, mesh=sharding.mesh, in_specs=P("rows"), out_specs=P("rows"))
        x = jax.ShapeDtypeStruct((2, 128 * tokens, 1, 32), jnp.bfloat16, sharding=sharding)
        texts.append(jax.jit(f).lower(x, x, x).compile().as_text())
    return texts


@pytest.mark.slow
def test_arrays_on_an_a100_while_the_default_device_is_the_cpu():
    for text in compiled.elsewhere(compile_on_a100s, ["one device", "Explicit", "Auto", "shard_map"]):
        assert "mosaic_gpu" in text


def test_lowering_aims_at_the_card_of_the_arrays():
    assert compiled.elsewhere(target_of_arrays_on, "RTX 4090") == ((8, 9), 128)


def target_of_arrays_on(card):
    sharding = jax.sharding.make_single_device_sharding(compiler.devices(card)[0])
    x = jax.ShapeDtypeStruct((1, 8, 1, 8), jnp.float32, sharding=sharding)
    with mock.patch.object(dispatch, "choose", wraps=dispatch.choose) as choose:
        jax.jit(functools.partial(dot_product_attention, implementation="xla")).lower(x, x, x)
    _, target = choose.call_args.args
    return target.capability, target.cores
