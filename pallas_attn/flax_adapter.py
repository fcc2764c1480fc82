"""An `attention_fn` for Flax's attention layers. Nothing here imports Flax."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pallas_attn import arguments
from pallas_attn.api import Biases, Mask, dot_product_attention
from pallas_attn.biases import ALiBi, RelativeBias
from pallas_attn.core.tracing import usual_rules

_FROM_THE_LAYER = {"query", "key", "value", "dropout_rate", "dropout_rng", "broadcast_dropout", "return_residual"}
_LAST_VISIBLE = "last_visible"


class _NotAnArrayError(TypeError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` still answers."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionInputs:
    """What changes from call to call. Pass it as the `mask` of a layer that uses `flax_attention_fn`.

    Each field is the argument of that name of `dot_product_attention`.
    """

    mask: Mask | None = None
    bias: Biases | None = None
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None
    query_seq_lengths: ArrayLike | None = None
    key_value_seq_lengths: ArrayLike | None = None
    query_offset: ArrayLike | None = None
    sinks: ArrayLike | None = None

    def __post_init__(self) -> None:
        # A function is no valid leaf under jit, remat or scan. As a `Partial` it belongs to the tree's structure.
        for name in ("mask", "bias"):
            wrapped = jax.tree.map(lambda x: jax.tree_util.Partial(x) if callable(x) else x, getattr(self, name))
            object.__setattr__(self, name, wrapped)

    @property
    def ndim(self) -> NoReturn:
        """The first thing that Flax's `combine_masks` asks of a mask."""
        raise _NotAnArrayError(
            "Flax cannot combine AttentionInputs with another mask, as a layer does under decode=True. Pass an array "
            "as the layer's mask, and give the other fields to flax_attention_fn."
        )


def flax_attention_fn(**options: object) -> Callable[..., Array]:
    """An `attention_fn` for `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    Two that have equal options are equal, so layers built alike share their compiled code.

    Args:
        **options: Arguments of `dot_product_attention` for every call, such as `is_causal=True`. Dropout is set on
            the layer. For `decode=True`, `query_offset="last_visible"` puts a lone query at the last key that the
            layer's mask shows in any row, which is the newest token of Flax's cache.
    """
    allowed = inspect.signature(dot_product_attention).parameters.keys() - _FROM_THE_LAYER
    if unknown := options.keys() - allowed:
        raise TypeError(
            f"flax_attention_fn does not take {sorted(unknown)}; set dropout on the layer. It takes {sorted(allowed)}."
        )
    given = {name: x for name, x in options.items() if x is not None}
    if not isinstance(offset := given.get("query_offset"), str):
        return _AttentionFn(options=given, finds_position=False)
    if offset != _LAST_VISIBLE:
        raise ValueError(f"query_offset must be integers or {_LAST_VISIBLE!r}, got {offset!r}.")
    del given["query_offset"]
    return _AttentionFn(options=given, finds_position=True)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _AttentionFn:
    """Not a pytree: Flax keeps an `attention_fn` among a layer's static attributes, and compares those."""

    options: Mapping[str, object]
    finds_position: bool

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _AttentionFn):
            return NotImplemented
        ours, theirs = (self.options, self.finds_position), (other.options, other.finds_position)
        has_one_structure = len({jax.tree.structure(ours), jax.tree.structure(theirs)}) == 1
        return has_one_structure and jax.tree.all(jax.tree.map(_are_alike, ours, theirs))

    def __hash__(self) -> int:
        return hash(frozenset(self.options))

    # Linen passes only the keywords that the signature names, so `**kwargs` would silently lose the mask.
    def __call__(
        self,
        query: Array,
        key: Array,
        value: Array,
        bias: Biases | None = None,
        mask: Mask | AttentionInputs | None = None,
        *,
        broadcast_dropout: bool = True,
        dropout_rng: Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        precision: jax.lax.PrecisionLike = None,
        module: object = None,
        is_causal: bool = False,
        qk_attn_weights_einsum: Callable[..., Array] | None = None,
        attn_weights_value_einsum: Callable[..., Array] | None = None,
    ) -> Array:
        if module is not None:
            raise ValueError("sow_weights=True needs the attention weights, which fused attention never forms.")
        if qk_attn_weights_einsum or attn_weights_value_einsum:
            raise ValueError("A custom einsum (qk_attn_weights_einsum_cls or the like) cannot run in fused attention.")
        inputs = mask if isinstance(mask, AttentionInputs) else AttentionInputs(mask=_from_flax(mask))
        call = _combine(self.options, inputs, bias)
        call["is_causal"] = call.get("is_causal", False) or is_causal
        call.setdefault("precision", precision)

        # A layer does not say that it is decoding, but it then passes one query and an array as the mask.
        is_lone_query = query.shape[-3] == 1 < key.shape[-3]
        if is_lone_query and mask is not inputs and isinstance(inputs.mask, Array) and "query_offset" not in call:
            if self.finds_position:
                position = _last_visible(inputs.mask, keys=key.shape[-3])
                call = {"query_offset": position, "key_value_seq_lengths": position + 1} | call
            elif _uses_positions(call):
                raise ValueError(
                    "Causality, windows and position biases need the query's position among the keys, which Flax does "
                    f"not pass on. Under decode=True, use flax_attention_fn(query_offset={_LAST_VISIBLE!r}), which "
                    "reads it off the cache's mask; a mask of your own must then leave the newest token visible in "
                    "some row. Without Flax's cache, give the position as query_offset in AttentionInputs."
                )

        if dropout_rate and not deterministic:
            call |= {"dropout_rate": dropout_rate, "dropout_rng": dropout_rng, "broadcast_dropout": broadcast_dropout}
        dtype = dtype or jnp.result_type(query, key, value)
        return dot_product_attention(query.astype(dtype), key.astype(dtype), value.astype(dtype), **call)


