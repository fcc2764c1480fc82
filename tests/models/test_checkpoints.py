"""Loading: other spellings give the same model, and anything else is an error that names it."""

import json
import re

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import models
from tests.models import oracle
from tests.models.helpers import rms_error

OLD_ROPE = {"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


def edit_config(folder, **changes):
    """None removes a setting."""
    values = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({name: x for name, x in values.items() if x is not None}))
    return folder


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def renamed(old, new):
    return lambda tensors: {re.sub(old, new, name): x for name, x in tensors.items()}


def assert_same(folder):
    original = oracle.load(folder.name)
    model = models.load(folder, implementation="xla").replace(source=original.source)
    assert model.config == original.config
    jax.tree.map(np.testing.assert_array_equal, model, original)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "llama",
            {
                "rope_parameters": None,
                "rope_theta": 500,
                "rope_scaling": OLD_ROPE | {"original_max_position_embeddings": 24},
            },
        ),
        ("bloom", {"hidden_size": None, "n_embed": 24, "n_head": None, "num_attention_heads": 3}),
        (
            "t5-gated",
            {"scale_decoder_outputs": None, "tie_word_embeddings": False, "dense_act_fn": None, "is_gated_act": None},
        ),
        ("switch", {"encoder_sparse_step": None, "decoder_sparse_step": None}),
        ("qwen2", {"layer_types": None, "rope_parameters": None, "rope_theta": 1e6}),
        ("gemma2", {"layer_types": None}),
        (
            "gemma3",
            {"layer_types": None, "sliding_window_pattern": 2, "rope_parameters": None, "rope_theta": 900}
            | {"rope_local_base_freq": 40, "rope_scaling": {"rope_type": "linear", "factor": 8}},
        ),
        (
            "modernbert",
            {"layer_types": None, "rope_parameters": None, "global_rope_theta": 900, "local_rope_theta": 40},
        ),
    ],
)
def test_older_spellings_of_the_config_give_the_same_model(copy, name, changes):
    assert_same(edit_config(copy(name), **changes))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("bert", renamed(r"LayerNorm\.weight", "LayerNorm.gamma")),
        ("gpt2", renamed(r"^transformer\.", "")),
        ("gpt2", lambda x: x | {"lm_head.weight": x["transformer.wte.weight"]}),
        ("mpnet", renamed(r"lm_head\.bias", "lm_head.decoder.bias")),
        ("t5", renamed("^shared", "decoder.embed_tokens")),
    ],
)
def test_other_names_for_the_weights_give_the_same_model(copy, name, change):
    assert_same(edit_weights(copy(name), change))


def test_null_switches_a_window_or_a_cap_off_but_leaving_it_out_does_not(copy):
    path = copy("gemma2") / "config.json"
    values = json.loads(path.read_text()) | {"attn_logit_softcapping": None}
    del values["final_logit_softcapping"], values["sliding_window"]
    path.write_text(json.dumps(values))
    config = models.load(path.parent).config
    assert (config.score_cap, config.logit_cap, config.sliding.reach) == (None, 30, 4095)
    path = copy("mistral") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sliding_window": None}))
    assert models.load(path.parent).config.sliding is None


def test_a_checkpoint_may_leave_out_the_head_that_its_architecture_names(copy):
    folder = edit_weights(copy("mpnet"), lambda tensors: {k: x for k, x in tensors.items() if "lm_head" not in k})
    with pytest.raises(ValueError, match="no head for masked tokens"):
        models.load(folder).logits(np.zeros(32))


