"""The peers that JAX can call, each in its own best way, behind the signature of `dot_product_attention`.

One that lacks a feature raises `NotImplementedError` with the reason.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_attn

type Attention = Callable[..., Any]
MOST_STORED_SCORES = 2**30


def refuse(options: dict[str, Any], *features: str) -> None:
    for name in (*features, "sinks", "return_residual"):
        if (value := options.get(name)) is not None and not (isinstance(value, int | float | tuple) and not value):
            raise NotImplementedError(f"has no {name}")


def _dense_bias(bias: Any, distance: Array, dtype: Any) -> Array | None:
    if isinstance(bias, pallas_attn.ALiBi):
        return (-jnp.asarray(bias.slopes)[:, None, None] * abs(distance)).astype(dtype)
    if isinstance(bias, pallas_attn.RelativeBias):
        # Built by skewing copies of one line. The gradient of a gather would be a scatter, many times slower.
        table, n = jnp.asarray(bias.table), distance.shape[-1]
        line = table[:, jnp.clip(jnp.arange(1 - n, n + 1) + table.shape[1] // 2, 0, table.shape[1] - 1)]
        return jnp.tile(line, n)[:, : n * (2 * n - 1)].reshape(1, len(table), n, -1)[..., n - 1 :].astype(dtype)
    return bias


def _for_jax_nn(q: Array, k: Array, options: dict[str, Any], has_window: bool) -> dict[str, Any]:
    """What `jax.nn.dot_product_attention` has no argument for becomes a dense bias or mask."""
    offset, window, ids = map(options.get, ("query_offset", "local_window_size", "segment_ids"))
    is_causal, rules = options.get("is_causal", False), []
    distance = jnp.arange(k.shape[1]) - jnp.arange(q.shape[1])[:, None]
    distance = distance - (jnp.zeros(1, int) if offset is None else offset)[:, None, None, None]
    if ids is not None:
        query_ids, key_ids = ids if isinstance(ids, tuple) else (ids, ids)
        rules.append(query_ids[:, None, :, None] == key_ids[:, None, None, :])
    if is_causal and offset is not None and q.shape[1] > 1:  # For one new token, the cache's length says it all.
        rules.append(distance <= 0)
    if window and not has_window:
        rules.append((distance >= -window[0]) & (distance <= window[1]))
    return {name: options.get(name) for name in ("scale", "query_seq_lengths", "key_value_seq_lengths")} | {
        "bias": _dense_bias(options.get("bias"), distance, q.dtype),
        "mask": functools.reduce(jnp.logical_and, rules) if rules else None,
        "is_causal": is_causal and offset is None,
        "local_window_size": window if has_window else None,
    }


def jax_nn(implementation: Any, q: Array, k: Array, v: Array, **options: Any) -> Array:
    refuse(options, "logits_soft_cap", "dropout_rate")
    if implementation == "xla" and math.prod(q.shape[:-1]) * k.shape[1] > MOST_STORED_SCORES:
        raise NotImplementedError("would store too many scores")
    has_window = implementation == "xla" or options.get("is_causal", False)
    return jax.nn.dot_product_attention(
        q, k, v, **_for_jax_nn(q, k, options, has_window), implementation=implementation
    )


def tokamax(q: Array, k: Array, v: Array, **options: Any) -> Array:
    import tokamax

    refuse(options, "dropout_rate")
    cap = options.get("logits_soft_cap")
    return tokamax.dot_product_attention(
        q, k, v, **_for_jax_nn(q, k, options, True), logits_soft_cap=cap, implementation="mosaic"
    )


def cudnn_private(segments: np.ndarray | None, q: Array, k: Array, v: Array, **options: Any) -> Array:
    """What cuDNN can do beyond `jax.nn`, through JAX's private wrapper: its packed layout, and dropout.

    The layout is made from `segments` beforehand, as a data loader would make it.
    """
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    refuse(options, "logits_soft_cap", "bias", "local_window_size")
    layout: dict[str, Any]
    if segments is not None:
        counts = [np.bincount(row) for row in segments]

        def table(rows: list[np.ndarray], extra: int) -> np.ndarray:
            width = max(map(len, rows)) + extra
            return np.stack([np.pad(row, (0, width - len(row)), constant_values=-1) for row in rows]).astype(np.int32)

        lengths, starts = table(counts, 0), table([np.cumsum(c) - c for c in counts], 1)
        layout = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": starts, "kv_offsets": starts}
    elif options.get("dropout_rate"):
        lengths = options["query_seq_lengths"]
        layout = {"q_seqlen": lengths, "kv_seqlen": lengths, "dropout_rate": options["dropout_rate"]}
    else:
        raise NotImplementedError("is the same as cudnn here")
    mask_type = MaskType.PADDING_CAUSAL if options.get("is_causal") else MaskType.PADDING
    return dot_product_attention(
        q, k, v, scale=options.get("scale") or q.shape[-1] ** -0.5, mask_type=mask_type, **layout
    )


def peers(segments: np.ndarray | None = None) -> dict[str, Attention]:
    return {
        "cudnn": functools.partial(jax_nn, "cudnn"),
        "cudnn-private": functools.partial(cudnn_private, segments),
        "tokamax": tokamax,
        "jax.nn-xla": functools.partial(jax_nn, "xla"),
    }
