"""Flax NNX transformers on `pallas_attn`, which load Hugging Face checkpoints."""

from models.architectures import Decoder, Encoder, EncoderDecoder
from models.config import Config, Experts, Rotary
from models.training import loss, make_step, train

__all__ = ["Config", "Decoder", "Encoder", "EncoderDecoder", "Experts", "Rotary", "loss", "make_step", "train"]
