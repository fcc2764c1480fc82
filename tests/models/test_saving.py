"""Saved folders: what they hold, and what a save must never destroy."""

import json
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import models
from models.hub.files import Files
from tests.models import oracle
from tests.models.helpers import difference, new_model

SAVED = Path(__file__).parent / "saved"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_weights(first, second):
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(first), jax.tree.leaves(second))


@pytest.mark.parametrize("name", oracle.TINY)
def test_a_saved_folder_holds_the_tensors_and_settings_that_transformers_wrote(tmp_path, name):
    models.save(oracle.load(name), tmp_path)
    original, saved = Files(oracle.FOLDER / name), Files(tmp_path)
    tensors = saved.tensors()
    for key, x in original.tensors().items():
        if (name, key) != ("bert-untied", "cls.predictions.bias"):  # Untied, transformers does not use it.
            np.testing.assert_array_equal(tensors[key], x.astype(np.float32), key)
    assert saved.settings("config.json").values == original.settings("config.json").values | {"dtype": "float32"}
    loaded = models.load(tmp_path, implementation="xla")
    assert loaded.config == oracle.load(name).config
    assert_same_weights(loaded, oracle.load(name))


def test_a_folder_saved_by_the_first_release_opens_whole():
    folder, expected = SAVED / "release-0.1", load_file(SAVED / "release-0.1.safetensors")
    tokens = models.Tokenizer(folder).encode(["The `if` statement</s> é"])
    assert tokens == expected["tokens"].tolist()
    logits = models.load(folder, implementation="reference")(tokens)
    assert difference(logits[:, -4:], expected["logits"]) < oracle.TOLERANCE


def test_a_folder_saved_by_the_first_release_can_be_saved_over(tmp_path):
    folder = shutil.copytree(SAVED / "release-0.1", tmp_path / "out")
    models.save(oracle.load("gpt2"), folder)
    assert sorted(os.listdir(folder)) == ["config.json", "generation_config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        (models.Decoder, {"tied": False, "rotary": models.Rotary(500.0, 2.0), "end_tokens": (1, 2)}),
        (models.Decoder, {"param_dtype": "bfloat16", "dtype": "bfloat16"}),
        (models.EncoderDecoder, {"kv_heads": None, "decoder_layers": 1, "gated": True, "activation": "gelu_new"}),
    ],
)
def test_a_model_made_from_a_config_is_saved_as_a_llama_or_a_t5(tmp_path, architecture, settings):
    models.save(model := new_model(architecture, **settings), tmp_path)
    loaded = models.load(tmp_path, dtype=model.config.dtype)
    assert loaded.config == model.config
    assert_same_weights(loaded, model)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: new_model(positions="alibi"), "no place for its positions='alibi'"),
        (lambda: new_model(models.EncoderDecoder), "no place for its kv_heads=2"),
        (lambda: new_model(models.Encoder), "Only an encoder that was loaded"),
        (lambda: oracle.load("qwen3").replace(source=oracle.load("mistral").source), "no place for its .*sliding="),
        (lambda: jax.tree.map(lambda x: np.asarray(x) * np.nan, new_model()), "holds nan"),
    ],
)
def test_a_model_that_would_not_load_as_itself_is_refused(tmp_path, model, message):
    with pytest.raises(ValueError, match=message):
        models.save(model(), tmp_path / "out")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["mpnet", "modernbert"])
def test_a_new_classifier_is_saved_as_one(tmp_path, name):
    models.save(model := oracle.load(name).with_classifier(4, rngs=nnx.Rngs(0)), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"][0].endswith("ForSequenceClassification")
    loaded = models.load(tmp_path, implementation="xla")
    assert loaded.config == model.config
    assert_same_weights(loaded, model)


def test_the_small_files_go_along_through_jit_and_a_save_in_place(tmp_path, copy):
    source, out = copy("mpnet"), tmp_path / "new/out"
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    (source / "chat_template.jinja").write_text("é", encoding="utf-8")
    models.save(jax.jit(lambda model: model)(models.load(source)), out)
    changed = jax.tree.map(lambda x: -np.asarray(x), models.load(out))
    models.save(changed, out)
    assert_same_weights(models.load(out), changed)
    for file in ("tokenizer.json", "1_Pooling/config.json", "chat_template.jinja"):
        assert (out / file).read_bytes() == (source / file).read_bytes()
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode
    assert os.listdir(out.parent) == ["out"]


def test_the_weights_are_saved_even_if_their_checkpoint_is_gone(tmp_path, copy):
    model = models.load(source := copy("gpt2"))
    shutil.rmtree(source)
    with pytest.warns(UserWarning, match="Saving without some of the small files"):
        models.save(model, tmp_path / "out")
    assert_same_weights(models.load(tmp_path / "out"), model)


@pytest.mark.parametrize("other", ["notes.txt", ".git/HEAD", "tokenizer.json"])
@pytest.mark.parametrize("saved_before", [False, True])
def test_a_folder_that_holds_other_things_is_never_overwritten(tmp_path, other, saved_before):
    if saved_before:
        models.save(oracle.load("gpt2"), tmp_path)
    (tmp_path / other).parent.mkdir(exist_ok=True)
    (tmp_path / other).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=f"holds {other.partition('/')[0]}, which no save wrote"):
        models.save(oracle.load("llama"), tmp_path)
    assert contents(tmp_path) == before


def test_a_checkpoint_from_elsewhere_and_the_working_folder_are_not_overwritten(tmp_path, copy, monkeypatch):
    with pytest.raises(FileExistsError):
        models.save(oracle.load("gpt2"), copy("gpt2"))
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    with pytest.raises(OSError, match="working folder"):
        models.save(oracle.load("gpt2"), ".")


def test_a_link_to_a_folder_stays_a_link(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    models.save(oracle.load("gpt2"), tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real/config.json").is_file()


@pytest.mark.parametrize(("call", "fails_at"), [("fsync", 1), ("rename", 1), ("rename", 2)])
def test_an_interrupted_save_leaves_the_old_folder_whole(tmp_path, monkeypatch, call, fails_at):
    models.save(oracle.load("gpt2"), tmp_path / "out")
    before, original, calls = contents(tmp_path), getattr(os, call), []

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == fails_at:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(os, call, interrupted)
    with pytest.raises(KeyboardInterrupt):
        models.save(oracle.load("llama"), tmp_path / "out")
    assert contents(tmp_path) == before
    assert os.listdir(tmp_path) == ["out"]
