"""The manual's examples run as they stand."""

import re

import jax
import pytest


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/migrating.md", "docs/sharding.md"])
def test_examples(page, pytestconfig):
    if page == "docs/sharding.md" and jax.device_count() < 4:
        pytest.skip("needs four devices")
    examples = re.findall(r"```python\n(.*?)```", (pytestconfig.rootpath / page).read_text(encoding="utf-8"), re.S)
    assert examples
    exec("\n".join(examples), {})
