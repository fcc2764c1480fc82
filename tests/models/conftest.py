import functools
import os
import shutil
import string

import huggingface_hub
import jax
import jax.extend
import pytest
import tokenizers

from tests.models import oracle

# An interpreted launch blocks five of the CPU client's threads, and a small machine gets only four.
if "PJRT_NPROC" not in os.environ:
    os.environ["PJRT_NPROC"] = "16"
    jax.extend.backend.clear_backends()


@pytest.fixture(autouse=True)
def compile_quickly():
    """On a CPU, optimising takes most of these tests' time."""
    option = "jax_disable_most_optimizations"
    before = jax.config.values[option]
    jax.config.update(option, before or jax.default_backend() == "cpu")
    yield
    jax.config.update(option, before)


@functools.cache
def why_unavailable(name):
    try:
        huggingface_hub.model_info(name, timeout=10)
    except Exception as error:  # Whatever the HTTP client of the day raises.
        return f"{name} cannot be downloaded: {type(error).__name__}"


@pytest.fixture(autouse=True)
def skip_when_offline(request):
    if request.node.get_closest_marker("download") and (reason := why_unavailable(request.getfixturevalue("name"))):
        pytest.skip(reason)


@pytest.fixture
def copy(tmp_path):
    """Copies a tiny checkpoint, and gives it a tokenizer of letters."""

    def make(name):
        folder = shutil.copytree(oracle.FOLDER / name, tmp_path / name)
        vocab = {token: i for i, token in enumerate(["<unk>", "<s>", "</s>", *string.ascii_lowercase, *" </>"])}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], unk_token="<unk>"))
        tokenizer.add_special_tokens(["<s>", "</s>"])
        tokenizer.decoder = tokenizers.decoders.Fuse()
        tokenizer.save(folder / "tokenizer.json")
        return folder

    return make
