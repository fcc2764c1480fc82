"""A call on its way to a peer. Masks and position biases stay rules until the peer needs them as arrays."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from bench import rules
from pallas_attn import ALiBi, RelativeBias

type Visible = Callable[[Array, Array, Array], Array]  # Of the indices of row, query and key.
type Bias = Array | ALiBi | RelativeBias | rules.ForgettingGate
type Attend = Callable[["Call"], "Output"]


class Output(NamedTuple):
    out: Array
    lse: Array | None = None


class ScoreFunction(NamedTuple):
    function: Callable[..., Array]  # Of the scores and `arguments`.
    arguments: tuple[Array, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    query: Array
    key: Array
    value: Array
    scale: float
    bias: Bias | None = None
    masks: tuple[Visible, ...] = ()
    prefix: rules.Prefix | None = None  # If that is the one mask.
    is_causal: bool = False  # From the first query and the first key on.
    window: rules.Band | None = None
    segment_ids: tuple[Array, Array] | None = None
    query_lengths: Array | None = None
    key_lengths: Array | None = None
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    score_function: ScoreFunction | None = None
    returns_lse: bool = False

    @staticmethod
    def of(
        query: Array,
        key: Array,
        value: Array,
        *,
        bias: Bias | None = None,
        mask: rules.MaskRule | None = None,
        scale: float | None = None,
        is_causal: bool = False,
        segment_ids: Array | tuple[Array, Array] | None = None,
        query_seq_lengths: Array | None = None,
        key_value_seq_lengths: Array | None = None,
        local_window_size: rules.Band | None = None,
        query_offset: Array | None = None,
        logits_soft_cap: float | None = None,
        sinks: Array | None = None,
        dropout_rate: float = 0.0,
        dropout_rng: Array | None = None,  # A peer draws its own mask.
        return_residual: bool = False,
        reproducible: bool = False,  # A peer need not be.
    ) -> "Call":
        """From the arguments of `dot_product_attention`."""
        if sinks is not None or return_residual:
            raise NotImplementedError("has neither sinks nor a differentiable log-sum-exp")
        call = Call(
            query=query,
            key=key,
            value=value,
            scale=query.shape[-1] ** -0.5 if scale is None else scale,
            bias=bias,
            is_causal=is_causal or isinstance(mask, rules.Causal),
            window=local_window_size,
            segment_ids=(segment_ids, segment_ids) if isinstance(segment_ids, Array) else segment_ids,
            query_lengths=query_seq_lengths,
            key_lengths=key_value_seq_lengths,
            soft_cap=logits_soft_cap,
            dropout_rate=dropout_rate,
        )
        if mask and not isinstance(mask, rules.Causal):
            prefix = mask if isinstance(mask, rules.Prefix) else None
            window = local_window_size or mask.band
            call = dataclasses.replace(call, masks=(mask.visible,), window=window, prefix=prefix)
        if query_offset is None:
            return call
        if bias is not None or mask or local_window_size or not is_causal:
            raise NotImplementedError("is given an offset only for plain decoding")
        call = dataclasses.replace(call, is_causal=False)  # For one new token, the cache's length says it all.
        return call if query.shape[1] == 1 else call.masked(lambda b, i, j: j <= i + query_offset[b])

    def masked(self, visible: Visible) -> "Call":
        return dataclasses.replace(self, masks=(*self.masks, visible))

    def with_window_as_mask(self) -> "Call":
        if self.window is None:
            return self
        left, right = self.window
        call = dataclasses.replace(self, window=None).masked(lambda b, i, j: j <= i + right)
        return call if left is None else call.masked(lambda b, i, j: j >= i - left)

    def with_segments_as_mask(self) -> "Call":
        if self.segment_ids is None:
            return self
        query_ids, key_ids = self.segment_ids
        return dataclasses.replace(self, segment_ids=None).masked(lambda b, i, j: query_ids[b, i] == key_ids[b, j])

    def visible(self, b: Array, i: Array, j: Array) -> Array:
        """What all of `masks` allow."""
        visible = jnp.ones(jnp.broadcast_shapes(i.shape, j.shape), bool)
        for mask in self.masks:
            visible &= mask(b, i, j)
        return visible

    def dense_mask(self) -> Array | None:
        batch, queries, keys = *self.query.shape[:2], self.key.shape[1]
        return self.visible(*rules.indices(batch=batch, queries=queries, keys=keys)) if self.masks else None

    def dense_bias(self) -> Array | None:
        tokens, dtype = self.key.shape[1], self.query.dtype
        match self.bias:
            case ALiBi(slopes=slopes):
                distance = abs(jnp.arange(tokens) - jnp.arange(tokens)[:, None])
                return (-jnp.asarray(slopes)[None, :, None, None] * distance).astype(dtype)
            case RelativeBias(table=table):
                return _skewed(jnp.asarray(table), tokens).astype(dtype)
            case rules.ForgettingGate():
                return self.bias().astype(dtype)
        return self.bias


def _skewed(table: Array, n: int) -> Array:
    """Built by skewing copies of one line. The gradient of a gather would be a scatter, many times slower."""
    line = table[:, jnp.clip(jnp.arange(1 - n, n + 1) + table.shape[1] // 2, 0, table.shape[1] - 1)]
    return jnp.tile(line, n)[:, : n * (2 * n - 1)].reshape(1, len(table), n, -1)[..., n - 1 :]
