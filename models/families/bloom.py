"""BLOOM."""

from ..architectures import Decoder
from ..config import Config
from .family import Family, Names, end_tokens, fused_attention, split_width, under
from .settings import Settings


def _config(settings: Settings) -> Config:
    settings.allow_only(apply_residual_connection_post_layernorm=False)
    if settings.get("pretraining_tp", 1) > 1:
        settings.allow_only(slow_but_exact=False)  # With it, transformers leaves out two biases in each block.
    width = settings.get(("n_embed", "hidden_size"), 64)
    return Config(
        vocab_size=settings.get("vocab_size", 250880),
        **split_width(width, settings.get(("num_attention_heads", "n_head"), 8)),
        mlp_width=4 * width,
        layers=settings.get(("num_hidden_layers", "n_layer"), 2),
        positions="alibi",
        attention_bias=True,
        attention_dropout=settings.get("attention_dropout", 0.0),
        mlp_bias=True,
        activation="gelu_new",
        gated=False,
        norm="layer",
        norm_epsilon=settings.get("layer_norm_epsilon", 1e-5),
        embedding_norm=True,
        tied=settings.get("tie_word_embeddings", True),
        end_tokens=end_tokens(settings, 2),
    )


def _names(config: Config) -> Names:
    block = {
        **fused_attention(config, "self_attention.query_key_value", by_head=True),
        "attention.out": "self_attention.dense",
        "attention_norm": "input_layernorm",
        "mlp.up": "mlp.dense_h_to_4h",
        "mlp.down": "mlp.dense_4h_to_h",
        "mlp_norm": "post_attention_layernorm",
    }
    return {
        "embeddings.tokens": "word_embeddings",
        "embeddings.norm": "word_embeddings_layernorm",
        "decoder.norm": "ln_f",
        **under("decoder.blocks.{}", "h.{}", block),
    }


BLOOM = Family(
    model=Decoder,
    architectures=("BloomForCausalLM", "BloomModel"),
    config=_config,
    names=_names,
    prefix="transformer.",
)
