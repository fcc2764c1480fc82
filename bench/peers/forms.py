"""Ways to put one call to a library. Each computes the same function, in a way that some library runs faster."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from bench import rules
from bench.peers import libraries
from bench.peers.call import Attend, Call, ScoreFunction
from pallas_attn import ALiBi, merge_attention


def _pad_tokens(x: Array, before: int, after: int) -> Array:
    return jnp.pad(x, [(0, 0), (before, after), (0, 0), (0, 0)])


def _whole_rows(x: Array) -> Array:
    return jnp.full(x.shape[0], x.shape[1], jnp.int32)


def direct(call: Call, attend: Attend) -> Array:
    return attend(call).out


def dense_window(call: Call, attend: Attend) -> Array:
    """Beside a window or lengths, tokamax drops causality, the only rule by which its backward pass skips."""
    return attend(call.with_window_as_mask()).out


def _shift(call: Call) -> tuple[Call, int]:
    """Pads the queries in front and the keys behind, which moves the window's right edge onto the diagonal."""
    assert call.window
    left, right = call.window
    moved = replace(
        call,
        query=_pad_tokens(call.query, right, 0),
        key=_pad_tokens(call.key, 0, right),
        value=_pad_tokens(call.value, 0, right),
        is_causal=True,
        window=None if left is None else (left + right, 0),
        masks=(lambda b, i, j: call.visible(b, jnp.maximum(i - right, 0), j),) if call.masks else (),
    )
    return moved, right


def shifted(call: Call, attend: Attend) -> Array:
    """A window that reaches ahead as a causal one, which cuDNN skips."""
    moved, shift = _shift(call)
    return attend(replace(moved, key_lengths=_whole_rows(call.key))).out[:, shift:]


def shifted_dense(call: Call, attend: Attend) -> Array:
    """`shifted`, with all but causality in the mask, as in `dense_window`."""
    moved, shift = _shift(call)
    return dense_window(moved.masked(lambda b, i, j: j < call.key.shape[1]), attend)[:, shift:]


def chunked(call: Call, attend: Attend) -> Array:
    """Each chunk of queries as a row of its own, beside a copy of the keys within its reach."""
    assert call.window
    assert call.window[0] is not None
    batch, tokens = call.query.shape[:2]
    left, right = call.window[0], 0 if call.is_causal else call.window[1]
    size = math.gcd(tokens, 2 ** max((left + right + 1).bit_length() - 2, 0))  # About half the window.
    chunks, before, after = tokens // size, math.ceil(left / size), math.ceil(right / size)
    masked = replace(call, window=(left, right)).with_window_as_mask()

    def within_reach(x: Array) -> Array:
        x = _pad_tokens(x, before * size, after * size).reshape(batch, -1, size, *x.shape[2:])
        x = jnp.concatenate([x[:, start : start + chunks] for start in range(before + 1 + after)], axis=2)
        return x.reshape(batch * chunks, *x.shape[2:])

    def visible(row: Array, i: Array, j: Array) -> Array:
        b, chunk = jnp.divmod(row, chunks)
        i, j = chunk * size + i, (chunk - before) * size + j
        return (j >= 0) & (j < tokens) & masked.visible(b, i, j)

    query = call.query.reshape(batch * chunks, size, *call.query.shape[2:])
    key, value = within_reach(call.key), within_reach(call.value)
    out = attend(replace(masked, query=query, key=key, value=value, masks=(visible,), is_causal=False)).out
    return out.reshape(batch, tokens, *out.shape[2:])


def two_calls(call: Call, attend: Attend) -> Array:
    """A prefix mask without a mask: the prefix by its lengths, and the rest from a causal call."""
    assert call.prefix
    lengths, longest, call = call.prefix.lengths, call.prefix.longest, replace(call, masks=())
    query, key, value = (x[:, :longest] for x in (call.query, call.key, call.value))
    prefix = attend(replace(call, query=query, key=key, value=value, query_lengths=lengths, key_lengths=lengths)).out
    rest = attend(replace(call, is_causal=True)).out
    is_prefix = (jnp.arange(rest.shape[1]) < lengths[:, None])[..., None, None]
    return jnp.where(is_prefix, _pad_tokens(prefix, 0, rest.shape[1] - longest), rest)


def _key_bias(call: Call) -> Array:
    """`[B or 1, H, S]`. The rest of a causal ALiBi or of a forgetting gate is constant along a row, and cancels."""
    if isinstance(call.bias, rules.ForgettingGate):
        return -call.bias.sums
    assert isinstance(call.bias, ALiBi)
    return jnp.asarray(call.bias.slopes)[None, :, None] * jnp.arange(call.key.shape[1])