def _are_alike(a: object, b: object) -> bool:
    """Arrays are compared by value where this process can read it."""
    if a is b:
        return True
    if type(a) is not type(b) or isinstance(a, jax.core.Tracer):
        return False
    if not (isinstance(a, Array | np.ndarray) and isinstance(b, Array | np.ndarray)):
        return a == b
    is_readable = all(isinstance(x, np.ndarray) or x.is_fully_addressable for x in (a, b))
    return is_readable and a.dtype == b.dtype and np.array_equal(a, b)


def _from_flax(mask: Mask | None) -> Mask | None:
    """Flax's own masks are floats, with zero for hidden."""
    if callable(mask):
        return lambda: jnp.asarray(mask()).astype(bool)
    return None if mask is None else jnp.asarray(mask).astype(bool)


def _intersect(*masks: Mask) -> Mask:
    """A function if any of them is one, so that nothing of the scores' size is stored."""

    def visible() -> Array:
        each = (jnp.asarray(arguments.booleans(x() if callable(x) else x)) for x in masks)
        return functools.reduce(jnp.logical_and, each)

    return visible if any(map(callable, masks)) else visible()


@usual_rules()
def _combine(options: Mapping[str, object], inputs: AttentionInputs, bias: Biases | None) -> dict[str, Any]:
    """Biases add up and masks intersect. Anything else may be given only once."""
    call: dict[str, Any] = dict(options)
    for name, x in vars(inputs).items():
        if x is None or name == "bias":
            continue
        if name in call and name != "mask":
            raise ValueError(f"{name} was given both to flax_attention_fn and in AttentionInputs; give it once.")
        call[name] = _intersect(x, call[name]) if name in call else x
    return call | {"bias": (call.get("bias"), inputs.bias, bias)}


@usual_rules()
def _last_visible(mask: Array, *, keys: int) -> Array:
    """Over all rows, since they share the cache's index and some may be hiding a padding token."""
    return jnp.where(mask, jnp.arange(keys), 0).max(initial=0)


def _uses_positions(call: Mapping[str, object]) -> bool:
    def has_position_bias(bias: object) -> bool:
        if isinstance(bias, tuple):
            return any(map(has_position_bias, bias))
        return has_position_bias(jax.eval_shape(bias)) if callable(bias) else isinstance(bias, ALiBi | RelativeBias)

    return bool(call["is_causal"]) or "local_window_size" in call or has_position_bias(call["bias"])
