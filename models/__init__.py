"""Flax NNX transformers on `pallas_attn`, which load Hugging Face checkpoints."""

from models.architectures import Decoder, Encoder, EncoderDecoder
from models.checkpoint import load
from models.comparison import compare
from models.config import Config, Experts, Rotary
from models.generation import generate
from models.retrieval import Retriever
from models.tokenizer import Tokenizer
from models.training import loss, make_step, train

__all__ = [
    "Config",
    "Decoder",
    "Encoder",
    "EncoderDecoder",
    "Experts",
    "Retriever",
    "Rotary",
    "Tokenizer",
    "compare",
    "generate",
    "load",
    "loss",
    "make_step",
    "train",
]
