"""What has gone wrong for users of fused attention, on the kernels in bfloat16 and on `xla` in float32.

Generation on `xla` is in test_generation.py.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import models
from models import text
from tests.models import oracle
from tests.models.helpers import difference, flax_attention, new_model, rms_error

# The interpreter compiles each new shape of attention for seconds, so tests share shapes where they can.
SMALL = {"layers": 1, "heads": 2, "kv_heads": 2, "buckets": 8, "max_distance": 12}
ROWS, LENGTH = 2, 63


@pytest.fixture
def runtime(implementation):
    return {"implementation": implementation, "dtype": "float32" if implementation == "xla" else "bfloat16"}


def check(model, compute, expected):
    """`compute(model)` gives a dict. Each entry matches in float32, or is within twice dense attention's error."""
    actual = compute(model)
    dense = None if model.config.dtype == jnp.float32 else compute(oracle.dense(model))
    for name, x in actual.items():
        if dense:
            assert rms_error(x, expected[name]) <= 2 * rms_error(dense[name], expected[name]), name
        elif isinstance(x, models.Decoder | models.EncoderDecoder):
            assert oracle.gradient_difference(x, expected[name]) < oracle.TOLERANCE, name
        else:
            assert difference(x, expected[name]) < oracle.TOLERANCE, name
    return actual


def test_an_encoder_is_not_causal_so_texts_differ_and_rank_as_the_oracles_do(runtime):
    model, documents, expected = oracle.load("bert", **runtime), oracle.documents("bert"), oracle.expected("bert")
    first = {name: np.array(rows[:1]) for name, rows in documents.items()}
    batches = {"alone": first, "padded": oracle.padded(documents), "packed": oracle.packed(documents)}
    whole = expected["output"]
    outputs = {"alone": whole[: first["input_ids"].size], "padded": whole, "packed": whole}
    hidden = check(model, lambda model: {k: oracle.output(model, x) for k, x in batches.items()}, outputs)["packed"]

    # All open with one token, as with [CLS], so a causal encoder would give them one embedding.
    assert len({document[0] for document in documents["input_ids"]}) == 1
    firsts = hidden[np.cumsum([0, *map(len, documents["input_ids"][:-1])])]
    assert min(rms_error(firsts[i], firsts[i - 1]) for i in range(3)) > 0.2
    assert model.classify(firsts)[:, 0].argsort().tolist() == expected["scores"].argsort().tolist()


def test_starcoders_scale_is_right_in_every_layer_and_in_the_loss_in_bfloat16(implementation):
    model = oracle.load("bigcode", implementation, "bfloat16")
    documents, expected = oracle.documents("bigcode"), oracle.expected("bigcode")
    batch = oracle.packed(documents)
    logits = check(model, lambda model: oracle.every_layer(model, batch), expected)["output"]

    predicts = np.diff(batch["segment_ids"][0])[: len(logits)] == 0
    labels = batch["input_ids"][0, 1 : len(logits) + 1]
    losses = lambda logits: optax.softmax_cross_entropy_with_integer_labels(logits, labels)[predicts]
    exact, dense = losses(expected["output"]), losses(oracle.output(oracle.dense(model), batch))
    assert rms_error(losses(logits), exact) <= 2 * rms_error(dense, exact)
    # Dense attention's errors may cancel in the mean by luck, so the bound is on their sizes.
    assert abs(models.loss(model, batch) - expected["objective"]) <= 2 * abs(dense - exact).mean()


@pytest.mark.parametrize("beams", [1, 5])
def test_starcoders_cached_decoding_equals_uncached_decoding_in_bfloat16(kernel, beams):
    model, prompt = oracle.load("bigcode", kernel, "bfloat16"), oracle.documents("bigcode")["input_ids"][:1]
    generate = functools.partial(models.generate, model, prompt, max_new_tokens=3, num_beams=beams, end_tokens=())
    cached = generate().tolist()
    assert cached == generate(use_cache=False).tolist()
    assert cached == oracle.expected("bigcode")["endless" if beams == 1 else "three-step beams"][:1, :3].tolist()


def test_blooms_left_padded_batch_generates_what_each_prompt_generates_alone(kernel):
    model, prompts = oracle.load("bloom", kernel, "bfloat16"), oracle.documents("bloom")["input_ids"][:2]
    generate = functools.partial(models.generate, model, max_new_tokens=2, end_tokens=())
    together = generate(**text.pad(prompts, left=True)).tolist()
    assert len(prompts[1]) < len(prompts[0])
    assert together[1:] == generate(prompts[1:]).tolist()
    assert together == oracle.expected("bloom")["endless"][:2, :2].tolist()


