"""Embedding follows a checkpoint's sentence-transformers files, in each form that they are saved in."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import models
from models.commands import main
from tests.models import oracle
from tests.models.helpers import difference

TEXTS = ["the first of two long texts", "and here is the second text"]
OVERALL, SETTINGS, TOKENIZER = "config_sentence_transformers.json", "sentence_bert_config.json", "tokenizer_config.json"
POOLING = "1_Pooling/config.json"


def modules(*kinds):
    folders = ["" if kind == "Transformer" else f"{i}_{kind}" for i, kind in enumerate(kinds)]
    return [{"type": f"sentence_transformers.models.{x}", "path": y} for x, y in zip(kinds, folders, strict=True)]


@pytest.fixture
def checkpoint(copy):
    def make(files):
        folder = copy("bert")
        for name, contents in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(contents))
        return folder

    return make


def load(folder):
    return models.Retriever.load(folder, implementation="reference")


def hidden_states(folder):
    tokens = models.Tokenizer(folder).encode(TEXTS)
    return np.asarray(oracle.load("bert", "reference")(tokens))


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("files", "kept"),
    [
        ({SETTINGS: {"max_seq_length": 8}}, slice(8)),
        ({"sentence_roberta_config.json": {"max_seq_length": 8}}, slice(8)),
        ({SETTINGS: {}, TOKENIZER: {"model_max_length": 8}}, slice(8)),
        ({SETTINGS: {"max_seq_length": 8}, TOKENIZER: {"model_max_length": 4}}, slice(8)),
        ({SETTINGS: {"max_seq_length": 4, "tokenizer_args": {"model_max_length": 8}}}, slice(8)),
        ({TOKENIZER: {"model_max_length": 8, "truncation_side": "left"}}, slice(-8, None)),
    ],
)
def test_long_texts_are_cut_where_sentence_transformers_cuts_them(checkpoint, files, kept):
    folder = checkpoint(files)
    tokens = [document[kept] for document in models.Tokenizer(folder).encode(TEXTS)]
    with pytest.warns(UserWarning, match="cut to the model's 8 tokens"):
        vectors = load(folder).embed(TEXTS)
    assert difference(vectors, unit(np.asarray(oracle.load("bert", "reference")(tokens)).mean(1))) < 1e-5


@pytest.mark.parametrize("no_limit", [1e30, int(1e30), None])
def test_a_tokenizer_without_a_limit_leaves_the_models(checkpoint, no_limit):
    assert load(checkpoint({TOKENIZER: {"model_max_length": no_limit}})).recipe.max_tokens == 32


@pytest.mark.parametrize(
    "pooling", [{"pooling_mode_cls_token": True}, {"pooling_mode": "cls"}, {"pooling_mode": ["cls"]}]
)
def test_a_pooling_config_is_followed_without_a_list_of_modules(checkpoint, pooling):
    folder = checkpoint({POOLING: pooling})
    assert difference(load(folder).embed(TEXTS), unit(hidden_states(folder)[:, 0])) < 1e-5


@pytest.mark.parametrize(
    ("similarity", "last_modules", "expected"),
    [
        ("dot", [], lambda a, b: a @ b),
        ("dot", ["Normalize"], lambda a, b: a @ b / np.sqrt((a @ a) * (b @ b))),
        ("cosine", [], lambda a, b: a @ b / np.sqrt((a @ a) * (b @ b))),
        ("euclidean", [], lambda a, b: -np.sqrt((a - b) @ (a - b))),
        ("manhattan", [], lambda a, b: -abs(a - b).sum()),
    ],
)
def test_texts_are_compared_as_the_checkpoint_ranks_them(checkpoint, capsys, similarity, last_modules, expected):
    listed = modules("Transformer", "Pooling", *last_modules)
    folder = checkpoint({OVERALL: {"similarity_fn_name": similarity}, "modules.json": listed, POOLING: {}})
    assert main(["embed", str(folder), *TEXTS, "--similarity", "--dtype=float32", "--implementation=reference"]) == 0
    printed = float(capsys.readouterr().out.split()[1])
    assert printed == pytest.approx(expected(*hidden_states(folder).mean(1)), abs=1e-3)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({SETTINGS: {"max_seq_length": "256"}}, "sentence_bert_config.json: max_seq_length must be a number"),
        ({SETTINGS: {"max_seq_length": 0}}, "max_seq_length must be at least 1"),
        ({SETTINGS: {"do_lower_case": "false"}}, "do_lower_case must be of type bool"),
        ({SETTINGS: {"processing_kwargs": {"text": {"max_length": 4}}}}, "processing_kwargs"),
        ({TOKENIZER: {"model_max_length": [8]}}, "tokenizer_config.json: model_max_length must be a number"),
        ({"modules.json": [{"type": "Pooling"}]}, "modules.json: path is missing"),
        ({"modules.json": [{"path": ""}]}, "modules.json: type is missing"),
        ({"modules.json": ["Pooling"]}, "modules.json: contents must be a list of dict"),
        ({"modules.json": [{"type": "Pooling", "path": "../other"}]}, "outside it"),
        ({"modules.json": [{"type": "Transformer", "path": "0_BERT"}]}, "not in 0_BERT"),
        ({"modules.json": modules("Transformer", "Pooling")}, "has no 1_Pooling/config.json"),
        ({"modules.json": modules("Transformer", "Dense")}, "module Dense is not supported"),
        ({POOLING: {}, "2_Dense/config.json": {}}, "module Dense is not supported"),
        ({POOLING: {"pooling_mode": ["cls", "mean"]}}, r"pooling by 'cls\+mean'"),
        ({OVERALL: {"prompts": ["query: "]}}, "prompts must be of type dict"),
        ({OVERALL: {"similarity_fn_name": "maxsim"}}, "similarity_fn_name must be one of"),
        ({OVERALL: {"truncate_dim": 8}}, "truncate_dim"),
    ],
)
def test_a_file_that_cannot_be_followed_is_named(checkpoint, files, message):
    with pytest.raises((ValueError, OSError), match=message):
        load(checkpoint(files))


def test_outputs_that_overflow_are_an_error(checkpoint):
    sound = load(checkpoint({}))
    retriever = dataclasses.replace(sound, model=jax.tree.map(lambda x: x * 1e30, sound.model))
    with pytest.raises(ValueError, match="outputs are not finite"):
        retriever.embed(TEXTS)
    with pytest.raises(ValueError, match="outputs are not finite"):
        retriever.score("query", ["passage"])
