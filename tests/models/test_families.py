"""Every family against PyTorch transformers: in float32 on `xla`, and in bfloat16 on the kernels."""

import jax
import numpy as np
import pytest

from tests.models import oracle
from tests.models.helpers import difference, rms_error, slow_but

QUICK_GRADIENTS = {"bert", "gemma2"}


@pytest.mark.parametrize("name", oracle.TINY)
def test_every_layer_of_a_packed_row_matches(name):
    expected = oracle.expected(name)
    for layer, x in oracle.every_layer(oracle.load(name), oracle.packed(oracle.documents(name))).items():
        assert difference(x, expected[layer]) < oracle.TOLERANCE, layer


@pytest.mark.parametrize(
    "name", ["xlm-roberta", "llama", "bigcode", "bloom", pytest.param("switch", marks=pytest.mark.slow), "modernbert"]
)
def test_padding_on_either_side_changes_nothing(name):
    for left in (False, True):
        batch = oracle.padded(oracle.documents(name), left)
        assert difference(oracle.output(oracle.load(name), batch), oracle.expected(name)["output"]) < oracle.TOLERANCE


# The T5s and Switch have theirs checked among the incidents.
@pytest.mark.parametrize("name", slow_but({*oracle.TINY} - {"t5", "t5-gated", "switch"}, QUICK_GRADIENTS))
def test_every_weight_has_the_oracles_gradient(name):
    value, gradients = jax.value_and_grad(oracle.objective)(oracle.load(name), oracle.packed(oracle.documents(name)))
    np.testing.assert_allclose(value, oracle.expected(name)["objective"], rtol=oracle.TOLERANCE)
    assert oracle.gradient_difference(gradients, oracle.expected_gradients(name)) < oracle.TOLERANCE


def output_and_gradients(model, batch):
    @jax.jit
    def run(model):
        return model(**batch), jax.grad(oracle.objective)(model, batch)

    output, gradients = jax.device_get(run(model))
    return output[oracle.real_tokens(batch)], gradients


def by_part(output, gradients):
    """Queries' and keys' gradients apart, where the many other weights cannot hide them."""
    stack = gradients.encoder if hasattr(gradients, "encoder") else gradients.decoder
    parts = {name: [getattr(block.attention, name) for block in stack.blocks] for name in ("query", "key", "value")}
    return parts | {"output": output, "all gradients": gradients} | ({"bias": stack.bias} if stack.bias else {})


@pytest.mark.parametrize("name", ["mistral", "qwen2", "qwen3", "gemma2", "gemma3", "modernbert", "mpnet"])
def test_outputs_and_gradients_on_the_kernels_are_as_accurate_as_unfused_attentions(kernel, name):
    model, batch = oracle.load(name, kernel, "bfloat16"), oracle.packed(oracle.documents(name))
    expected = by_part(oracle.expected(name)["output"], oracle.expected_gradients(name))
    ours, dense = (by_part(*output_and_gradients(x, batch)) for x in (model, oracle.unfused(model)))
    for part, exact in expected.items():
        assert rms_error(ours[part], exact) <= 2 * rms_error(dense[part], exact), part


@pytest.mark.parametrize("name", ["roberta", "mpnet", "modernbert", "bert-untied"])
def test_the_logits_of_masked_tokens_match(name):
    model = oracle.load(name)
    hidden = oracle.output(model, oracle.packed(oracle.documents(name)))
    assert difference(model.logits(hidden), oracle.expected(name)["token logits"]) < oracle.TOLERANCE


@pytest.mark.parametrize("name", ["mistral", "qwen2", "qwen3", "gemma2", "gemma3", "modernbert"])
def test_every_document_is_longer_than_the_window(name):
    assert min(map(len, oracle.documents(name)["input_ids"])) > oracle.load(name).config.sliding.reach + 1
