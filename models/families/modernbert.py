"""ModernBERT."""

from ..architectures import Encoder
from ..config import Config, Head
from .family import Family, Names, class_count, encoder_architectures, fused, fused_attention, split_width, under
from .rotary import FULL, SLIDING, rotary_of, sliding
from .settings import Settings


def _config(settings: Settings) -> Config:
    layers, period = settings.get("num_hidden_layers", 22), settings.positive("global_attn_every_n_layers", 3)
    reach = settings.get("local_attention", 128) // 2
    own = rotary_of(settings, SLIDING, theta=settings.get("local_rope_theta", 1e4), scaled=True)
    return Config(
        vocab_size=settings.get("vocab_size", 50368),
        **split_width(settings.get("hidden_size", 768), settings.get("num_attention_heads", 12)),
        mlp_width=settings.get("intermediate_size", 1152),
        layers=layers,
        rotary=rotary_of(settings, FULL, theta=settings.get("global_rope_theta", 1.6e5), scaled=True),
        sliding=sliding(settings, layers, reach=reach, slides=lambda i: i % period > 0, own=own),
        max_positions=settings.get("max_position_embeddings", 8192),
        attention_bias=settings.get("attention_bias", False),
        attention_dropout=settings.get("attention_dropout", 0.0),
        mlp_bias=settings.get("mlp_bias", False),
        activation=settings.get("hidden_activation", "gelu"),
        norm="layer",
        norm_bias=settings.get("norm_bias", False),
        norm_epsilon=settings.get("norm_eps", 1e-5),
        embedding_norm=True,
        first_norm=False,
        labels=class_count(settings),
        tied=settings.get("tie_word_embeddings", True),
        head=Head(
            activation=settings.get("classifier_activation", "gelu"),
            dense_bias=settings.get("classifier_bias", False),
            token_bias=settings.get("decoder_bias", True),
            normed_classifier=True,
            pooling=settings.get("classifier_pooling", "cls"),
        ),
    )


def _names(config: Config) -> Names:
    block = {
        **fused_attention(config, "attn.Wqkv", by_head=False),
        "attention.out": "attn.Wo",
        "attention_norm": "attn_norm",
        **fused("mlp.Wi", {"mlp.gate": config.mlp_width, "mlp.up": config.mlp_width}),
        "mlp.down": "mlp.Wo",
        "mlp_norm": "mlp_norm",
    }
    return {
        **under("embeddings", "embeddings", {"tokens": "tok_embeddings", "norm": "norm"}),
        **under("encoder.blocks.{}", "layers.{}", block),
        "encoder.norm": "final_norm",
        **under("heads", "head", {"dense": "dense", "norm": "norm"}),
        "heads.output": "decoder",
        "heads.classifier": "classifier",
    }


MODERNBERT = Family(
    model=Encoder, architectures=encoder_architectures("ModernBert"), config=_config, names=_names, prefix="model."
)
