"""Gemma 2, and Gemma 3's text model."""

import dataclasses

from ..config import Config, Rotary
from . import llama
from .rotary import FULL, SLIDING, causal_reach, rotary, rotary_of, sliding
from .settings import Settings

_DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
_BLOCK = llama.BLOCK | {
    "attention_branch_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_branch_norm": "post_feedforward_layernorm",
}


def _gemma(settings: Settings, full: Rotary, *, period: int, own: Rotary | None = None) -> Config:
    """The last layer of every `period` sees the whole document."""
    settings.allow_only(use_bidirectional_attention=False)
    config = llama.llama_like(settings.with_defaults(_DEFAULTS), full)
    reach = causal_reach(settings)
    return dataclasses.replace(
        config,
        sliding=sliding(settings, config.layers, reach=reach, slides=lambda i: (i + 1) % period > 0, own=own),
        scale_size=settings.get("query_pre_attn_scalar", 256.0),
        activation=settings.get("hidden_activation", "gelu_pytorch_tanh"),
        norm="rms_from_one",
        branch_norm=True,
        scale_embeddings=True,
    )


def _gemma2(settings: Settings) -> Config:
    return dataclasses.replace(
        _gemma(settings, rotary(settings), period=2),
        score_cap=settings.nullable("attn_logit_softcapping", 50.0),
        logit_cap=settings.nullable("final_logit_softcapping", 30.0),
    )


def _gemma3(settings: Settings) -> Config:
    settings.allow_only(attn_logit_softcapping=None)  # transformers reads it, and does not apply it.
    full = rotary_of(settings, FULL, theta=settings.get("rope_theta", 1e6), scaled=True)
    own = rotary_of(settings, SLIDING, theta=settings.get("rope_local_base_freq", 1e4), scaled=False)
    period = settings.positive("sliding_window_pattern", 6)
    return dataclasses.replace(
        _gemma(settings.with_defaults({"vocab_size": 262208}), full, period=period, own=own),
        query_key_norm=True,
        logit_cap=settings.optional("final_logit_softcapping", float),
    )


GEMMA2 = dataclasses.replace(
    llama.LLAMA,
    architectures=("Gemma2ForCausalLM", "Gemma2Model"),
    config=_gemma2,
    names=lambda config: llama.names(_BLOCK),
)
GEMMA3 = dataclasses.replace(GEMMA2, architectures=("Gemma3ForCausalLM", "Gemma3TextModel"), config=_gemma3)
