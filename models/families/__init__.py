"""The checkpoints that can be loaded, by their `model_type`."""

from ..architectures import Architecture, Decoder, EncoderDecoder
from ..config import Config
from . import bert, bloom, gemma, gpt, llama, modernbert, t5
from .family import Family, architecture
from .settings import Settings

FAMILIES = {
    "bert": bert.BERT,
    "roberta": bert.ROBERTA,
    "xlm-roberta": bert.XLM_ROBERTA,
    "mpnet": bert.MPNET,
    "modernbert": modernbert.MODERNBERT,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gpt2": gpt.GPT2,
    "gpt_bigcode": gpt.BIGCODE,
    "bloom": bloom.BLOOM,
    "t5": t5.T5,
    "switch_transformers": t5.SWITCH,
}


def identify(settings: Settings) -> Family:
    if (family := FAMILIES.get(kind := settings.get("model_type", ""))) is None:
        raise ValueError(f"config.json: model_type={kind!r} is not supported; the choices are {', '.join(FAMILIES)}.")
    if architecture(settings) not in ("", *family.architectures):
        choices = ", ".join(family.architectures)
        raise ValueError(
            f"config.json: architecture {architecture(settings)} is not supported; the choices are {choices}."
        )
    # `auto_map` means that the checkpoint brings code of its own.
    settings.allow_only(auto_map={}, quantization_config=None, pruned_heads={}, add_cross_attention=False)
    settings.allow_only(is_causal=family.model is Decoder)
    if family.model is not Decoder:
        settings.allow_only(is_decoder=False)
    return family


def describe(model: type[Architecture], config: Config) -> dict[str, object]:
    """The `config.json` of a model that came from no checkpoint."""
    if issubclass(model, Decoder):
        return llama.describe(config)
    if issubclass(model, EncoderDecoder):
        return t5.describe(config)
    raise ValueError("Only an encoder that was loaded from a checkpoint can be saved: transformers has none like this.")
