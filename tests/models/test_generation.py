import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import models
from models import text
from models.generation import search
from tests.models import oracle
from tests.models.helpers import difference, new_model

SEARCHES = {"greedy": {}, "beams": {"num_beams": 5}, "short beams": {"num_beams": 5, "length_penalty": 0.0}}


@pytest.mark.parametrize(
    ("name", "kind", "left"),
    [
        pytest.param("llama", "greedy", False, marks=pytest.mark.slow),
        pytest.param("bigcode", "beams", True, marks=pytest.mark.slow),
        pytest.param("bloom", "short beams", True, marks=pytest.mark.slow),
        pytest.param("switch", "beams", False, marks=pytest.mark.slow),
        ("gemma3", "beams", True),
        pytest.param("mistral", "greedy", False, marks=pytest.mark.slow),
        pytest.param("qwen2", "greedy", True, marks=pytest.mark.slow),
        pytest.param("qwen3", "short beams", False, marks=pytest.mark.slow),
        pytest.param("gemma2", "greedy", True, marks=pytest.mark.slow),
    ],
)
def test_a_padded_batch_generates_what_the_oracle_does(name, kind, left):
    expected, batch = oracle.expected(name), text.pad(oracle.documents(name)["input_ids"], left=left)
    found = models.generate(oracle.load(name), **batch, max_new_tokens=6, end_tokens=expected["end"], **SEARCHES[kind])
    assert found.tolist() == expected[kind].tolist()


@pytest.mark.parametrize("name", ["gpt2", pytest.param("switch", marks=pytest.mark.slow), "fire"])
def test_chunks_of_any_length_and_padding_extend_a_cache_to_the_uncached_logits(name):
    model = new_model(positions="fire", max_distance=4, layers=1) if name == "fire" else oracle.load(name)
    documents = oracle.documents("switch" if name == "switch" else "gpt2")
    rows = documents.get("decoder_input_ids", documents["input_ids"])
    whole = np.asarray(model(**oracle.padded(documents)))
    memory = model.encode(**text.pad(documents["input_ids"])) if name == "switch" else None
    cache, done = model.init_cache(3, 20), np.zeros(3, int)
    # Slots not yet written must never be read.
    cache = jax.tree.map(lambda x: x * jnp.nan if x.ndim == 4 else x, cache)
    for sizes, left in [((5, 1, 3), True), ((1, 2, 5), False), ((5, 2, 1), True)]:
        chunks = [row[start : start + size] for row, start, size in zip(rows, done, sizes, strict=True)]
        logits, cache = model.extend(cache, **text.pad(chunks, left=left), memory=memory)
        done += sizes
        assert cache.lengths.tolist() == done.tolist()
        assert difference(logits, whole[range(3), done - 1]) < 1e-5


def test_capacity_is_rounded_up_and_overflow_is_an_error_under_jit_too():
    model = new_model(layers=1, implementation="reference")
    assert [model.init_cache(1, n).capacity for n in (1, 128, 129)] == [128, 128, 256]
    _, full = model.extend(model.init_cache(1, 100), np.ones((1, 128), int))
    with pytest.raises(ValueError, match="a row needs 129 slots and its capacity is 128"):
        model.extend(full, [[1]])
    with pytest.raises(Exception, match="a row needs 129 slots and its capacity is 128"):
        jax.block_until_ready(jax.jit(lambda cache: model.extend(cache, [[1]]))(full))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [(1, None, 1, [2, 4, 1, 3]), (0.5, None, 1, [4, 16, 1, 9]), (1, 3, 1, [2, 4, 0, 3]), (1, None, 0.6, [0, 4, 0, 3])],
)
def test_sampling_draws_from_the_distribution_asked_for(temperature, top_k, top_p, weights):
    plan = search.Search.checked(
        steps=1, end_tokens=(), beams=1, length_penalty=1.0, temperature=temperature, top_k=top_k, top_p=top_p
    )
    tokens = jax.jit(plan.choose)(np.log(np.tile([2.0, 4, 1, 3], (20_000, 1))), jax.random.key(0))
    shares = np.bincount(tokens, minlength=4) / len(tokens)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), rtol=0.1)


