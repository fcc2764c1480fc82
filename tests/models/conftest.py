import functools
import shutil
import string

import huggingface_hub
import pytest
import tokenizers

from tests.models import oracle

# The one test that takes a model through the kernels in a quick run.
QUICK_ON_KERNELS = "test_starcoders_scale_is_right_in_every_layer_and_in_the_loss_in_bfloat16"


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item):
    """Downloads are slow, and so are the kernels, which compile for seconds at each new shape."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    on_kernels = any(parameters.get(name, "xla") != "xla" for name in ("implementation", "native", "kernel"))
    if item.get_closest_marker("download") or (on_kernels and item.originalname != QUICK_ON_KERNELS):
        item.add_marker(pytest.mark.slow)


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
        tokenizer.add_special_tokens(["<s>", "</s>", "<mask>"])
        tokenizer.decoder = tokenizers.decoders.Fuse()
        tokenizer.save(folder / "tokenizer.json")
        return folder

    return make