def bias_on_keys(call: Call, attend: Attend) -> Array:
    """It reaches thousands, so it stays float32. cuDNN takes no bias that lacks an axis of queries."""
    return attend(replace(call, bias=_key_bias(call)[:, :, None])).out


def bias_in_heads(call: Call, attend: Attend) -> Array:
    """The bias on the keys as three more features of each key, which together hold its 24 bits."""
    bias = jnp.broadcast_to(_key_bias(call).swapaxes(1, 2) / call.scale, call.key.shape[:-1])
    info, parts = jnp.finfo(call.key.dtype), []
    for _ in range(3):
        parts.append(lax.reduce_precision(bias, info.nexp, info.nmant))  # XLA may leave out a cast and its inverse.
        bias = lax.stop_gradient(bias - parts[-1])
    extra = jnp.stack(parts + [jnp.zeros_like(bias)] * 5, -1).astype(call.key.dtype)  # cuDNN's heads grow by eights.
    query = jnp.concatenate([call.query, jnp.ones_like(extra)], -1)
    return attend(replace(call, query=query, key=jnp.concatenate([call.key, extra], -1), bias=None)).out


def score_function(call: Call, attend: Attend) -> Array:
    """A soft cap and ALiBi as a function that cuDNN fuses."""
    cap, bias = call.soft_cap, call.bias

    def modify(scores: Array, *slopes: Array) -> Array:
        if cap:
            scores = cap * jnp.tanh(scores / cap)
        if slopes:
            i, j = (lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (2, 3))
            scores -= slopes[0] * abs(j - i).astype(scores.dtype)
        return scores

    if isinstance(bias, ALiBi):
        function = ScoreFunction(function=modify, arguments=(jnp.asarray(bias.slopes)[None, :, None, None],))
    elif bias is None:
        function = ScoreFunction(function=modify, arguments=())
    else:
        raise NotImplementedError("would cap the scores after adding the bias")
    return attend(replace(call, soft_cap=None, bias=None, score_function=function)).out


def _fold(call: Call) -> Call:
    batch, tokens, heads, size = call.query.shape
    key_heads = call.key.shape[2]
    group = heads // key_heads
    query = call.query.reshape(batch, tokens, key_heads, group, size).swapaxes(2, 3).reshape(batch, -1, key_heads, size)
    return replace(call, query=query, masks=(lambda b, i, j: call.visible(b, i // group, j),) if call.masks else ())


def _unfold(x: Array, like: Array) -> Array:
    batch, tokens, heads, _ = like.shape
    return x.reshape(batch, tokens, -1, *x.shape[2:]).swapaxes(2, 3).reshape(batch, tokens, heads, *x.shape[3:])


def folded(call: Call, attend: Attend) -> Array:
    """The heads of a group as more queries, so that they read the cache once."""
    return _unfold(attend(_fold(call)).out, call.query)


def folded_and_merged(call: Call, attend: Attend) -> Array:
    """`folded` without a mask, over the old tokens. XLA takes the few new ones, and the two results are merged."""
    assert call.key_lengths is not None
    new_tokens = call.query.shape[1]
    old_lengths, call = call.key_lengths - new_tokens, replace(call, masks=(), returns_lse=True)
    old = attend(_fold(replace(call, key_lengths=old_lengths)))
    take = jax.vmap(lambda x, start: lax.dynamic_slice_in_dim(x, start, new_tokens))
    key, value = take(call.key, old_lengths), take(call.value, old_lengths)
    new = libraries.jax_nn("xla", replace(call, key=key, value=value, key_lengths=None, is_causal=True))
    assert old.lse is not None
    assert new.lse is not None
    residuals = [x.astype(jnp.float32) for x in (_unfold(old.lse, call.query), new.lse)]
    return merge_attention([_unfold(old.out, call.query), new.out], residuals)[0]


def padded(call: Call, attend: Attend) -> Array:
    """Lengths rounded up to a multiple of eight. JAX lets cuDNN train only at even ones."""
    tokens = call.query.shape[1]
    extra, bias = -tokens % 8, call.dense_bias()
    longer = replace(
        call,
        query=_pad_tokens(call.query, 0, extra),
        key=_pad_tokens(call.key, 0, extra),
        value=_pad_tokens(call.value, 0, extra),
        bias=None if bias is None else jnp.pad(bias, [(0, 0), (0, 0), (0, extra), (0, extra)]),
        key_lengths=_whole_rows(call.key) if call.key_lengths is None else call.key_lengths,
    )
    return attend(longer).out[:, :tokens]


def repeated_heads(call: Call, attend: Attend) -> Array:
    """A copy of the one key head for each query head, which gives the backward pass more blocks."""
    key, value = (jnp.repeat(x, call.query.shape[2] // x.shape[2], axis=2) for x in (call.key, call.value))
    return attend(replace(call, key=key, value=value)).out
