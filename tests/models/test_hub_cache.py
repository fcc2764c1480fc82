"""Checkpoints by name, from caches that the tests lay out. Nothing here reaches the network."""

import json
import shutil

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants, errors

import models

NAME, COMMIT = "someone/tiny", "a" * 40
OPTIONAL = {
    "modules.json": [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "1_Pooling"}],
    "1_Pooling/config.json": {"pooling_mode": "cls"},
    "sentence_bert_config.json": {"max_seq_length": 8},
    "config_sentence_transformers.json": {"similarity_fn_name": "dot"},
    "tokenizer_config.json": {},
}


@pytest.fixture
def cached(tmp_path, monkeypatch, copy):
    """Puts a tiny checkpoint into an offline cache as transformers would, with no listing of the files."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def make(family, files, commit=COMMIT, ref="main"):
        repository = tmp_path / "hub/models--someone--tiny"
        snapshot = shutil.move(copy(family), repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / ref).write_text(commit)
        for name, contents in files.items():
            (snapshot / name).parent.mkdir(exist_ok=True)
            (snapshot / name).write_text(json.dumps(contents))
        return snapshot

    return make


def mark_as_absent(snapshot, file):
    (marker := snapshot.parents[1] / ".no_exist" / COMMIT / file).parent.mkdir(parents=True, exist_ok=True)
    marker.touch()


def test_a_full_cache_loads_offline(cached):
    cached("bert", OPTIONAL)
    recipe = models.Retriever.load(NAME).recipe
    assert (recipe.max_tokens, recipe.pooling, recipe.similarity) == (8, "cls", "dot")


@pytest.mark.parametrize("file", OPTIONAL)
def test_a_file_that_the_cache_lacks_is_not_read_as_a_default(cached, file):
    (cached("bert", OPTIONAL) / file).unlink()
    with pytest.raises(OSError, match=f"{file} of {NAME} is not in the cache"):
        models.Retriever.load(NAME)


def test_end_tokens_fall_back_only_if_the_checkpoint_is_known_to_have_no_generation_config(cached):
    snapshot = cached("gpt2", {"generation_config.json": {"eos_token_id": [5, 6]}})
    assert models.load(NAME).config.end_tokens == (5, 6)
    (snapshot / "generation_config.json").rename(snapshot / "aside")
    with pytest.raises(OSError, match=r"generation_config\.json of .* is not in the cache"):
        models.load(NAME)
    mark_as_absent(snapshot, "generation_config.json")
    assert models.load(NAME).config.end_tokens == (2,)


def test_a_sharded_checkpoint_loads_offline(cached):
    mark_as_absent(cached("llama", {}), "model.safetensors")
    assert models.load(NAME).config.layers == 3


@pytest.mark.parametrize("call", ["snapshot_download", "hf_hub_download"])
def test_a_gated_repository_says_to_log_in(cached, monkeypatch, call):
    def refuse(*arguments, **options):
        response = httpx2.Response(401, request=httpx2.Request("GET", "/"))
        message = "401 Client Error.\n\nCannot access gated repo.\nAccess is restricted. Please log in."
        raise errors.GatedRepoError(message, response=response)

    (cached("gpt2", {}) / "model.safetensors").unlink()
    monkeypatch.setattr(huggingface_hub, call, refuse)
    with pytest.raises(OSError, match=r"^[^\n]*gated repo\. Access is restricted\. Please log in\.$"):
        models.load(NAME)


def test_a_revision_gives_its_own_weights_tokenizer_and_recipe(cached, copy):
    cached("gpt2", {})
    cached("bert", OPTIONAL, commit="b" * 40, ref="older")
    assert isinstance(models.load(NAME, revision="b" * 40), models.Encoder)
    assert models.Retriever.load(NAME, revision="older").recipe.max_tokens == 8
    assert isinstance(models.load(NAME), models.Decoder)
    with pytest.raises(OSError, match="cannot be fetched"):
        models.load(NAME, revision="never")
    with pytest.raises(ValueError, match="is a folder, which has no revisions"):
        models.load(copy("gpt2"), revision="older")


def test_a_save_takes_every_small_file_that_a_partly_filled_cache_has(cached, tmp_path):
    snapshot = cached("mpnet", OPTIONAL)
    with pytest.warns(UserWarning, match="Saving without some .* is not in the cache"):
        models.save(models.load(NAME), tmp_path / "out")
    for file in ["tokenizer.json", *OPTIONAL]:
        assert (tmp_path / "out" / file).read_bytes() == (snapshot / file).read_bytes()
