"""BERT, RoBERTa, XLM-RoBERTa and MPNet."""

import dataclasses

from ..architectures import Encoder
from ..config import Config, Head
from .family import Family, Names, class_count, encoder_architectures, split_width, under
from .settings import Settings

_EMBEDDINGS = {
    "tokens": "word_embeddings",
    "positions": "position_embeddings",
    "types": "token_type_embeddings",
    "norm": "LayerNorm",
}
_MLP = {"mlp.up": "intermediate.dense", "mlp.down": "output.dense", "mlp_norm": "output.LayerNorm"}
_BLOCK = _MLP | {
    "attention.query": "attention.self.query",
    "attention.key": "attention.self.key",
    "attention.value": "attention.self.value",
    "attention.out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
}
_MPNET_BLOCK = {
    **_MLP,
    **under("attention", "attention.attn", {"query": "q", "key": "k", "value": "v", "out": "o"}),
    "attention_norm": "attention.LayerNorm",
}


def _config(settings: Settings, vocab_size: int) -> Config:
    settings.allow_only(position_embedding_type="absolute")
    return Config(
        vocab_size=settings.get("vocab_size", vocab_size),
        **split_width(settings.get("hidden_size", 768), settings.get("num_attention_heads", 12)),
        mlp_width=settings.get("intermediate_size", 3072),
        layers=settings.get("num_hidden_layers", 12),
        positions="learned",
        max_positions=settings.get("max_position_embeddings", 512),
        token_types=settings.get("type_vocab_size", 2),
        attention_bias=True,
        attention_dropout=settings.get("attention_probs_dropout_prob", 0.1),
        mlp_bias=True,
        activation=settings.get("hidden_act", "gelu"),
        gated=False,
        norm="layer",
        norm_epsilon=settings.get("layer_norm_eps", 1e-12),
        post_norm=True,
        embedding_norm=True,
        labels=class_count(settings),
        tied=settings.get("tie_word_embeddings", True),
    )


def _bert_config(settings: Settings) -> Config:
    config = _config(settings, 30522)
    return dataclasses.replace(config, head=Head(activation=config.activation))


def _roberta_config(settings: Settings, vocab_size: int) -> Config:
    return dataclasses.replace(_config(settings, vocab_size), padding_token=settings.get("pad_token_id", 1))


def _mpnet_config(settings: Settings) -> Config:
    # transformers reads neither this setting nor the padding token when it numbers positions.
    settings.allow_only(relative_attention_num_buckets=32)
    return dataclasses.replace(_config(settings, 30527), positions="learned+t5", padding_token=1, token_types=0)


def _body(block: Names) -> Names:
    return {
        **under("embeddings", "embeddings", _EMBEDDINGS),
        **under("encoder.blocks.{}", "encoder.layer.{}", block),
        "encoder.bias": "encoder.relative_attention_bias",
    }


def _bert_names(config: Config) -> Names:
    masked = {"dense": "transform.dense", "norm": "transform.LayerNorm", "output": "decoder"}
    classes = {"heads.pooler": "pooler.dense", "heads.classifier": "classifier"}
    return {**_body(_BLOCK), **under("heads", "cls.predictions", masked), **classes}


def _roberta_names(config: Config, block: Names = _BLOCK) -> Names:
    return {
        **_body(block),
        **under("heads", "lm_head", {"dense": "dense", "norm": "layer_norm", "output": "decoder"}),
        "heads.pooler": "classifier.dense" if config.labels else "pooler.dense",
        "heads.classifier": "classifier.out_proj",
    }


BERT = Family(
    model=Encoder,
    architectures=(*encoder_architectures("Bert"), "BertForPreTraining"),
    config=_bert_config,
    names=_bert_names,
    prefix="bert.",
    # Counting buffers, and the heads of pretraining where a classifier has taken their place.
    unused=r"embeddings\.(position|token_type)_ids|pooler\.dense\..*|cls\.(predictions|seq_relationship)\..*|lm_head\..*",
    twins={"cls.predictions.decoder.bias": "cls.predictions.bias"},
)
ROBERTA = dataclasses.replace(
    BERT,
    architectures=encoder_architectures("Roberta"),
    config=lambda settings: _roberta_config(settings, 50265),
    names=_roberta_names,
    prefix="roberta.",
    twins={"lm_head.decoder.bias": "lm_head.bias"},
)
XLM_ROBERTA = dataclasses.replace(
    ROBERTA, architectures=encoder_architectures("XLMRoberta"), config=lambda settings: _roberta_config(settings, 30522)
)
MPNET = dataclasses.replace(
    ROBERTA,
    architectures=encoder_architectures("MPNet"),
    config=_mpnet_config,
    names=lambda config: _roberta_names(config, _MPNET_BLOCK),
    prefix="mpnet.",
)
