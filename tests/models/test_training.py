import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import models
from models import text
from tests.models.helpers import difference, flatten, flax_attention, new_model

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
