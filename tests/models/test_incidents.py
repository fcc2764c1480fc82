"""What has gone wrong for users of fused attention. Each runs on `xla` in float32 and on the kernels in bfloat16."""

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

SMALL = {"layers": 1, "heads": 2, "kv_heads": 1}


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


@pytest.mark.parametrize("layout", ["alone", "padded", "packed"])
def test_an_encoder_is_not_causal_so_texts_differ_and_rank_as_the_oracles_do(runtime, layout):
    model, documents, expected = oracle.load("bert", **runtime), oracle.documents("bert"), oracle.expected("bert")
    batches = oracle.alone(documents) if layout == "alone" else [getattr(oracle, layout)(documents)]
    compute = lambda model: {"output": np.concatenate([oracle.output(model, batch) for batch in batches])}
    hidden = check(model, compute, expected)["output"]

    # All open with one token, as with [CLS], so a causal encoder would give them one embedding.
    assert len({document[0] for document in documents["input_ids"]}) == 1
    firsts = hidden[np.cumsum([0, *map(len, documents["input_ids"][:-1])])]
    assert min(rms_error(firsts[i], firsts[i - 1]) for i in range(3)) > 0.2
    assert model.classify(firsts)[:, 0].argsort().tolist() == expected["scores"].argsort().tolist()


@pytest.mark.parametrize("name", ["bigcode", "gpt2"])
def test_starcoders_scale_is_right_in_every_layer_and_in_the_loss_in_bfloat16(implementation, name):
    model, documents, expected = (
        oracle.load(name, implementation, "bfloat16"),
        oracle.documents(name),
        oracle.expected(name),
    )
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
def test_starcoders_cached_decoding_equals_uncached_decoding_in_bfloat16(implementation, beams):
    model, prompt = oracle.load("bigcode", implementation, "bfloat16"), oracle.documents("bigcode")["input_ids"][:1]
    generate = functools.partial(models.generate, model, prompt, max_new_tokens=3, num_beams=beams, end_tokens=())
    cached = generate().tolist()
    assert cached == generate(use_cache=False).tolist()
    assert cached == oracle.expected("bigcode")["endless" if beams == 1 else "three-step beams"][:1, :3].tolist()


def test_blooms_left_padded_batch_generates_what_each_prompt_generates_alone(runtime):
    model, prompts = oracle.load("bloom", **runtime), oracle.documents("bloom")["input_ids"][:2]
    generate = functools.partial(models.generate, model, max_new_tokens=2, end_tokens=())
    together = generate(**text.pad(prompts, left=True)).tolist()
    assert together == [generate([prompt])[0].tolist() for prompt in prompts]
    assert together == oracle.expected("bloom")["endless"][:2, :2].tolist()


def test_a_token_changes_no_earlier_logit_and_gets_no_gradient_from_one(runtime):
    model = new_model(**SMALL | {"layers": 2, "tied": False} | runtime)
    tokens, column = np.arange(2 * 37).reshape(2, 37), 20
    changed = tokens.copy()
    changed[0, column] = 200
    before, after = np.asarray(model(tokens)), np.asarray(model(changed))
    assert before[0, :column].tobytes() == after[0, :column].tobytes()
    assert before[1].tobytes() == after[1].tobytes()
    assert (before[0, column:] != after[0, column:]).any(-1).all()

    # No token occurs twice, so a row of the table has the gradient of one position.
    gradients = jax.grad(lambda model: jnp.sin(model(tokens)[0, :column]).sum())(model)
    reached = np.asarray(gradients.embeddings.tokens.embedding[...]).any(-1)
    assert np.flatnonzero(reached).tolist() == list(range(column))


def last_losses_on_random_bits(steps=12, **runtime):
    batches = ({"input_ids": x} for x in np.random.default_rng(0).integers(2, size=(steps, 1, 127)))
    model = new_model(**SMALL | {"vocab_size": 2, "tied": False} | runtime)
    return np.mean(models.train(model, batches, steps, optimizer=optax.adam(1e-2), progress=False)[1][-4:])


def test_loss_on_random_tokens_does_not_fall_below_chance(runtime):
    assert last_losses_on_random_bits(**runtime) > 0.97 * np.log(2)


def test_loss_on_random_tokens_does_fall_below_chance_when_tokens_mix():
    def leaking(query, key, value, **options):
        return flax_attention(query, key, value, **options) + jnp.roll(value, -1, axis=1)

    assert last_losses_on_random_bits(attention_fn=leaking) < 0.5 * np.log(2)


def outputs_and_gradients(model, batch):
    logits, pull_back = jax.vjp(lambda model: model(**batch), model)
    return {
        "output": np.asarray(logits)[oracle.real_tokens(batch)],
        "gradients": pull_back(oracle.loss_slope(logits, batch))[0],
    }


def with_biases(results):
    gradients = results["gradients"]
    stacks = [gradients.encoder, gradients.decoder] if hasattr(gradients, "encoder") else [gradients.decoder]
    return results | {
        f"bias {i}": np.concatenate([x.ravel() for x in jax.tree.leaves(stack.bias)]) for i, stack in enumerate(stacks)
    }


@pytest.mark.parametrize("name", ["t5", "switch"])
def test_t5s_bias_and_its_gradient_match_at_odd_lengths(runtime, name):
    batch = oracle.packed(oracle.documents(name))
    assert all(x.shape[1] % 2 for x in batch.values())
    expected = with_biases({"output": oracle.expected(name)["output"], "gradients": oracle.expected_gradients(name)})
    check(oracle.load(name, **runtime), lambda model: with_biases(outputs_and_gradients(model, batch)), expected)


def test_a_bias_from_a_learned_network_and_its_gradient_match_at_odd_lengths(runtime):
    model, batch = new_model(**SMALL, positions="fire", **runtime), oracle.packed(oracle.documents("llama"))
    compute = lambda model: with_biases(outputs_and_gradients(model, batch))
    check(model, compute, compute(oracle.dense(model).replace(dtype="float32")))


@pytest.mark.parametrize("name", ["t5", "switch", "fire"])
def test_training_with_a_learned_bias_follows_reference(runtime, name):
    experts = models.Experts(3, 3, (0,), (0,)) if name == "switch" else None
    architecture, positions = (models.Decoder, name) if name == "fire" else (models.EncoderDecoder, "t5")
    model = new_model(architecture, **SMALL, positions=positions, experts=experts, **runtime)
    batch, steps = oracle.packed(oracle.documents("llama" if name == "fire" else name)), 3

    def run(model):
        trained, losses = models.train(model, [batch] * steps, steps, optimizer=optax.sgd(0.1), progress=False)
        return np.array(losses), jax.tree.map(np.subtract, trained.decoder.bias, model.decoder.bias)

    (losses, moved), (reference, reference_moved) = run(model), run(model.replace(implementation="reference"))
    rounding = max(float(jnp.finfo(model.config.dtype).eps), 1e-5)
    assert (np.diff(losses) < 0).all()
    np.testing.assert_allclose(losses, reference, rtol=rounding)
    assert rms_error(moved, reference_moved) < 16 * rounding