def test_sampling_depends_on_the_key_alone_and_differs_between_rows():
    model = new_model(layers=1, implementation="reference")
    sample = functools.partial(models.generate, model, [[1, 2], [1, 2]], max_new_tokens=8, temperature=2.0)
    first, again, other = (sample(key=jax.random.key(seed)).tolist() for seed in (0, 0, 1))
    assert first == again != other
    assert first[0] != first[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 0}, "max_new_tokens must be at least 1"),
        ({"max_new_tokens": 31}, "positions for 32 tokens, but a document needs 33"),
        ({"temperature": 1.0}, "needs a key"),
        ({"temperature": 1.0, "num_beams": 2}, "Beam search does not sample"),
        ({"top_k": 5}, "need a temperature"),
        ({"attention_mask": [[0, 0, 0]]}, "row 0 is all padding"),
        ({"attention_mask": [[1, 0, 1]]}, "row 0 one resumes at column 2"),
    ],
)
def test_a_bad_request_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        models.generate(oracle.load("gpt2"), [[1, 2, 3]], **{"max_new_tokens": 2} | options)


@pytest.mark.parametrize("num_beams", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_logits_that_turn_nan_on_the_way_are_an_error_and_not_a_token(num_beams):
    model = new_model(layers=1, positions="learned", max_positions=4, implementation="reference")
    generate = functools.partial(models.generate, max_new_tokens=4, num_beams=num_beams)
    with pytest.raises(Exception, match="logits are not finite"):
        jax.block_until_ready(jax.jit(generate)(model, np.array([[1, 2]])))
    with pytest.raises(ValueError, match="logits are not finite"):
        generate(jax.tree.map(lambda x: x * np.nan, model), [[1]])


@pytest.mark.slow
def test_extreme_search_settings_reach_their_limits():
    generate = functools.partial(models.generate, new_model(layers=1, implementation="reference"), [[1, 2]])
    greedy = generate(max_new_tokens=8).tolist()
    assert generate(max_new_tokens=8, temperature=1e-45, key=jax.random.key(0)).tolist() == greedy
    # With no end token all beams are equally long, so the penalty changes nothing.
    beams = [generate(max_new_tokens=8, num_beams=2, length_penalty=x).tolist() for x in (-50.0, 1.0)]
    assert beams[0] == beams[1]


def test_another_models_cache_is_refused():
    with pytest.raises(ValueError, match="this model needs"):
        new_model(layers=1).extend(new_model().init_cache(1, 8), [[1]])


def test_a_new_prompt_length_or_temperature_compiles_nothing(caplog):
    model, key = new_model(layers=1, implementation="reference"), jax.random.key(0)
    sample = functools.partial(models.generate, model, max_new_tokens=3, key=key)
    sample([[1, 2, 3]], temperature=0.7, top_p=0.9)
    with jax.log_compiles():
        for length, temperature, top_p in [(1, 1, 0.5), (17, 0.2, 0.95), (32, 3.0, 0.9)]:
            sample([[1] * length], temperature=temperature, top_p=top_p)
        assert "Compiling" not in caplog.text
        sample([[1] * 33], temperature=0.7, top_p=0.9)
        assert "Compiling" in caplog.text


@pytest.mark.parametrize(
    ("lengths", "groups"),
    [
        ([5, 900, *[7] * 3], [[1], [0, 2, 3, 4]]),
        ([5, 90, 7, 30], [[0, 1, 2, 3]]),
        ([4000, 3000, 900, 800, 9, 8], [[0, 1], [2, 3], [4, 5]]),
    ],
)
def test_prompts_are_run_apart_only_where_padding_them_would_be_costly(lengths, groups):
    assert text.by_length([[1] * length for length in lengths]) == groups
