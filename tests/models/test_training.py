import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import models
from models import text
from models.config import Head
from tests.models import oracle
from tests.models.helpers import difference, flatten, flax_attention, new_model, rms_error

DOCUMENTS = [
    text.byte_tokens(words)
    for words in ["A short one.", "The second is a little longer.", "Third, short", "Last of all."]
]
PACKED = text.pack(DOCUMENTS, 45, whole=True)


@pytest.mark.parametrize("architecture", [models.Encoder, models.Decoder])
@pytest.mark.slow
def test_outputs_and_gradients_match_the_same_model_on_flax_attention(architecture):
    model = new_model(architecture, implementation="xla")

    def outputs_and_gradients(model):
        out, pull_back = jax.vjp(lambda model: model(**PACKED), model)
        return out, flatten(pull_back(np.random.default_rng(0).standard_normal(out.shape, np.float32)))

    dense = model.replace(implementation=None, attention_fn=flax_attention)
    for ours, flax in zip(outputs_and_gradients(model), outputs_and_gradients(dense), strict=True):
        assert difference(ours, flax) < 1e-5


def model_and_rounding(implementation, **settings):
    """The kernels need half precision."""
    dtype = "float32" if implementation == "xla" else "bfloat16"
    return new_model(implementation=implementation, dtype=dtype, **settings), float(jnp.finfo(dtype).eps)


@pytest.mark.slow
def test_loss_falls_on_real_text_and_follows_reference_step_by_step(native):
    rows = text.pack([text.byte_tokens(part) for part in text.paragraphs()], 64)
    model, rounding = model_and_rounding(native, layers=1)
    ours, reference = (
        models.train(model.replace(implementation=name), text.batches(rows, 4), 40, progress=False)[1]
        for name in (native, "reference")
    )
    assert np.mean(ours[-5:]) < ours[0] - 2
    np.testing.assert_allclose(ours, reference, rtol=max(rounding, 1e-4))


def test_a_packed_row_has_the_loss_of_its_documents_run_apart(native):
    model, rounding = model_and_rounding(native)
    apart = [models.loss(model, {"input_ids": np.array([document])}) for document in DOCUMENTS]
    predictions = [len(document) - 1 for document in DOCUMENTS]
    expected = np.average(apart, weights=predictions)
    np.testing.assert_allclose(models.loss(model, PACKED), expected, rtol=max(rounding / 8, 1e-6))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.slow
def test_training_over_a_mesh_equals_training_on_one_device():
    experts = models.Experts(3, 8, (), (0,))
    model = new_model(layers=1, positions="t5", experts=experts, implementation="xla")
    train = functools.partial(models.train, batches=[PACKED] * 3, steps=3, optimizer=optax.sgd(0.1), progress=False)
    _, split = train(model, mesh=jax.make_mesh((2,), ("rows",)))
    np.testing.assert_allclose(split, train(model)[1], rtol=1e-5)


def test_batches_use_every_row_before_repeating_one():
    rows = {"input_ids": np.arange(6)[:, None]}
    drawn = np.concatenate([batch["input_ids"][:, 0] for batch in itertools.islice(text.batches(rows, 4), 3)])
    assert sorted(drawn[:6]) == sorted(drawn[6:]) == list(range(6))


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"batches": [PACKED]}, "2 steps need as many batches, got 1"),
        ({}, {"batches": [{"input_ids": [[1, 257]]}] * 2}, "input_ids must be from 0 to 256"),
        ({}, {"optimizer": optax.sgd(np.inf)}, "diverged"),
        ({"architecture": models.Encoder}, {}, "needs a decoder"),
        ({"param_dtype": "float16"}, {}, "param_dtype='float32'"),
    ],
)
def test_a_run_that_cannot_work_names_its_cause(settings, arguments, message):
    model = new_model(**settings, layers=1, implementation="reference")
    with pytest.raises(ValueError, match=message):
        models.train(model, **{"batches": [{"input_ids": [[1, 2]]}] * 2, "steps": 2} | arguments)


def test_a_stream_that_ends_early_warns_and_keeps_what_was_learned():
    model, batch = new_model(layers=1, implementation="reference"), {"input_ids": [[1, 2]]}
    with pytest.warns(UserWarning, match="ran out after 1 of 2 steps"):
        trained, [loss] = models.train(model, iter([batch]), 2, optimizer=optax.sgd(0.01))
    assert models.loss(trained, batch) < loss


def labelled_batch(name):
    """The fixture's documents in one row, with the labels that transformers was given."""
    batch, labels = oracle.packed(oracle.documents(name)), oracle.expected(name)["labels"]
    real = oracle.real_tokens(batch)
    batch["labels"] = np.full(real.shape, text.IGNORED)
    if oracle.load(name).config.labels:
        real = real & (np.diff(batch["segment_ids"], prepend=-1) != 0)
    batch["labels"][real] = labels
    return batch


@pytest.mark.parametrize("name", ["qwen3", "t5", "roberta", "mpnet", "modernbert", "modernbert-classes", "bert-untied"])
def test_the_loss_over_labels_is_that_of_transformers(name):
    value = models.loss(oracle.load(name), labelled_batch(name))
    np.testing.assert_allclose(value, oracle.expected(name)["labelled loss"], rtol=1e-5)


