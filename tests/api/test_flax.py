"""The adapter inside Flax's layers, against the same layers with Flax's own attention."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from pallas_attn import ALiBi, AttentionInputs, RelativeBias, dot_product_attention, flax_adapter, flax_attention_fn
from tests.support.compare import assert_close, normal, runs

X = normal(0, 2, 24, 32)
IDS = np.stack([runs((0, 10), (1, 14)), runs((0, 24))])


def nnx_layer(**options):
    return nnx.MultiHeadAttention(2, 32, **{"decode": False, "dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)} | options)


def test_nnx_with_segments_and_a_learned_bias(implementation):
    ours = nnx_layer(num_kv_heads=1, attention_fn=flax_attention_fn(is_causal=True, implementation=implementation))
    mask = nnx.combine_masks(nnx.make_attention_mask(IDS, IDS, jnp.equal), nnx.make_causal_mask(IDS))

    def theirs(bias):
        return nnx_layer(num_kv_heads=1, attention_fn=functools.partial(nnx.dot_product_attention, bias=bias))(
            X, mask=mask
        )

    bias = normal(1, 1, 2, 24, 24)
    got, pull = jax.vjp(lambda bias: ours(X, mask=AttentionInputs(segment_ids=IDS, bias=bias)), bias)
    want, their_pull = jax.vjp(theirs, bias)
    assert_close(got, want, 2e-2)
    assert_close(pull(X)[0], their_pull(X)[0], 2e-2)


def test_linen_with_a_float_mask(implementation):
    layer = functools.partial(linen.MultiHeadDotProductAttention, 2, dtype=jnp.bfloat16)
    weights, mask = layer().init(jax.random.key(0), X), linen.make_attention_mask(IDS, IDS, jnp.equal)
    ours = layer(attention_fn=flax_attention_fn(implementation=implementation))
    assert_close(ours.apply(weights, X, mask=mask), layer().apply(weights, X, mask=mask), 2e-2)
    np.testing.assert_array_equal(
        ours.apply(weights, X, mask=AttentionInputs(mask=mask != 0)), ours.apply(weights, X, mask=mask)
    )


@pytest.mark.slow
def test_masks_and_biases_may_be_functions():
    n, gates = jnp.arange(24), normal(1, 2, 2, 24, dtype="float32")
    prefix = lambda: (n <= n[:, None]) | (n < 5)
    documents = lambda: nnx.make_attention_mask(IDS, IDS, jnp.equal)  # Floats.
    near = lambda: -0.1 * abs(n - n[:, None])
    ours = nnx_layer(attention_fn=flax_attention_fn(mask=prefix, bias=near), dtype=jnp.float32)

    def with_functions(gates):
        inputs = AttentionInputs(mask=lambda: documents() != 0, bias=lambda: gates[..., None] * gates[..., None, :])
        return jax.checkpoint(lambda inputs: ours(X, mask=inputs))(inputs)

    def theirs(gates):
        attention_fn = functools.partial(
            nnx.dot_product_attention, bias=near() + gates[..., None] * gates[..., None, :]
        )
        return nnx_layer(attention_fn=attention_fn, dtype=jnp.float32)(X, mask=documents() * prefix())

    def with_gradient(f):
        return jax.jit(lambda gates: (f(gates), jax.grad(lambda gates: (f(gates) * X).sum())(gates)))(gates)

    for got, want in zip(with_gradient(with_functions), with_gradient(theirs), strict=True):
        assert_close(got, want, 1e-4)
    assert_close(jax.jit(lambda: ours(X, mask=documents))(), jax.jit(theirs)(0 * gates), 1e-4)


@pytest.mark.parametrize("as_function", ["option", "layer's"])
def test_a_function_beside_another_mask_stores_nothing_of_the_scores_size(as_function):
    tokens = 16384

    def attend(x, is_real):
        causal = lambda: jnp.tri(tokens, dtype=bool)
        option, mask = (causal, is_real) if as_function == "option" else (is_real, causal)
        return nnx_layer(attention_fn=flax_attention_fn(mask=option, implementation="xla"))(x, mask=mask)

    shapes = jax.ShapeDtypeStruct((1, tokens, 32), jnp.bfloat16), jax.ShapeDtypeStruct((tokens,), bool)
    assert jax.jit(attend).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < tokens**2 / 4


def test_decoding_from_the_layers_cache_matches_the_causal_pass():
    layer = nnx_layer(attention_fn=flax_attention_fn(implementation="xla"), dtype=jnp.float32)
    layer.init_cache((2, 6, 32))
    steps = [layer(X[:, i : i + 1], decode=True, is_causal=True) for i in range(6)]
    assert_close(jnp.concatenate(steps, 1), nnx_layer(dtype=jnp.float32)(X[:, :6], is_causal=True), 1e-5)


POSITIONAL = {
    "causal": {"is_causal": True},
    "window": {"local_window_size": (2, 0)},
    "alibi": {"bias": ALiBi(np.float32([1, 0.25]))},
    "relative": {"bias": RelativeBias(normal(2, 2, 7, dtype="float32"))},
}
STEPS, CAPACITY = 7, 12
# The first row is padded in front, and the second behind its prompt, so some tokens do not see themselves.
IS_REAL = np.array([[0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 1, 1, 1, 1, 1, 1, 1]], bool)


def dense_attention_fn(attention_fn, local_window_size=(STEPS, 0), bias=None, is_causal=True):
    """Flax's own attention, with the rules as one dense bias."""
    distance = np.arange(STEPS) - np.arange(STEPS)[:, None]
    dense = np.zeros((1, 2, STEPS, STEPS), np.float32)
    if isinstance(bias, ALiBi):
        dense -= bias.slopes[:, None, None] * abs(distance)
    if isinstance(bias, RelativeBias):
        dense += bias.table[:, 3 + distance.clip(-3, 3)]
    return functools.partial(
        attention_fn, bias=np.where((distance <= 0) & (distance >= -local_window_size[0]), dense, -1e9)
    )


