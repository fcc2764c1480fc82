"""GPT-2 and GPTBigCode (StarCoder)."""

import dataclasses

from ..architectures import Decoder
from ..config import Config
from .family import Family, Names, end_tokens, fused_attention, split_width, under
from .settings import Settings


def _config(settings: Settings, activation: str) -> Config:
    width = settings.get(("hidden_size", "n_embd"), 768)
    return Config(
        vocab_size=settings.get("vocab_size", 50257),
        **split_width(width, settings.get(("num_attention_heads", "n_head"), 12)),
        mlp_width=settings.get("n_inner", 4 * width),
        layers=settings.get(("num_hidden_layers", "n_layer"), 12),
        positions="learned",
        max_positions=settings.get(("max_position_embeddings", "n_positions"), 1024),
        scale_scores=settings.get("scale_attn_weights", True),
        attention_bias=True,
        attention_dropout=settings.get("attn_pdrop", 0.1),
        mlp_bias=True,
        activation=settings.get("activation_function", activation),
        gated=False,
        norm="layer",
        norm_epsilon=settings.get("layer_norm_epsilon", 1e-5),
        tied=settings.get("tie_word_embeddings", True),
        end_tokens=end_tokens(settings, 50256),
    )


def _gpt2_config(settings: Settings) -> Config:
    by_layer = settings.get("scale_attn_by_inverse_layer_idx", False)
    return dataclasses.replace(_config(settings, "gelu_new"), scale_by_layer=by_layer)


def _bigcode_config(settings: Settings) -> Config:
    # `scale_attention_softmax_in_fp32` divides half-precision scores by the layer's number only to multiply
    # them back before the softmax. Scores are float32 here, so it must not touch the scale.
    kv_heads = 1 if settings.get("multi_query", True) else None
    return dataclasses.replace(_config(settings, "gelu_pytorch_tanh"), kv_heads=kv_heads)


def _names(config: Config, *, by_head: bool) -> Names:
    block = {
        **fused_attention(config, "attn.c_attn", by_head=by_head),
        "attention.out": "attn.c_proj",
        "attention_norm": "ln_1",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
        "mlp_norm": "ln_2",
    }
    return {
        "embeddings.tokens": "wte",
        "embeddings.positions": "wpe",
        "decoder.norm": "ln_f",
        **under("decoder.blocks.{}", "h.{}", block),
    }


GPT2 = Family(
    model=Decoder,
    architectures=("GPT2LMHeadModel", "GPT2Model"),
    config=_gpt2_config,
    names=lambda config: _names(config, by_head=False),
    prefix="transformer.",
    unused=r"bias|h\.\d+\.attn\.(masked_)?bias",  # Stored causal masks.
    inputs_first=True,
)
BIGCODE = dataclasses.replace(
    GPT2,
    architectures=("GPTBigCodeForCausalLM", "GPTBigCodeModel"),
    config=_bigcode_config,
    names=lambda config: _names(config, by_head=config.key_heads > 1),
    inputs_first=False,
)
