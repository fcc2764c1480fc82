"""Flax NNX transformers on `pallas_attn`, which load Hugging Face checkpoints."""

from . import text
from .architectures import Decoder, Encoder, EncoderDecoder
from .comparison import compare
from .config import Config, Experts, Rotary, Sliding
from .generation import generate
from .hub.loading import load
from .hub.saving import save
from .hub.tokenizer import Tokenizer
from .retrieval import Retriever
from .training import loss, make_step, train

__all__ = [
    "Config",
    "Decoder",
    "Encoder",
    "EncoderDecoder",
    "Experts",
    "Retriever",
    "Rotary",
    "Sliding",
    "Tokenizer",
    "compare",
    "generate",
    "load",
    "loss",
    "make_step",
    "save",
    "text",
    "train",
]
