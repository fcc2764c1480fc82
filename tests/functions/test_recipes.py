"""Each recipe of the manual gives what its dense form gives, stores nothing, and has the plan that is drawn for it."""

import re
from pathlib import Path
from unittest import mock

import jax
import pytest

import pallas_attn
from pallas_attn import dot_product_attention
from tests.support.compare import TOLERANCE, assert_close

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")
SETUP, *_, REFERENCE = re.findall(r"```python\n(.*?)```", PAGE, re.S)
RECIPES = {
    name: rest for name, *rest in re.findall(r"### (.*?)\n.*?```python\n(.*?)```\s+```text\n(.*?)```", PAGE, re.S)
}
QUICK = ("A bidirectional prefix", "Image blocks")


def run(code, attention):
    with mock.patch.object(pallas_attn, "dot_product_attention", attention):
        exec(SETUP + code, names := {})
    return [names[name] for name in ("out", "d_logits") if name in names]


def dense(*args, **options):
    args, options = jax.tree.map(lambda x: x() if callable(x) else x, (args, options))
    return dot_product_attention(*args, **options, implementation="reference")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in RECIPES]
)
def test_recipe(name):
    (code, picture), drawn = RECIPES[name], []

    def fused(*args, **options):
        assert not pallas_attn.explain_fusion(*args, **options).stored
        if not drawn:
            drawn.append(pallas_attn.draw_tiles(*args, **options, tile=16))
        return dot_product_attention(*args, **options)

    for got, want in zip(run(code, fused), run(code, dense), strict=True):
        assert_close(got, want, TOLERANCE["float32"])
    assert drawn == [picture.strip()]


def test_what_the_reference_says_is_fused():
    assert len(RECIPES) == PAGE.count("\n### ")
    exec(SETUP + "prefix = jnp.array([40, 70])[:, None, None, None]\n" + REFERENCE, {})
