"""T5, in its first and its gated form, and Switch Transformers."""

import dataclasses

from ..architectures import EncoderDecoder
from ..config import Config, Experts
from .family import Family, Fused, Names, end_tokens, under
from .settings import Settings


def _shared(settings: Settings, *, width: int, layers: int, heads: int) -> Config:
    tied = settings.get("tie_word_embeddings", True)
    return Config.t5(
        vocab_size=settings.get("vocab_size", 32128),
        width=settings.get(("hidden_size", "d_model"), width),
        mlp_width=settings.get("d_ff", 2048),
        layers=settings.get(("num_hidden_layers", "num_layers"), layers),
        heads=settings.get(("num_attention_heads", "num_heads"), heads),
        head_size=settings.get("d_kv", 64),
        buckets=settings.get("relative_attention_num_buckets", 32),
        max_distance=settings.get("relative_attention_max_distance", 128),
        norm_epsilon=settings.get("layer_norm_epsilon", 1e-6),
        attention_dropout=settings.get("dropout_rate", 0.1),
        tied=tied,
        scale_output=tied,
        start_token=settings.get(("decoder_start_token_id", "pad_token_id"), 0),
        end_tokens=end_tokens(settings, 1),
    )


def _t5_config(settings: Settings) -> Config:
    shared, kind = _shared(settings, width=512, layers=6, heads=8), settings.get("feed_forward_proj", "relu")
    return dataclasses.replace(
        shared,
        decoder_layers=settings.get("num_decoder_layers", shared.layers),
        activation=settings.get("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")),
        gated=settings.get("is_gated_act", kind.startswith("gated-")),
        # Older files scale the output if and only if they tie it. Newer ones have a setting for each.
        scale_output=settings.get("scale_decoder_outputs", shared.tied),
    )


def describe(config: Config) -> dict[str, object]:
    gated = "gated-gelu" if config.activation == "gelu_new" else f"gated-{config.activation}"
    return {
        "model_type": "t5",
        "vocab_size": config.vocab_size,
        "d_model": config.width,
        "d_ff": config.mlp_width,
        "num_layers": config.layers,
        "num_decoder_layers": config.decoder_layers or config.layers,
        "num_heads": config.heads,
        "d_kv": config.head_size,
        "relative_attention_num_buckets": config.buckets,
        "relative_attention_max_distance": config.max_distance,
        "feed_forward_proj": gated if config.gated else config.activation,
        "layer_norm_epsilon": config.norm_epsilon,
        "dropout_rate": config.attention_dropout,
        "tie_word_embeddings": config.tied,
        "scale_decoder_outputs": config.scale_output,
        "decoder_start_token_id": config.start_token,
        "eos_token_id": list(config.end_tokens) or None,
    }


def _sparse_layers(settings: Settings, side: str, layers: int) -> tuple[int, ...]:
    step = settings.get(f"{side}_sparse_step", layers // (settings.get(f"num_sparse_{side}_layers", 3) or 1))
    return tuple(i for i in range(layers) if step == 1 or (step > 1 and i % step == 1))


def _switch_config(settings: Settings) -> Config:
    settings.allow_only(router_dtype="float32")
    shared = _shared(settings, width=768, layers=12, heads=12)
    decoder_layers = settings.get(
        "num_decoder_layers", shared.layers if "num_decoder_layers" in settings.values else 12
    )
    experts = Experts(
        count=settings.get("num_experts", 8),
        capacity=settings.get("expert_capacity", 64),
        encoder_layers=_sparse_layers(settings, "encoder", shared.layers),
        decoder_layers=_sparse_layers(settings, "decoder", decoder_layers),
        router_bias=settings.get("router_bias", False),
    )
    activation = settings.get("dense_act_fn", "relu")
    return dataclasses.replace(shared, decoder_layers=decoder_layers, experts=experts, activation=activation)


def _attention(ours: str, layer: str, theirs: str) -> Names:
    projections = {"query": "q", "key": "k", "value": "v", "out": "o"}
    return under(ours, f"{layer}.{theirs}", projections) | {f"{ours}_norm": f"{layer}.layer_norm"}


def _names(config: Config) -> Names:
    names: dict[str, str | Fused] = {"embeddings.tokens": "shared"}
    dense = {"gate": "wi_0", "up": "wi_1" if config.gated else "wi", "down": "wo"}
    sparse = {"router": "router.classifier", "ups": "experts.expert_{}.wi", "downs": "experts.expert_{}.wo"}
    for side, last in [("encoder", "layer.1"), ("decoder", "layer.2")]:
        block = {
            **_attention("attention", "layer.0", "SelfAttention"),
            **_attention("cross", "layer.1", "EncDecAttention"),
            **under("mlp", f"{last}.{'mlp' if config.experts else 'DenseReluDense'}", dense | sparse),
            "mlp_norm": f"{last}.layer_norm",
        }
        ends = {"bias": "block.0.layer.0.SelfAttention.relative_attention_bias", "norm": "final_layer_norm"}
        names |= under(side, side, {**ends, **under("blocks.{}", "block.{}", block)})
    return names


T5 = Family(
    model=EncoderDecoder,
    architectures=("T5ForConditionalGeneration", "T5WithLMHeadModel", "T5Model"),
    config=_t5_config,
    names=_names,
    unused=r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",  # A slip in early files.
    aliases=("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
)
SWITCH = dataclasses.replace(
    T5, architectures=("SwitchTransformersForConditionalGeneration", "SwitchTransformersModel"), config=_switch_config
)