@pytest.mark.parametrize("name", POSITIONAL)
def test_nnx_decodes_with_positions_from_a_partly_filled_cache(name):
    attention_fn = flax_attention_fn(**POSITIONAL[name], query_offset="last_visible", implementation="reference")
    layer = nnx_layer(attention_fn=attention_fn, dtype=jnp.float32)
    layer.init_cache((2, CAPACITY, 32))
    step = nnx.jit(lambda layer, x: layer(x, mask=IS_REAL[:, None, None], decode=True))
    got = jnp.concatenate([step(layer, X[:, i : i + 1]) for i in range(STEPS)], 1)

    theirs = nnx_layer(
        attention_fn=dense_attention_fn(nnx.dot_product_attention, **POSITIONAL[name]), dtype=jnp.float32
    )
    want = theirs(X[:, :STEPS], mask=IS_REAL[:, None, None, :STEPS])
    assert_close(got[0, 1:], want[0, 1:], 1e-5)  # The first row's first token sees nothing.
    assert_close(got[1], want[1], 1e-5)


def test_one_linen_layer_trains_and_decodes_with_a_window():
    layer = functools.partial(linen.MultiHeadDotProductAttention, 2)
    ours = functools.partial(layer, attention_fn=flax_attention_fn(**POSITIONAL["window"], query_offset="last_visible"))
    variables = jax.jit(ours(decode=True).init)(jax.random.key(0), X[:, :CAPACITY])

    def step(cache, x):
        y, changed = ours(decode=True).apply(variables | cache, x[:, None], mutable="cache")
        return changed, y[:, 0]

    _, steps = jax.lax.scan(step, {"cache": variables["cache"]}, X[:, :STEPS].swapaxes(0, 1))
    theirs = layer(attention_fn=dense_attention_fn(linen.dot_product_attention, **POSITIONAL["window"]))
    want = jax.jit(theirs.apply)(variables, X[:, :STEPS])
    assert_close(steps.swapaxes(0, 1), want, 1e-5)
    assert_close(jax.jit(ours().apply)(variables, X[:, :STEPS]), want, 1e-5)


