"""The measure for gradients on data with a mean: ordinary attention, with the roundings that its matmuls make."""

import numpy as np

from tests.support.compare import normal


def off_centre(T, key_mean, value_mean, dtype, S=None):
    """One head's q, k, v and dO. A mean may be an array along the tokens."""
    q, k, v, d_out = (normal(i, 1, n, 1, 64, dtype="float32") for i, n in enumerate((T, S or T, S or T, T)))
    k, v = k + np.reshape(key_mean, (-1, 1, 1)), v + np.reshape(value_mean, (-1, 1, 1))
    return [x.astype(dtype) for x in (q, k, v, d_out)]


def gradients(x, is_causal, operand=lambda a: a, result=lambda a: a):
    """In float64, but for `operand` and `result`, which round what goes into and comes out of a matmul."""
    q, k, v, d_out = (operand(np.float64(a[0, :, 0])) for a in x)
    s = np.where(np.tri(len(q), len(k), 0 if is_causal else len(k)), q @ k.T / 8, -np.inf)
    p = np.exp(s - s.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)
    dp = result(d_out @ v.T)
    ds = operand(p * (dp - (p * dp).sum(-1, keepdims=True)) / 8)
    return [result(g) for g in (ds @ k, ds.T @ q, operand(p).T @ d_out)]


def assert_as_accurate(got, x, is_causal=False, **roundings):
    """By default, as unfused attention in the dtype of `x`."""
    rounded = lambda a: np.float64(a.astype(x[0].dtype))
    unfused = gradients(x, is_causal, **(roundings or {"operand": rounded, "result": rounded}))
    for name, ours, theirs, want in zip("qkv", got, unfused, gradients(x, is_causal), strict=True):
        ours, theirs = (np.linalg.norm(g - want) / np.linalg.norm(want) for g in (np.float64(ours)[0, :, 0], theirs))
        assert ours <= 1.5 * theirs, f"d{name}: error {ours:.2%}, unfused {theirs:.2%}"
