"""Every family against PyTorch transformers, in float32."""

import jax
import numpy as np
import pytest

from tests.models import oracle
from tests.models.helpers import difference


@pytest.mark.parametrize("name", oracle.TINY)
def test_every_layer_of_a_packed_row_matches(name):
    expected = oracle.expected(name)
    for layer, x in oracle.every_layer(oracle.load(name), oracle.packed(oracle.documents(name))).items():
        assert difference(x, expected[layer]) < oracle.TOLERANCE, layer


@pytest.mark.parametrize("name", ["xlm-roberta", "llama", "bigcode", "bloom", "switch"])
def test_padding_on_either_side_changes_nothing(name):
    for left in (False, True):
        batch = oracle.padded(oracle.documents(name), left)
        assert difference(oracle.output(oracle.load(name), batch), oracle.expected(name)["output"]) < oracle.TOLERANCE


# T5 and Switch have theirs checked among the incidents.
@pytest.mark.parametrize("name", sorted({*oracle.TINY} - {"t5", "switch"}))
def test_every_weight_has_the_oracles_gradient(name):
    value, gradients = jax.value_and_grad(oracle.objective)(oracle.load(name), oracle.packed(oracle.documents(name)))
    np.testing.assert_allclose(value, oracle.expected(name)["objective"], rtol=oracle.TOLERANCE)
    assert oracle.gradient_difference(gradients, oracle.expected_gradients(name)) < oracle.TOLERANCE