@pytest.mark.parametrize("options", [*POSITIONAL.values(), {"bias": lambda: ALiBi.standard(2)}])
def test_a_position_is_not_guessed_while_decoding(options):
    layer = nnx_layer(attention_fn=flax_attention_fn(**options))
    layer.init_cache((2, CAPACITY, 32), jnp.bfloat16)
    with pytest.raises(ValueError, match="query_offset='last_visible'"):
        layer(X[:, :1], decode=True)


def test_attention_inputs_while_decoding_get_advice():
    layer, inputs = nnx_layer(attention_fn=flax_attention_fn()), AttentionInputs(bias=ALiBi.standard(2))
    layer.init_cache((2, CAPACITY, 32), jnp.bfloat16)
    with pytest.raises(TypeError, match=r"decode=True.*flax_attention_fn"):
        layer(X[:, :1], mask=inputs, decode=True)
    assert not hasattr(inputs, "ndim")


def test_layers_built_alike_trace_once_and_survive_pickling():
    def layer(slope, window=3):
        return nnx_layer(attention_fn=flax_attention_fn(bias=ALiBi(jnp.full(2, slope)), local_window_size=window))

    traced = []
    run = jax.jit(lambda layer: traced.append(layer.attention_fn))
    for alike in (layer(1.0), layer(1.0), pickle.loads(pickle.dumps(layer(1.0)))):
        run(alike)
    assert len(traced) == 1
    run(layer(2.0))
    run(layer(1.0, window=4))
    assert len(traced) == 3


def test_traced_options_are_equal_only_to_themselves():
    def compare(a, b):
        assert flax_attention_fn(sinks=a) == flax_attention_fn(sinks=a) != flax_attention_fn(sinks=b)

    jax.eval_shape(compare, np.ones(2), np.ones(2))


@pytest.mark.parametrize(
    ("of_the_layer", "option", "expected"),
    [(None, None, None), ("highest", None, "highest"), ("high", "highest", "highest")],
)
def test_precision_follows_the_layer_unless_it_is_an_option(of_the_layer, option, expected, monkeypatch):
    attention_fn, given = flax_attention_fn(precision=option), []

    def spy(*tensors, precision, **options):
        given.append(precision)
        return dot_product_attention(*tensors, precision=precision, **options)

    monkeypatch.setattr(flax_adapter, "dot_product_attention", spy)
    jax.eval_shape(nnx_layer(attention_fn=attention_fn, precision=of_the_layer, dtype=None), X)
    layer = linen.MultiHeadDotProductAttention(2, attention_fn=attention_fn, precision=of_the_layer)
    jax.eval_shape(layer.init, jax.random.key(0), X)
    assert given == [expected, expected]


def test_dropout_follows_the_layer():
    layer = nnx_layer(attention_fn=flax_attention_fn(), dropout_rate=0.5, broadcast_dropout=True)
    twins = jnp.stack([X[0], X[0]])
    assert_close(layer(twins, deterministic=True), nnx_layer()(twins), 2e-2)
    first, second = (layer(twins, deterministic=False) for _ in range(2))
    assert (first != second).mean() > 0.9
    assert (first[0] == first[1]).all()
    layer.broadcast_dropout = False
    assert (jnp.not_equal(*layer(twins, deterministic=False))).mean() > 0.9


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(ValueError, match="sow_weights"):
        nnx_layer(attention_fn=flax_attention_fn())(X, sow_weights=True)
    with pytest.raises(TypeError, match="causal"):
        flax_attention_fn(causal=True)
    with pytest.raises(ValueError, match="last_visible"):
        flax_attention_fn(query_offset="last")
    with pytest.raises(ValueError, match="segment_ids"):
        nnx_layer(attention_fn=flax_attention_fn(segment_ids=IDS))(X, mask=AttentionInputs(segment_ids=IDS))


@pytest.mark.parametrize("fixed", [None, np.ones((24, 24), bool)], ids=["alone", "with another"])
def test_an_additive_mask_is_not_read_inside_out(fixed):
    additive = np.where(np.tri(24), 0, -np.inf)
    with pytest.raises(TypeError, match="mask must be boolean"):
        nnx_layer(attention_fn=flax_attention_fn(mask=fixed))(X, mask=AttentionInputs(mask=additive))
