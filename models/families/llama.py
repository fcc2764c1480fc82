"""Llama in all its generations, and the families that differ from it by a setting or two: Mistral and Qwen."""

import dataclasses

from ..architectures import Decoder
from ..config import Config, Rotary
from .family import Family, Names, end_tokens, split_width, under
from .rotary import causal_reach, rotary, sliding
from .settings import Settings

BLOCK = {
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.out": "self_attn.o_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "attention_norm": "input_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
    "mlp_norm": "post_attention_layernorm",
}
_QWEN_DEFAULTS = {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "eos_token_id": None}


def llama_like(settings: Settings, rotary: Rotary) -> Config:
    sizes = split_width(settings.get("hidden_size", 4096), settings.get("num_attention_heads", 32))
    sizes["head_size"] = settings.get("head_dim", sizes["head_size"])
    return Config(
        vocab_size=settings.get("vocab_size", 32000),
        **sizes,
        kv_heads=settings.get("num_key_value_heads", sizes["heads"]),
        mlp_width=settings.get("intermediate_size", 11008),
        layers=settings.get("num_hidden_layers", 32),
        rotary=rotary,
        attention_bias=settings.get("attention_bias", False),
        attention_dropout=settings.get("attention_dropout", 0.0),
        activation=settings.get("hidden_act", "silu"),
        norm_epsilon=settings.get("rms_norm_eps", 1e-6),
        tied=settings.get("tie_word_embeddings", False),
        end_tokens=end_tokens(settings, 2),
    )


def names(block: Names) -> Names:
    return {
        "embeddings.tokens": "embed_tokens",
        "decoder.norm": "norm",
        **under("decoder.blocks.{}", "layers.{}", block),
    }


def _llama(settings: Settings) -> Config:
    settings.allow_only(sliding_window=None)
    return dataclasses.replace(llama_like(settings, rotary(settings)), mlp_bias=settings.get("mlp_bias", False))


def describe(config: Config) -> dict[str, object]:
    scaling = {"rope_type": "linear", "factor": config.rotary.factor}
    return {
        "model_type": "llama",
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.key_heads,
        "head_dim": config.head_size,
        "rope_theta": config.rotary.theta,
        "rope_scaling": None if config.rotary.factor == 1 else scaling,
        "attention_bias": config.attention_bias,
        "attention_dropout": config.attention_dropout,
        "mlp_bias": config.mlp_bias,
        "hidden_act": config.activation,
        "rms_norm_eps": config.norm_epsilon,
        "tie_word_embeddings": config.tied,
        "bos_token_id": None,
        "eos_token_id": list(config.end_tokens) or None,
    }


def _mistral(settings: Settings) -> Config:
    settings = settings.with_defaults({"intermediate_size": 14336, "num_key_value_heads": 8})
    config, reach = llama_like(settings, rotary(settings)), causal_reach(settings)
    layers = sliding(settings, config.layers, reach=reach, slides=lambda _: reach is not None)
    return dataclasses.replace(config, attention_bias=False, sliding=layers)


def _qwen(settings: Settings) -> Config:
    settings = settings.with_defaults(_QWEN_DEFAULTS)
    config, first = llama_like(settings, rotary(settings)), settings.get("max_window_layers", 28)
    reach = causal_reach(settings) if settings.get("use_sliding_window", False) else None
    layers = sliding(settings, config.layers, reach=reach, slides=lambda i: reach is not None and i >= first)
    return dataclasses.replace(config, sliding=layers)


def _qwen2(settings: Settings) -> Config:
    return dataclasses.replace(_qwen(settings), attention_bias=True, attention_out_bias=False)


def _qwen3(settings: Settings) -> Config:
    return dataclasses.replace(_qwen(settings.with_defaults({"head_dim": 128})), query_key_norm=True)


LLAMA = Family(
    model=Decoder,
    architectures=("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"),
    config=_llama,
    names=lambda config: names(BLOCK),
    prefix="model.",
    unused=r".*rotary_emb\.inv_freq",
)
MISTRAL = dataclasses.replace(LLAMA, architectures=("MistralForCausalLM", "MistralModel"), config=_mistral)
QWEN2 = dataclasses.replace(LLAMA, architectures=("Qwen2ForCausalLM", "Qwen2Model"), config=_qwen2)
QWEN3 = dataclasses.replace(LLAMA, architectures=("Qwen3ForCausalLM", "Qwen3Model"), config=_qwen3)
