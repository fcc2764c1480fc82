"""Masks and biases as functions: what is fused and skipped, and how they combine with all else."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_attn
from pallas_attn import api, dot_product_attention, draw_tiles, explain_fusion
from pallas_attn.backends.mosaic import elementwise
from tests.support.compare import TOLERANCE, assert_close, normal, qkv

T = 48
Q, K, V = qkv(B=2, T=T, H=2, K=1, D=8, dtype="float32")
GATES, LOWEST = normal(3, 2, 2, T, dtype="float32"), jnp.finfo(jnp.float32).min


def causal(n):
    return n <= n[:, None]


def flax_masks(n):
    documents = n[None] // 20
    same = nn.make_attention_mask(documents, documents, jnp.equal)
    return nn.combine_masks(nn.make_causal_mask(documents), same)


def on_a_grid(n):
    y, x = jnp.arange(6), jnp.arange(8)
    return ((abs(y[:, None, None, None] - y[:, None]) < 2) & (abs(x[:, None, None] - x) < 3)).reshape(T, T)


def image_blocks(n):
    image = jnp.where(n // 5 % 2 == 1, n // 5, -1)
    return causal(n) | ((image[:, None] == image) & (image >= 0))


FUSED_MASKS = {
    "tril": lambda n: jnp.tril(jnp.ones((T, T), bool), 3),
    "flax": lambda n: flax_masks(n) > 0,
    "reshaped from four axes": on_a_grid,
    "image blocks": image_blocks,
    "cut from a longer mask": lambda n: jax.lax.dynamic_slice(causal(jnp.arange(99)), (n[9], n[0]), (T, T)),
    "divided distance": lambda n: (n[:, None] - n) // 16 == 1,
    "circle": lambda n: (
        jnp.linalg.norm(jnp.stack([n // 8, n % 8], -1)[:, None] - jnp.stack([n // 8, n % 8], -1), axis=-1) <= 2
    ),
}


def picture(visible, tile=8):
    tiles = np.broadcast_to(visible, (2, 2, T, T))[0, 0].reshape(T // tile, tile, T // tile, tile)
    return "\n".join(map(" ".join, np.where(tiles.all((1, 3)), "#", np.where(tiles.any((1, 3)), "+", "."))))


@pytest.mark.parametrize("name", FUSED_MASKS)
def test_usual_masks_store_nothing_and_visit_no_empty_tile(name):
    mask = functools.partial(FUSED_MASKS[name], jnp.arange(T))
    assert not explain_fusion(Q, K, V, mask=mask).stored
    assert draw_tiles(Q, K, V, mask=mask, tile=8) == picture(jax.jit(mask)())


ADDITIVE = {
    "stored": lambda n: jnp.where(flax_masks(n), 0, LOWEST),
    "a choice": lambda n: lambda: jnp.where(flax_masks(n), 0, LOWEST),
    "a product": lambda n: lambda: (1 - flax_masks(n)) * LOWEST,
}


@pytest.mark.parametrize("name", ADDITIVE)
def test_additive_masks_skip_tiles(name):
    drawn = draw_tiles(Q, K, V, ADDITIVE[name](jnp.arange(T)), tile=8)
    assert drawn.replace("+", "#") == picture(flax_masks(jnp.arange(T)) > 0).replace("+", "#")


def test_a_very_low_bias_is_an_ordinary_number():
    assert "." not in draw_tiles(Q, K, V, jnp.full((T, T), -1e30), tile=8)
    assert "." not in draw_tiles(Q, K, V, lambda: jnp.where(causal(jnp.arange(T)), 0, -1e30), tile=8)


def test_only_the_part_that_must_be_is_stored():
    def bias():
        n = jnp.arange(T)
        return jnp.asarray(GATES[0, 0])[abs(n - n[:, None])] * GATES[..., :1, None]

    assert explain_fusion(Q, K, V, bias) == (("mul",), (jax.ShapeDtypeStruct((1, 1, T, T), jnp.float32),))


def test_long_chains_of_operations():
    def mask(before, after):
        n = functools.reduce(jax.lax.add, [1] * before, jnp.arange(T))
        return functools.reduce(jax.lax.add, [1] * after, n - n[:, None]).cumsum(0) if after else causal(n)

    assert explain_fusion(Q, K, V, mask=lambda: mask(1000, 0)) == (("le",), ())
    assert explain_fusion(Q, K, V, mask=lambda: mask(0, 1000) > 0).stored


def test_new_arrays_and_numbers_give_the_same_program():
    def structure(n, prefix):
        return jax.tree.structure(api.abstract_problem_of(Q, K, V, mask=lambda: (n - n[:, None] < prefix) | (n < 3)))

    assert structure(jnp.arange(T), 7) == structure(jnp.arange(T) // 2, 20)
    assert repr(structure(jnp.arange(T), 7)) == repr(structure(jnp.arange(T), 9)), "compilation caches key on it"


def test_a_function_sees_its_variables_as_they_are_now():
    def mask():
        return jnp.arange(T) - jnp.arange(T)[:, None] < reach

    for reach in (2, 30):
        assert draw_tiles(Q, K, V, mask=mask, tile=8) == picture(np.arange(T) - np.arange(T)[:, None] < reach)


RESULTS = {
    "nothing": (lambda: None, lambda: None),
    "Python's scalars": (lambda: 0.5, lambda: True),
    "a tuple": (lambda: (pallas_attn.ALiBi(jnp.ones(2) / 4), GATES[..., None, :]), lambda: [True, False] * (T // 2)),
    "one that needs values": (lambda: None, lambda: np.asarray(causal(jnp.arange(T)))),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_function_may_return_whatever_its_argument_takes(name):
    bias, mask = RESULTS[name]
    got, want = (api.problem_of(Q, K, V, *rules).operands for rules in ((bias, mask), (bias(), mask())))
    jax.tree.map(np.testing.assert_array_equal, got, want)


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (TypeError, "mask must be boolean", {"mask": lambda: jnp.ones((T, T))}),
        (TypeError, "bias must have a float dtype", {"bias": lambda: causal(jnp.arange(T))}),
        (ValueError, rf"mask has shape \(7, {T}\)", {"mask": lambda: jnp.ones((7, T), bool)}),
        (TypeError, "mask must take no arguments", {"mask": lambda b, h, i, j: i >= j}),
    ],
)
def test_mistakes(error, message, options):
    with pytest.raises(error, match=message):
        dot_product_attention(Q, K, V, **options)


def test_64_bit_numbers_keep_all_their_bits():
    def mask():
        stamps, times = 2**40 + jnp.arange(T) * (2**31 + 1), 1e9 + jnp.arange(T) * 0.1
        return (stamps[:, None] - stamps > 2**33) | (times - times[:, None] >= 0.3)

    def forms():
        (formula,) = api.problem_of(Q, K, V, mask=mask).operands.mask_formulas
        assert {x.dtype.itemsize for x in formula.inputs} == {4}
        return elementwise.run(lambda: formula.evaluate(formula.inputs))[0, 0]

    with jax.enable_x64():
        np.testing.assert_array_equal(forms(), mask())


def forgetting(q, k, v, gates, **options):
    """Its logarithm is NaN at hidden scores, and its quotient on the zeros that pad a tile."""
    sums, n = jnp.cumsum(jax.nn.log_sigmoid(gates), -1), jnp.arange(k.shape[-3])
    new, hidden_is_nan = n[-q.shape[-3] :, None], options["implementation"] != "reference"

    def bias():
        age = new - n if hidden_is_nan else abs(new - n)
        return (sums[..., new] - sums[..., None, :]) * (n + 1) / (new + 1) - gates[..., :1, None] * jnp.log1p(age)

    return dot_product_attention(q, k, v, bias, lambda: (n <= new) & (n // 20 % 2 == new // 20 % 2), **options)


def with_gradients(f, *args):
    def step(*args):
        out, pull = jax.vjp(f, *args)
        return out, pull(jnp.asarray(normal(9, *out.shape)).astype(out.dtype) + 0 * out)

    return jax.tree.leaves(jax.device_get(jax.jit(step)(*args)))


def assert_all_close(got, want, dtype="float32"):
    for a, b in zip(got, want, strict=True):
        assert_close(a, b, TOLERANCE[dtype])


@functools.cache
def expected():
    return with_gradients(functools.partial(forgetting, implementation="reference"), Q, K, V, GATES)


def test_nan_at_hidden_scores_and_in_padding_reaches_nothing():
    tuning = pallas_attn.Tuning(*[pallas_attn.Tiles(rows=10, columns=10)] * 2)
    got = with_gradients(functools.partial(forgetting, implementation="xla", tuning=tuning), Q, K, V, GATES)
    assert_all_close(got, expected())


@pytest.mark.slow
def test_vmap():
    got = with_gradients(jax.vmap(functools.partial(forgetting, implementation="xla")), Q, K, V, GATES)
    assert_all_close(got, expected())


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_on_a_mesh(axis_type):
    is_manual, attend = axis_type is AxisType.Manual, functools.partial(forgetting, implementation="xla")
    mesh = jax.make_mesh((2, 2), ("rows", "tokens"), (AxisType.Auto if is_manual else axis_type,) * 2)
    attend = jax.shard_map(attend, in_specs=P("rows"), out_specs=P("rows")) if is_manual else attend
    with jax.set_mesh(mesh):
        tensors = jax.device_put((Q, K, V), NamedSharding(mesh, P("rows", "tokens")))
        got = with_gradients(attend, *tensors, jax.device_put(GATES, NamedSharding(mesh, P("rows"))))
    assert_all_close(got, expected())


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_a_ring_with_gates_that_are_split_too():
    def attend(q, k, v, gates, whole=lambda x: x, **options):
        return dot_product_attention(
            q, k, v, lambda: jnp.tanh(gates[..., None] - whole(gates)[..., None, :]), **options
        )

    want = with_gradients(functools.partial(attend, implementation="reference"), Q, K, V, GATES)
    with jax.set_mesh(jax.make_mesh((4,), ("tokens",), (AxisType.Explicit,))):
        args = *jax.device_put((Q, K, V), P(None, "tokens")), jax.device_put(GATES, P(None, None, "tokens"))
        got = with_gradients(functools.partial(attend, whole=lambda x: jax.reshard(x, P())), *args)
    assert_all_close(got, want)


@pytest.mark.slow
@pytest.mark.parametrize("queries", [3, 72])
def test_on_the_kernels(kernel, queries):
    (q, k, v), gates = qkv(T=queries, S=136, H=2, K=1), normal(3, 1, 2, 136, dtype="float32")
    got = with_gradients(functools.partial(forgetting, implementation=kernel), q, k, v, gates)
    wide = (x.astype(np.float32) for x in (q, k, v))
    assert_all_close(
        got, with_gradients(functools.partial(forgetting, implementation="reference"), *wide, gates), "bfloat16"
    )


@pytest.mark.slow
def test_queries_that_a_bias_hides_from_all_keys_have_no_gradient(kernel):
    (q, k, v), bias = qkv(T=256, S=64, H=2), np.where(np.arange(256)[:, None] < np.full(64, 128), -np.inf, 0)
    attend = functools.partial(dot_product_attention, bias=bias.astype(np.float32))
    got = with_gradients(functools.partial(attend, implementation=kernel), q, k, v)
    assert_all_close(got, with_gradients(functools.partial(attend, implementation="reference"), q, k, v), "bfloat16")


@pytest.mark.slow
def test_a_flax_layer_takes_functions():
    def layer(**options):
        return nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0), **options)

    x, n = Q[:, :, 0], jnp.arange(T)
    fused = layer(attention_fn=pallas_attn.flax_attention_fn(mask=lambda: n - n[:, None] > -9))
    want = layer()(x, mask=flax_masks(n) * (n - n[:, None] > -9))
    assert_close(fused(x, mask=lambda: flax_masks(n)), want, TOLERANCE["float32"])