def test_a_token_changes_no_earlier_logit_and_gets_no_gradient_from_one(runtime):
    model = new_model(**SMALL | {"layers": 2, "tied": False} | runtime)
    tokens, column = np.arange(ROWS * LENGTH).reshape(ROWS, LENGTH), 20

    @jax.jit
    def run(tokens):
        logits, pull_back = jax.vjp(lambda model: model(tokens), model)
        [gradients] = pull_back(jnp.zeros_like(logits).at[0, :column].set(jnp.cos(logits[0, :column])))
        return logits, gradients.embeddings.tokens.embedding[...]

    before, gradient = jax.device_get(run(tokens))
    after, _ = jax.device_get(run(np.where(tokens == column, 200, tokens)))
    assert before[0, :column].tobytes() == after[0, :column].tobytes()
    assert before[1].tobytes() == after[1].tobytes()
    assert (before[0, column:] != after[0, column:]).any(-1).all()
    # No token occurs twice, so a row of the table has the gradient of one position.
    assert np.flatnonzero(gradient.any(-1)).tolist() == list(range(column))


def last_losses_on_random_bits(steps=12, **runtime):
    batches = ({"input_ids": x} for x in np.random.default_rng(0).integers(2, size=(steps, ROWS, LENGTH)))
    model = new_model(**SMALL | {"vocab_size": 2, "tied": False} | runtime)
    return np.mean(models.train(model, batches, steps, optimizer=optax.adam(1e-2), progress=False)[1][-4:])


def test_loss_on_random_tokens_does_not_fall_below_chance(runtime):
    assert last_losses_on_random_bits(**runtime) > 0.97 * np.log(2)


def test_loss_on_random_tokens_does_fall_below_chance_when_tokens_mix():
    def leaking(query, key, value, **options):
        return flax_attention(query, key, value, **options) + jnp.roll(value, -1, axis=1)

    assert last_losses_on_random_bits(attention_fn=leaking) < 0.5 * np.log(2)


@jax.jit
def logits_and_gradients(model, batch):
    logits, pull_back = jax.vjp(lambda model: model(**batch), model)
    return logits, *pull_back(oracle.loss_slope(logits, batch))


def outputs_and_gradients(model, batch):
    logits, gradients = jax.device_get(logits_and_gradients(model, batch))
    return {"output": logits[oracle.real_tokens(batch)], "gradients": gradients}


def with_biases(results):
    gradients = results["gradients"]
    stacks = [gradients.encoder, gradients.decoder] if hasattr(gradients, "encoder") else [gradients.decoder]
    return results | {
        f"bias {i}": np.concatenate([x.ravel() for x in jax.tree.leaves(stack.bias)]) for i, stack in enumerate(stacks)
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "t5-gated", "switch"])
def test_t5s_bias_and_its_gradient_match_at_odd_lengths(runtime, name):
    batch = oracle.packed(oracle.documents(name))
    assert all(x.shape[1] % 2 for x in batch.values())
    expected = with_biases({"output": oracle.expected(name)["output"], "gradients": oracle.expected_gradients(name)})
    model = oracle.load(name, **runtime)
    if model.config.activation == "relu" and runtime["dtype"] == "bfloat16":
        # Rounding flips a few ReLUs, under dense attention too, and which ones it flips decides the gradients' error.
        check(model, lambda model: {"output": oracle.output(model, batch)}, expected)
    else:
        check(model, lambda model: with_biases(outputs_and_gradients(model, batch)), expected)


@pytest.mark.slow
def test_a_bias_from_a_learned_network_and_its_gradient_match_at_odd_lengths(runtime):
    model, batch = new_model(**SMALL, positions="fire", **runtime), oracle.packed(oracle.documents("llama"))
    compute = lambda model: with_biases(outputs_and_gradients(model, batch))
    check(model, compute, compute(oracle.dense(model).replace(dtype="float32")))


@pytest.mark.parametrize("positions", ["t5", "fire"])
@pytest.mark.slow
def test_training_with_a_learned_bias_follows_reference(runtime, positions):
    if positions == "t5":
        # A Switch encoder only in float32: in bfloat16 rounding reroutes tokens, under dense attention too.
        experts = models.Experts(3, 3, (0,), ()) if runtime["dtype"] == "float32" else None
        # It flips ReLUs as well, so the activation is smooth.
        model = new_model(models.EncoderDecoder, **SMALL, experts=experts, activation="gelu", **runtime)
    else:
        model = new_model(**SMALL, positions="fire", **runtime)
    batch, steps = oracle.packed(oracle.documents("t5" if positions == "t5" else "llama")), 4

    def run(model):
        trained, losses = models.train(model, [batch] * steps, steps, optimizer=optax.sgd(0.1), progress=False)
        return np.array(losses), jax.tree.map(np.subtract, trained.decoder.bias, model.decoder.bias)

    (losses, moved), (reference, reference_moved) = run(model), run(model.replace(implementation="reference"))
    rounding = max(float(jnp.finfo(model.config.dtype).eps), 1e-5)
    assert (np.diff(losses) < 0).all()
    np.testing.assert_allclose(losses, reference, rtol=rounding)
    assert rms_error(moved, reference_moved) < 16 * rounding
