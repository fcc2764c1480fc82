"""Llama, in all its generations."""

import dataclasses

from ..architectures import Decoder
from ..config import Config, Rotary
from .family import Family, Names, end_tokens, split_width, under
from .settings import Settings

_ANY_ROPE = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings")


def _rotary(settings: Settings) -> Rotary:
    settings.allow_only(rope_interleaved=False, partial_rotary_factor=1)
    rope = settings.section("rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters")
    rope.allow_only(partial_rotary_factor=1)
    theta, kind = (
        rope.get("rope_theta", settings.get("rope_theta", 10_000.0)),
        rope.get(("rope_type", "type"), "default"),
    )
    needs = {"default": (), "linear": ("factor",), "llama3": ("factor", "high_freq_factor", "low_freq_factor")}
    if kind not in needs:
        raise ValueError(f"config.json: rope_type={kind!r} is not supported; the choices are {', '.join(needs)}.")
    if missing := [name for name in needs[kind] if rope.get(name, 0.0) <= 0]:
        raise ValueError(f"config.json: rope_type={kind!r} needs a positive {missing[0]}.")
    understood = {*needs[kind], *_ANY_ROPE}
    rope.allow_only(**{name: None for name in rope.values if name not in understood})
    rotary = Rotary(theta=theta, factor=rope.get("factor", 1.0))
    if kind != "llama3":
        return rotary
    trained = rope.get("original_max_position_embeddings", settings.get("max_position_embeddings", 2048))
    short, long = (trained / rope.required(name, float) for name in ("high_freq_factor", "low_freq_factor"))
    return dataclasses.replace(rotary, blended_wavelengths=(short, long))


def _config(settings: Settings) -> Config:
    settings.allow_only(sliding_window=None)
    sizes = split_width(settings.get("hidden_size", 4096), settings.get("num_attention_heads", 32))
    sizes["head_size"] = settings.get("head_dim", sizes["head_size"])
    return Config(
        vocab_size=settings.get("vocab_size", 32000),
        **sizes,
        kv_heads=settings.get("num_key_value_heads", sizes["heads"]),
        mlp_width=settings.get("intermediate_size", 11008),
        layers=settings.get("num_hidden_layers", 32),
        rotary=_rotary(settings),
        attention_bias=settings.get("attention_bias", False),
        mlp_bias=settings.get("mlp_bias", False),
        activation=settings.get("hidden_act", "silu"),
        norm_epsilon=settings.get("rms_norm_eps", 1e-6),
        tied=settings.get("tie_word_embeddings", False),
        end_tokens=end_tokens(settings, 2),
    )


def _names(config: Config) -> Names:
    block = {
        "attention.query": "self_attn.q_proj",
        "attention.key": "self_attn.k_proj",
        "attention.value": "self_attn.v_proj",
        "attention.out": "self_attn.o_proj",
        "attention_norm": "input_layernorm",
        "mlp.gate": "mlp.gate_proj",
        "mlp.up": "mlp.up_proj",
        "mlp.down": "mlp.down_proj",
        "mlp_norm": "post_attention_layernorm",
    }
    return {"embeddings.tokens": "embed_tokens", "decoder.norm": "norm"} | under(
        "decoder.blocks.{}", "layers.{}", block
    )


LLAMA = Family(
    model=Decoder,
    architectures=("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"),
    config=_config,
    names=_names,
    prefix="model.",
    unused=r".*rotary_emb\.inv_freq",
)
