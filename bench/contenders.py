"""Our function and the peers that JAX can call, each called in its own best way.

A contender maps a workload to a function of its inputs, or raises `NotImplementedError` with the reason.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_attn
from bench.workloads import T5_REACH, Inputs, Workload

type Attention = Callable[[Inputs], Array]
DENSE_LIMIT = 2**30  # Scores that a peer may be asked to store.


def ours(w: Workload, **options: Any) -> Attention:
    def attention(x: Inputs) -> Array:
        result = pallas_attn.dot_product_attention(x["q"], x["k"], x["v"], **w.options(x), **options)
        return (result[0] + result[1][..., None]).astype(w.dtype) if w.residual else result

    return attention


def refuse(w: Workload, *features: str) -> None:
    if missing := [feature for feature in (*features, "sinks", "residual") if getattr(w, feature)]:
        raise NotImplementedError(f"has no {missing[0].replace('_', ' ')}")


def _distance(w: Workload, x: Inputs) -> Array:
    offset = (x["lengths"] - w.queries)[:, None, None, None] if w.new_tokens else jnp.zeros((1, 1, 1, 1), int)
    return jnp.arange(w.tokens) - jnp.arange(w.queries)[:, None] - offset


def dense_bias(w: Workload, x: Inputs) -> Array | None:
    if w.bias == "alibi":
        return (-x["slopes"][:, None, None] * abs(_distance(w, x))).astype(w.dtype)
    if w.bias == "t5":
        # Built by skewing copies of one line. The gradient of a gather would be a scatter, many times slower.
        line = x["table"][:, jnp.clip(jnp.arange(1 - w.tokens, w.tokens + 1), -T5_REACH, T5_REACH) + T5_REACH]
        copies = jnp.tile(line, w.tokens)[:, : w.tokens * (2 * w.tokens - 1)]
        return copies.reshape(1, w.heads, w.tokens, -1)[..., w.tokens - 1 :].astype(w.dtype)
    return x.get("bias")


def dense_mask(w: Workload, x: Inputs, window: bool) -> Array | None:
    """The rules that a peer has no argument for."""
    rules = []
    if w.documents:
        rules.append(x["segments"][:, None, :, None] == x["segments"][:, None, None, :])
    if w.queries > 1 and w.new_tokens:
        rules.append(_distance(w, x) <= 0)
    if window and w.window:
        rules.append((_distance(w, x) >= -w.window[0]) & (_distance(w, x) <= w.window[1]))
    return functools.reduce(jnp.logical_and, rules) if rules else None


def _common_options(w: Workload, x: Inputs, native_window: bool) -> dict[str, Any]:
    return {
        "bias": dense_bias(w, x),
        "mask": dense_mask(w, x, window=not native_window),
        "is_causal": w.causal and not w.new_tokens,
        "local_window_size": w.window if native_window else None,
        "query_seq_lengths": x["lengths"] if w.padded else None,
        "key_value_seq_lengths": x.get("lengths"),
    }


def jax_nn(w: Workload, implementation: Any) -> Attention:
    refuse(w, "soft_cap", "dropout")
    if implementation == "xla" and w.batch * w.heads * w.queries * w.tokens > DENSE_LIMIT:
        raise NotImplementedError("would store too many scores")
    return lambda x: jax.nn.dot_product_attention(
        x["q"], x["k"], x["v"], **_common_options(w, x, implementation == "xla" or w.causal), implementation=implementation
    )


def cudnn_direct(w: Workload) -> Attention:
    """What cuDNN can do beyond `jax.nn`, through JAX's private wrapper: its packed layout, and dropout."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    refuse(w, "soft_cap", "bias", "window")
    if w.documents:
        counts = [np.bincount(row) for row in w.segments]
        most = max(map(len, counts))
        lengths = np.stack([np.pad(c, (0, most - len(c)), constant_values=-1) for c in counts]).astype(np.int32)
        starts = np.stack([np.pad(np.cumsum(c) - c, (0, most + 1 - len(c)), constant_values=-1) for c in counts])
        layout: dict[str, Any] = {"q_offsets": starts.astype(np.int32), "kv_offsets": starts.astype(np.int32)}
    elif w.dropout:
        lengths, layout = w.lengths, {"dropout_rate": w.dropout}
    else:
        raise NotImplementedError("is the same as cudnn here")
    mask_type = MaskType.PADDING_CAUSAL if w.causal else MaskType.PADDING
    arrays: dict[str, Any] = {"q_seqlen": lengths, "kv_seqlen": lengths}
    return lambda x: dot_product_attention(x["q"], x["k"], x["v"], scale=w.size**-0.5, mask_type=mask_type, **arrays, **layout)


def tokamax(w: Workload) -> Attention:
    import tokamax

    refuse(w, "dropout")
    return lambda x: tokamax.dot_product_attention(
        x["q"], x["k"], x["v"], **_common_options(w, x, True), logits_soft_cap=w.soft_cap, implementation="mosaic"
    )


PEERS: dict[str, Callable[[Workload], Attention]] = {
    "cudnn": functools.partial(jax_nn, implementation="cudnn"),
    "cudnn-direct": cudnn_direct,
    "tokamax": tokamax,
    "jax.nn-xla": functools.partial(jax_nn, implementation="xla"),
}


def step(w: Workload, attention: Attention) -> Callable[[Inputs], dict[str, Array]]:
    """What is timed: the output, and the gradients if the workload has a backward pass."""

    def run(x: Inputs) -> dict[str, Array]:
        if not w.backward:
            return {"out": attention(x)}
        out, pull = jax.vjp(lambda learned: attention(x | learned), {name: x[name] for name in w.learned})
        return {"out": out} | pull(x["d_out"])[0]

    return run
