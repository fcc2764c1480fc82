"""BERT, RoBERTa and XLM-RoBERTa."""

import dataclasses

from ..architectures import Encoder
from ..config import Config
from .family import Family, Names, architecture, split_width, under
from .settings import Settings


def _config(settings: Settings, vocab_size: int = 30522) -> Config:
    settings.allow_only(position_embedding_type="absolute")
    labels = len(settings.get("id2label", {})) or settings.get("num_labels", 2)
    return Config(
        vocab_size=settings.get("vocab_size", vocab_size),
        **split_width(settings.get("hidden_size", 768), settings.get("num_attention_heads", 12)),
        mlp_width=settings.get("intermediate_size", 3072),
        layers=settings.get("num_hidden_layers", 12),
        positions="learned",
        max_positions=settings.get("max_position_embeddings", 512),
        token_types=settings.get("type_vocab_size", 2),
        attention_bias=True,
        mlp_bias=True,
        activation=settings.get("hidden_act", "gelu"),
        gated=False,
        norm="layer",
        norm_epsilon=settings.get("layer_norm_eps", 1e-12),
        post_norm=True,
        embedding_norm=True,
        labels=labels if architecture(settings).endswith("ForSequenceClassification") else 0,
    )


def _names(config: Config) -> Names:
    embeddings = {
        "tokens": "word_embeddings",
        "positions": "position_embeddings",
        "types": "token_type_embeddings",
        "norm": "LayerNorm",
    }
    block = {
        "attention.query": "attention.self.query",
        "attention.key": "attention.self.key",
        "attention.value": "attention.self.value",
        "attention.out": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "mlp.up": "intermediate.dense",
        "mlp.down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    }
    is_bert = config.padding_token is None
    return {
        **under("embeddings", "embeddings", embeddings),
        **under("encoder.blocks.{}", "encoder.layer.{}", block),
        "pooler": "pooler.dense" if is_bert else "classifier.dense",
        "classifier": "classifier" if is_bert else "classifier.out_proj",
    }


def _architectures(name: str) -> tuple[str, ...]:
    return tuple(name + head for head in ("Model", "ForMaskedLM", "ForSequenceClassification"))


def _roberta(name: str, vocab_size: int) -> Family:
    def config(settings: Settings) -> Config:
        return dataclasses.replace(_config(settings, vocab_size), padding_token=settings.get("pad_token_id", 1))

    return dataclasses.replace(BERT, architectures=_architectures(name), config=config, prefix="roberta.")


BERT = Family(
    model=Encoder,
    architectures=(*_architectures("Bert"), "BertForPreTraining"),
    config=_config,
    names=_names,
    prefix="bert.",
    # Counting buffers, and the heads of pretraining.
    unused=r"embeddings\.(position|token_type)_ids|pooler\.dense\..*|cls\.(predictions|seq_relationship)\..*|lm_head\..*",
)
ROBERTA = _roberta("Roberta", 50265)
XLM_ROBERTA = _roberta("XLMRoberta", 30522)
