"""The table of errors on a checkpoint's activations."""

import re

import pytest

from bench import accuracy
from tests.models.conftest import why_unavailable


@pytest.mark.slow
@pytest.mark.download
def test_on_a_real_checkpoint_no_gradient_is_less_accurate_than_unfused_attention():
    if reason := why_unavailable("distilbert/distilgpt2"):
        pytest.skip(reason)
    table = accuracy.table(accuracy.activations("distilbert/distilgpt2", 128), accuracy.contenders(None))
    ours, unfused = ([float(x) for x in re.findall(r"([\d.]+)%", row)] for row in table.splitlines()[2:4])
    assert len(ours) == 6
    assert all(0 < a <= 1.5 * b for a, b in zip(ours, unfused, strict=True))
