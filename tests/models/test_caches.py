"""Sliding and 8-bit caches, against the same model run without one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import models
from models import text
from tests.models import oracle
from tests.models.helpers import difference, new_model, rms_error, unfused_attention

# For each step, the tokens that each of three rows gets: a prefill that is longer than the window in one row, single
# tokens across the wrap, a step that leaves a row out, and several tokens at once.
STEPS = [(9, 1, 4), (1, 1, 1), (1, 0, 1), (1, 1, 1), (2, 3, 1), (7, 1, 5)]


def in_steps(model, rows, steps, cache):
    """The logits after every token, as the fixtures hold them."""
    done, logits = np.zeros(len(rows), int), [[] for _ in rows]
    for step, sizes in enumerate(steps):
        chunks = [row[start : start + size] for row, start, size in zip(rows, done, sizes, strict=True)]
        batch = text.pad(chunks, left=step % 2)
        new, cache = model.extend(cache, **batch, all_logits=True)
        assert not np.asarray(new)[~batch["attention_mask"]].any()
        for found, x, real in zip(logits, np.asarray(new), batch["attention_mask"], strict=True):
            found.extend(x[real])
        done += sizes
    return np.concatenate(logits)


def poisoned(cache):
    """Slots not yet written must never be read."""
    return jax.tree.map(lambda x: x * jnp.nan if x.ndim == 4 and jnp.issubdtype(x.dtype, jnp.floating) else x, cache)


@pytest.mark.parametrize("name", ["mistral", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_a_sliding_cache_gives_the_oracles_logits_for_every_token(name):
    model = oracle.load(name)
    logits = in_steps(model, oracle.documents(name)["input_ids"], STEPS, poisoned(model.init_cache(3, 21)))
    assert difference(logits, oracle.expected(name)["output"]) < oracle.TOLERANCE


def test_a_sliding_cache_on_the_kernels_is_as_accurate_as_unfused_attention(kernel):
    model, documents = oracle.load("mistral", kernel, "bfloat16"), oracle.documents("mistral")
    steps = [(9, 1, 4), (1, 1, 1), (1, 0, 1), (1, 1, 1), (9, 4, 6)]
    logits = in_steps(model, documents["input_ids"], steps, poisoned(model.init_cache(3, 21)))
    dense, exact = oracle.output(oracle.unfused(model), oracle.packed(documents)), oracle.expected("mistral")["output"]
    assert rms_error(logits, exact) <= 2 * rms_error(dense, exact)


@pytest.mark.slow
@pytest.mark.parametrize(("positions", "reach"), [("alibi", 3), ("rotary", 0), ("rotary", 127), ("t5", 130)])
def test_any_window_wraps_many_times_under_any_positions(positions, reach):
    sliding = models.Sliding(reach=reach, layers=(0,))
    model = new_model(layers=1, positions=positions, sliding=sliding, implementation="reference")
    steps = [(140, 126), (1, 1), (1, 1), (1, 1), (140, 3), (1, 1)]
    rows = [np.random.default_rng(0).integers(257, size=length) for length in np.sum(steps, 0)]
    logits = in_steps(model, rows, steps, poisoned(model.init_cache(2, 284)))
    assert difference(logits, oracle.output(model, text.pad(rows))) < 1e-5


def test_a_sliding_layer_keeps_only_its_window():
    cache = jax.eval_shape(lambda model: model.init_cache(1, 100_000), oracle.load("gemma2"))
    assert [layer.key.shape[1] for layer in cache.layers] == [128, cache.capacity]


def test_a_cache_for_other_windows_is_refused():
    with pytest.raises(ValueError, match=r"windows \[5, 5\]; this model needs \[5, None\]"):
        oracle.load("gemma2").extend(oracle.load("mistral").init_cache(1, 8), [[1]])


@pytest.mark.slow
def test_a_rejected_draft_leaves_no_trace_in_the_cache_that_it_extended():
    model, [row, *_] = oracle.load("mistral"), oracle.documents("mistral")["input_ids"]
    expected = oracle.expected("mistral")["output"]
    _, cache = model.extend(model.init_cache(1, 21), [row[:7]])
    draft = [[*row[7:9], 0, 0, 0, 0, 0]]
    logits, _ = model.extend(cache, draft, all_logits=True)
    assert difference(logits[0, :2], expected[7:9]) < oracle.TOLERANCE
    _, cache = model.extend(cache, draft, [[1, 1, 0, 0, 0, 0, 0]])
    logits, _ = model.extend(cache, [row[9:16]], all_logits=True)
    assert difference(logits[0], expected[9:16]) < oracle.TOLERANCE


def on_rounded_keys_and_values(model, dtype):
    """Unfused attention over what an 8-bit cache should stand for."""
    info = jnp.iinfo if dtype == "int8" else jnp.finfo

    def rounded(x):
        unit = abs(x).max(-1, keepdims=True).astype(jnp.float32) / float(info(dtype).max)
        return ((jnp.rint(x / unit) if dtype == "int8" else (x / unit).astype(dtype)).astype(unit.dtype) * unit).astype(
            x.dtype
        )

    def attention(query, key, value, **options):
        return unfused_attention(query, rounded(key), rounded(value), **options)

    return model.replace(implementation=None, attention_fn=attention)


@pytest.mark.parametrize("dtype", ["int8", pytest.param("float8_e4m3fn", marks=pytest.mark.slow)])
def test_an_8_bit_cache_loses_no_more_than_rounding_its_keys_and_values_does(implementation, dtype):
    model = oracle.load("qwen3", implementation, "float32" if implementation == "xla" else "bfloat16")
    documents, cache = oracle.documents("qwen3"), model.init_cache(3, 21, dtype)
    assert all(x.values.dtype == dtype for layer in cache.layers for x in (layer.key, layer.value))
    steps = [(9, 1, 4), (1, 1, 1), (1, 0, 1), (1, 1, 1), (9, 4, 6)]
    logits = in_steps(model, documents["input_ids"], steps, poisoned(cache))
    rounded = oracle.output(on_rounded_keys_and_values(model, dtype), oracle.packed(documents))
    exact = oracle.expected("qwen3")["output"]
    assert rms_error(logits, exact) < 1.5 * rms_error(rounded, exact) < (0.03 if dtype == "int8" else 0.1)
    if implementation == "xla":  # A value that falls between two steps may round either way.
        assert rms_error(logits, rounded) < 0.1 * rms_error(rounded, exact)


@pytest.mark.slow
def test_beam_search_keeps_an_8_bit_cache():
    prompts, expected = text.pad(oracle.documents("qwen3")["input_ids"]), oracle.expected("qwen3")["three-step beams"]
    found = models.generate(
        oracle.load("qwen3"), **prompts, max_new_tokens=3, num_beams=5, end_tokens=(), cache_dtype="int8"
    )
    assert found.tolist() == expected.tolist()


def test_a_cache_of_another_dtype_is_refused():
    with pytest.raises(ValueError, match="A cache holds int8, float8_e4m3fn or the model's float32, got uint8"):
        oracle.load("qwen3").init_cache(1, 8, "uint8")
    with pytest.raises(ValueError, match="cache_dtype needs a cache"):
        models.generate(oracle.load("qwen3"), [[1]], max_new_tokens=1, use_cache=False, cache_dtype="int8")
