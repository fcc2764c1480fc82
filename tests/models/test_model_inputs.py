import jax
import numpy as np
import pytest

from tests.models import oracle
from tests.models.helpers import difference


@pytest.mark.parametrize("name", ["roberta", "llama"])
def test_a_documents_tokens_need_not_be_side_by_side(name):
    batch = oracle.packed(oracle.documents(name))
    segments = batch["segment_ids"][0]
    # Deals the tokens out at random, keeping the order within each document.
    places = np.argsort(np.random.default_rng(0).permutation(segments % 4), kind="stable")
    shuffled = {key: x[:, np.argsort(places)] for key, x in batch.items()}
    output = np.asarray(oracle.load(name)(**shuffled))[0, places]
    assert difference(output[segments >= 0], oracle.expected(name)["output"]) < oracle.TOLERANCE
    assert not output[segments < 0].any()


def test_a_mask_and_segments_both_apply_and_padding_may_hold_any_id():
    batch = oracle.packed(oracle.documents("gpt2"))
    real = batch["segment_ids"] >= 0
    logits = oracle.load("gpt2")(np.where(real, batch["input_ids"], -100), real, segment_ids=abs(batch["segment_ids"]))
    assert difference(logits[real], oracle.expected("gpt2")["output"]) < oracle.TOLERANCE


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("gpt2", {"input_ids": [1, 2, 3]}, r"input_ids must have shape \[rows, tokens\]"),
        ("gpt2", {"input_ids": [[1.0, 2.0]]}, "input_ids must hold integers"),
        ("gpt2", {"input_ids": [[1, 48, 3]]}, "input_ids must be from 0 to 47 for this model, got 48"),
        ("gpt2", {"attention_mask": [[1, 1]]}, r"attention_mask must have shape \(1, 3\)"),
        ("gpt2", {"attention_mask": [[0.0, 0.0, -1e9]]}, "attention_mask must be 1 for tokens and 0 for padding"),
        ("gpt2", {"input_ids": [[1, 2], [3]]}, "rows of input_ids differ in length"),
        ("gpt2", {"input_ids": [[1, 2 + 2**32]]}, "input_ids must fit in int32"),
        ("gpt2", {"segment_ids": np.uint32([[1, 1, 0xDEADBEEF]])}, "segment_ids must fit in int32, got 3735928559"),
        ("roberta", {"input_ids": [[3] * 31]}, "positions for 30 tokens, but a document needs 31"),
        ("roberta", {"token_type_ids": [[0, 1, 1]]}, "token_type_ids must be from 0 to 0"),
        ("bloom", {"segment_ids": [[0, 1, 0]]}, "alibi bias needs each document's tokens side by side"),
        ("mistral", {"segment_ids": [[0, 1, 0]]}, "sliding window needs each document's tokens side by side"),
        ("t5", {"decoder_input_ids": [[0]], "segment_ids": [[0, 0, 1]]}, "decoder_segment_ids together"),
    ],
)
def test_a_bad_argument_is_named(name, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        oracle.load(name)(**{"input_ids": [[1, 2, 3]]} | arguments)


@pytest.mark.parametrize(
    "arguments", [{"attention_mask": np.float32([[0, 0, -1e9]])}, {"segment_ids": np.uint32([[1, 1, 0xDEADBEEF]])}]
)
def test_under_jit_a_dtype_that_could_be_misread_is_refused(arguments):
    with pytest.raises(TypeError, match=f"Under jax.jit, {next(iter(arguments))} must"):
        jax.jit(lambda arguments: oracle.load("gpt2")([[1, 2, 3]], **arguments))(arguments)