def test_a_config_saved_on_windows_gives_the_same_model(copy):
    path = copy("gpt2") / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same(path.parent)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "mamba"}, "model_type='mamba'"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "needs a positive factor"),
        ("llama", {"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "full_attention"),
        ("llama", {"rope_scaling": {"factor": 8.0}}, "factor=8.0"),
        ("llama", {"rope_parameters": {"rope_theta": 0}}, "theta=0"),
        ("llama", {"rms_norm_eps": -1}, "norm_epsilon"),
        ("roberta", {"pad_token_id": -5}, "padding_token"),
        ("t5", {"decoder_start_token_id": 9999}, "start_token"),
        ("t5", {"num_decoder_layers": 0}, "decoder_layers"),
        ("switch", {"expert_capacity": -1}, "capacity"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"hidden_act": "mish"}, "activation 'mish'"),
        ("llama", {"attention_bias": False}, r"unexplained weights layers\.0\.self_attn\.k_proj\.bias"),
        ("llama", {"num_key_value_heads": 4}, r"k_proj\.bias is bfloat16 \(32,\), but config.json implies"),
        ("bert", {"architectures": ["BertForQuestionAnswering"]}, "BertForQuestionAnswering"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"n_layer": "3"}, "n_layer must be of type int"),
        ("gpt2", {"n_layer": 4}, r"lacks weights h\.3\.attn\.c_attn\.bias"),
        ("gpt2", {"tie_word_embeddings": False}, r"lacks weights lm_head\.weight"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm"),
        ("mistral", {"sliding_window": 0}, "sliding_window must be at least 1"),
        ("qwen3", {"use_sliding_window": False}, "layer 1 is sliding_attention, but no sliding_window is in use"),
        ("qwen3", {"layer_types": ["full_attention"]}, "for each of 2 layers"),
        ("gemma2", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("gemma2", {"attn_logit_softcapping": 0}, "score_cap must be positive"),
        ("gemma2", {"attention_dropout": 1}, "attention_dropout must be"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5}}, "rope_theta=5"),
        ("modernbert", {"global_attn_every_n_layers": 0}, "global_attn_every_n_layers must be at least 1"),
        ("modernbert", {"classifier_pooling": "max"}, "pooling 'max'"),
        ("mpnet", {"relative_attention_num_buckets": 64}, "relative_attention_num_buckets"),
        ("switch", {"router_dtype": "bfloat16"}, "router_dtype"),
    ],
)
def test_an_unsupported_or_wrong_setting_is_named(copy, name, changes, message):
    with pytest.raises(ValueError, match=message):
        models.load(edit_config(copy(name), **changes))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gpt2", renamed("ln_f.bias", "extra"), "lacks weights ln_f.bias and has unexplained weights extra"),
        (
            "t5",
            lambda x: x | {"encoder.embed_tokens.weight": -x["shared.weight"]},
            "unexplained weights encoder.embed_tokens",
        ),
        ("gpt2", lambda x: {k: v.astype(np.int8) for k, v in x.items()}, "is int8"),
    ],
)
def test_a_missing_or_unexplained_weight_is_named(copy, name, change, message):
    with pytest.raises(ValueError, match=message):
        models.load(edit_weights(copy(name), change))


@pytest.mark.parametrize(
    ("name", "file", "contents", "message"),
    [
        ("gpt2", "config.json", None, "has no config.json"),
        ("gpt2", "config.json", "{", "config.json of .* is not valid JSON"),
        ("gpt2", "model.safetensors", None, "has neither model.safetensors"),
        ("gpt2", "model.safetensors", "version 1, a pointer to a large file", "is not a safetensors file"),
        ("llama", "model-00002-of-00003.safetensors", None, "has no model-00002-of-00003.safetensors"),
    ],
)
def test_a_missing_or_damaged_file_is_named(copy, name, file, contents, message):
    path = copy(name) / file
    path.unlink() if contents is None else path.write_text(contents)
    with pytest.raises((ValueError, OSError), match=message):
        models.load(path.parent)


def test_a_default_prompt_is_not_silently_left_out(copy):
    settings = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    ((folder := copy("bert")) / "config_sentence_transformers.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="default_prompt_name"):
        models.Retriever.load(folder)


@pytest.mark.parametrize("name", ["t5-gated", "switch"])
@pytest.mark.slow
def test_float16_survives_the_huge_sums_of_a_trained_t5(copy, name):
    def grow(tensors):
        return {k: x * (6e4 / abs(x).max()) if k.endswith("wo.weight") else x for k, x in tensors.items()}

    folder, batch = edit_weights(copy(name), grow), oracle.padded(oracle.documents(name))
    half, full = (models.load(folder, dtype=x, implementation="reference") for x in ("float16", "float32"))
    assert abs(full.run(**batch)["encoder"].states[-1]).max() > np.finfo(np.float16).max
    assert rms_error(half(**batch), full(**batch)) < 1e-2


@pytest.mark.parametrize(
    ("value", "stored", "dtype", "message"),
    [
        (np.nan, "bfloat16", "float32", "holds nan"),
        (-np.inf, "float32", "float32", "holds inf"),
        (1e5, "float32", "float16", "holds 100000.0, which is not finite in float16"),
        (1, "float8_e4m3fn", "float32", "is F8_E4M3"),
        (1, "float8_e5m2", "float32", "is F8_E5M2"),
    ],
)
def test_a_weight_that_cannot_be_computed_with_is_named(copy, value, stored, dtype, message):
    def spoil(tensors):
        weight = tensors["classifier.weight"].astype(stored)
        weight[0, 3] = value
        return tensors | {"classifier.weight": weight}

    with pytest.raises(ValueError, match=f"classifier.weight {message}"):
        models.load(edit_weights(copy("bert"), spoil), dtype=dtype)


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("model.safetensors.index.json", {"weight_map": []}, "weight_map must be of type dict"),
        ("model.safetensors.index.json", {"weight_map": {"norm": 1}}, "norm must be of type str"),
        ("model.safetensors.index.json", {"weight_map": {"norm": "../other.safetensors"}}, "outside it"),
        ("generation_config.json", {"eos_token_id": "2"}, "generation_config.json: eos_token_id must be"),
        ("config.json", {"model_type": "llama", "architectures": [{}]}, "architectures must be a list of str"),
    ],
)
def test_a_value_of_the_wrong_type_is_named_with_its_file(copy, file, contents, message):
    ((folder := copy("llama")) / file).write_text(json.dumps(contents))
    with pytest.raises(ValueError, match=message):
        models.load(folder)
