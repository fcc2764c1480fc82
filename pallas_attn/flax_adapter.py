"""An `attention_fn` for Flax's attention layers. Nothing here imports Flax."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_attn import arguments
from pallas_attn.api import dot_product_attention
from pallas_attn.tracing import usual_rules


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionInputs:
    """Arrays that change from call to call. Pass it as the `mask` of a layer that uses `flax_attention_fn`.

    Each field is the argument of that name of `dot_product_attention`.
    """

    mask: Any = None
    bias: Any = None
    segment_ids: Any = None
    query_seq_lengths: Any = None
    key_value_seq_lengths: Any = None
    query_offset: Any = None
    sinks: Any = None


_FROM_THE_LAYER = {"query", "key", "value", "dropout_rate", "dropout_rng", "broadcast_dropout", "return_residual"}


def flax_attention_fn(**options: Any) -> Callable[..., Array]:
    """An `attention_fn` for `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    Args:
        **options: Arguments of `dot_product_attention` for every call, such as `is_causal=True`.
            Dropout is set on the layer.
    """
    allowed = inspect.signature(dot_product_attention).parameters.keys() - _FROM_THE_LAYER
    if unknown := options.keys() - allowed:
        raise TypeError(
            f"flax_attention_fn does not take {sorted(unknown)}; set dropout on the layer. It takes {sorted(allowed)}."
        )

    # Linen passes only the keywords that the signature names, so `**kwargs` would silently lose the mask.
    def attention_fn(
        query: Array,
        key: Array,
        value: Array,
        bias: Any = None,
        mask: Any = None,
        *,
        broadcast_dropout: bool = True,
        dropout_rng: Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: Any = None,
        precision: Any = None,  # Products are always exact and summed in float32.
        module: Any = None,
        is_causal: bool = False,
        qk_attn_weights_einsum: Any = None,
        attn_weights_value_einsum: Any = None,
    ) -> Array:
        if module is not None:
            raise ValueError("sow_weights=True needs the attention weights, which fused attention never forms.")
        if qk_attn_weights_einsum or attn_weights_value_einsum:
            raise ValueError("A custom einsum (qk_attn_weights_einsum_cls or the like) cannot run in fused attention.")
        if not isinstance(mask, AttentionInputs):  # Flax's own masks are floats, with zero for hidden.
            mask = AttentionInputs(mask=None if mask is None else jnp.asarray(mask).astype(bool))
        call = _combine(options, vars(mask), bias)
        call["is_causal"] = call.get("is_causal", False) or is_causal
        if dropout_rate and not deterministic:
            call |= {"dropout_rate": dropout_rate, "dropout_rng": dropout_rng, "broadcast_dropout": broadcast_dropout}
        dtype = dtype or jnp.result_type(query, key, value)
        return dot_product_attention(query.astype(dtype), key.astype(dtype), value.astype(dtype), **call)

    return attention_fn


@usual_rules()
def _combine(fixed: dict[str, Any], inputs: dict[str, Any], bias: Any) -> dict[str, Any]:
    """Biases add up and masks intersect. Anything else may be given only once."""
    call = {name: x for name, x in fixed.items() if x is not None}
    for name, x in inputs.items():
        if x is None or name == "bias":
            continue
        if name == "mask" and name in call:
            x = jnp.logical_and(arguments.booleans(x), arguments.booleans(call[name]))
        elif name in call:
            raise ValueError(f"{name} was given both to flax_attention_fn and in AttentionInputs; give it once.")
        call[name] = x
    return call | {"bias": (call.get("bias"), inputs["bias"], bias)}
