"""The libraries that JAX can call. What one has no argument for becomes a dense array, or `NotImplementedError`."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from bench.peers.call import Call, Output

MOST_STORED_SCORES = 2**30


def _refuse(call: Call, *features: str) -> None:
    for name in features:
        if getattr(call, name):
            raise NotImplementedError(f"has no {name}")


def _with_causal_window(call: Call) -> Call:
    """cuDNN has a window only beside causality."""
    return call if call.is_causal and call.window and call.window[0] is not None else call.with_window_as_mask()


def _window(call: Call) -> tuple[int, int] | None:
    if call.window is None:
        return None
    left, right = call.window
    return call.key.shape[1] if left is None else left, right


def jax_nn(implementation: Literal["xla", "cudnn"], call: Call) -> Output:
    _refuse(call, "soft_cap", "dropout_rate")
    if implementation == "xla" and math.prod(call.query.shape[:-1]) * call.key.shape[1] > MOST_STORED_SCORES:
        raise NotImplementedError("would store too many scores")
    call = _with_causal_window(call.with_segments_as_mask())
    size = call.value.shape[-1]
    attend = functools.partial(
        jax.nn.dot_product_attention,
        call.query,
        call.key,
        jnp.pad(call.value, [(0, 0)] * 3 + [(0, call.key.shape[-1] - size)]),  # It takes only one head size.
        call.dense_bias(),
        call.dense_mask(),
        scale=call.scale,
        is_causal=call.is_causal,
        query_seq_lengths=call.query_lengths,
        key_value_seq_lengths=call.key_lengths,
        local_window_size=_window(call),
        implementation=implementation,
    )
    out, lse = attend(return_residual=True) if call.returns_lse else (attend(), None)
    return Output(out=out[..., :size], lse=lse)


def tokamax(implementation: str, call: Call) -> Output:
    import tokamax
    from tokamax._src.ops.attention.api import IMPLEMENTATIONS

    if implementation == "triton" and "triton" not in IMPLEMENTATIONS:
        raise NotImplementedError("needs jax-triton, which is not installed")
    _refuse(call, "dropout_rate", "returns_lse")
    call = call.with_segments_as_mask()
    out = tokamax.dot_product_attention(
        call.query,
        call.key,
        call.value,
        call.dense_bias(),
        call.dense_mask(),
        scale=call.scale,
        is_causal=call.is_causal,
        query_seq_lengths=call.query_lengths,
        key_value_seq_lengths=call.key_lengths,
        local_window_size=_window(call),
        logits_soft_cap=call.soft_cap,
        implementation=implementation,
    )
    return Output(out=out)


def _packed_layout(segments: np.ndarray) -> dict[str, np.ndarray]:
    counts = [np.bincount(row) for row in segments]

    def table(rows: list[np.ndarray], extra: int) -> np.ndarray:
        width = max(map(len, rows)) + extra
        return np.stack([np.pad(row, (0, width - len(row)), constant_values=-1) for row in rows]).astype(np.int32)

    lengths, starts = table(counts, 0), table([np.cumsum(c) - c for c in counts], 1)
    return {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": starts, "kv_offsets": starts}


def private_cudnn(segments: np.ndarray | None, call: Call) -> Output:
    """JAX's private wrapper adds a packed layout, dropout, score functions and a head size of the values' own.

    The layout is made from `segments` beforehand, as a data loader would make it.
    """
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    _refuse(call, "soft_cap", "returns_lse")
    call = _with_causal_window(call)
    options: dict[str, object] = {}
    if segments is not None:
        options |= _packed_layout(segments)
    elif call.key_lengths is not None:
        options |= {"q_seqlen": call.query_lengths, "kv_seqlen": call.key_lengths}
    if options:
        options["mask_type"] = MaskType.PADDING_CAUSAL if call.is_causal else MaskType.PADDING
    elif call.is_causal:
        options["mask_type"] = MaskType.CAUSAL
    if window := _window(call):
        options["sliding_window_length"] = window[0] + 1
    if call.score_function:
        if "score_mod" not in inspect.signature(dot_product_attention).parameters:
            raise NotImplementedError("has no score function in this release of JAX")
        options |= {"score_mod": call.score_function.function, "score_mod_args": call.score_function.arguments}
    attend: Callable[..., jax.Array] = dot_product_attention
    tensors = call.query, call.key, call.value, call.dense_bias(), call.dense_mask()
    return Output(out=attend(*tensors, scale=call.scale, dropout_rate=call.dropout_rate, **options))