@pytest.mark.parametrize(("name", "classes"), [("modernbert-classes", [2, -100, 1]), ("bert", [1, -100, 0])])
@pytest.mark.slow
def test_a_padded_batch_takes_a_class_for_each_row(name, classes):
    logits = oracle.expected(name)["scores"].reshape(3, -1)[::2]
    if name == "bert":  # It has one logit.
        expected = optax.sigmoid_binary_cross_entropy(logits[:, 0], np.array(classes[::2]))
    else:
        expected = optax.softmax_cross_entropy_with_integer_labels(logits, np.array(classes[::2]))
    batch = oracle.padded(oracle.documents(name), left=True) | {"labels": classes}
    np.testing.assert_allclose(models.loss(oracle.load(name), batch), expected.mean(), rtol=1e-5)


@pytest.mark.parametrize("name", ["roberta", "modernbert"])
@pytest.mark.slow
def test_a_new_classifier_keeps_the_encoder_and_learns_classes(name):
    original, batch = oracle.load(name, "reference"), oracle.padded(oracle.documents(name))
    model = original.with_classifier(3, rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(model(**batch), original(**batch))
    _, losses = models.train(model, [batch | {"labels": [2, 0, 1]}] * 20, 20, progress=False)
    assert losses[-1] < 0.2 < losses[0]


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_classes_and_dropout_over_a_mesh_equal_those_on_one_device(pooling):
    settings = {"labels": 3, "head": Head(pooling=pooling), "attention_dropout": 0.3}
    model = new_model(models.Encoder, layers=1, implementation="xla", **settings)
    batch = PACKED | {"labels": np.where(PACKED["input_ids"] == 256, PACKED["segment_ids"] % 3, text.IGNORED)}
    train = functools.partial(models.train, model, [batch] * 2, 2, optimizer=optax.sgd(0.1), key=jax.random.key(0))
    np.testing.assert_allclose(train(mesh=jax.make_mesh((2,), ("rows",)))[1], train()[1], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "labels", "message"),
    [
        ("gpt2", {"labels": [[1, 48]]}, "labels must be from 0 to 47"),
        ("gpt2", {"labels": [[1]]}, r"labels must have shape \(1, 2\)"),
        ("gpt2", {"labels": [[1.0, 2.5]]}, "labels must hold integers"),
        ("t5", {"labels": [[1, 2]]}, "needs decoder_input_ids"),
        ("roberta", {}, "labels in each batch"),
        ("modernbert-classes", {"labels": [3]}, "labels must be from 0 to 2"),
        ("modernbert-classes", {"labels": [0, 1]}, "a class for each of 1 rows"),
        ("modernbert-classes", {"labels": [0], "segment_ids": [[0, 1]]}, "with segment_ids the shape"),
    ],
)
def test_wrong_labels_are_named_before_the_step(name, labels, message):
    with pytest.raises((ValueError, TypeError), match=message):
        models.train(oracle.load(name), [{"input_ids": [[1, 2]]} | labels], 1, optimizer=optax.sgd(0.1))


def test_masking_follows_berts_shares_and_spares_special_tokens():
    tokens = np.random.default_rng(0).integers(1, 500, (200, 500), np.int32)
    first, second = text.masked([{"input_ids": tokens}] * 2, 0, 500, special=range(100))
    chosen = first["labels"] >= 0
    assert not chosen[tokens < 100].any()
    assert (first["labels"][chosen] == tokens[chosen]).all()
    assert (first["input_ids"][~chosen] == tokens[~chosen]).all()
    shown = first["input_ids"][chosen]
    shares = [chosen[tokens >= 100].mean(), (shown == 0).mean(), (shown == tokens[chosen]).mean()]
    np.testing.assert_allclose(shares, [0.15, 0.8, 0.1], rtol=0.08)
    assert (first["labels"] != second["labels"]).any()


def test_every_attention_of_every_step_gets_the_checkpoints_dropout_and_a_key_of_its_own():
    keys = []

    def recording(query, key, value, *, dropout_rate=None, dropout_rng=None, **options):
        if dropout_rng is not None:
            assert dropout_rate == 0.1
            jax.debug.callback(lambda data: keys.append(data.tobytes()), jax.random.key_data(dropout_rng))
        return query

    model = oracle.load("t5").replace(attention_fn=recording)
    batch = {"input_ids": np.array([[1, 2]]), "decoder_input_ids": np.array([[0, 3]])}
    models.loss(model, batch)
    jax.effects_barrier()
    assert not keys
    models.train(model, [batch] * 2, 2, optimizer=optax.sgd(0), key=jax.random.key(0), progress=False)
    jax.effects_barrier()
    assert len(set(keys)) == 2 * 3 * 3  # Steps, kinds of attention and layers.


@pytest.mark.slow
def test_training_with_dropout_follows_reference(implementation):
    model, rounding = model_and_rounding(implementation, layers=1, attention_dropout=0.5)
    compute = jax.jit(jax.value_and_grad(models.loss))
    reference = model.replace(implementation="reference")
    (value, gradients), (expected_value, expected) = (compute(x, PACKED, jax.random.key(1)) for x in (model, reference))
    np.testing.assert_allclose(value, expected_value, rtol=max(rounding, 1e-5))
    assert rms_error(gradients, expected) < max(4 * rounding, 1e-5)
    assert rms_error(compute(reference, PACKED, jax.random.key(2))[1], expected) > 0.1
