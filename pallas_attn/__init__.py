"""Flash attention for JAX, with biases, packed segments and grouped heads."""

from pallas_attn.api import choose_implementation, dot_product_attention, merge_attention
from pallas_attn.biases import ALiBi, RelativeBias
from pallas_attn.caches import Paged, Quantized
from pallas_attn.core.tuning import Tiles, Tuning
from pallas_attn.flax_adapter import AttentionInputs, flax_attention_fn
from pallas_attn.inspection import draw_tiles, explain_fusion
from pallas_attn.transforms.vjp import RESIDUAL_NAME

__all__ = [
    "RESIDUAL_NAME",
    "ALiBi",
    "AttentionInputs",
    "Paged",
    "Quantized",
    "RelativeBias",
    "Tiles",
    "Tuning",
    "choose_implementation",
    "dot_product_attention",
    "draw_tiles",
    "explain_fusion",
    "flax_attention_fn",
    "merge_attention",
]
