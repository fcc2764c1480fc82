"""Every option of the call, as a function from the shape of the scores to its arguments."""

import jax
import numpy as np

from tests.support.compare import normal


def _lengths(seed, B, n):
    return np.random.default_rng(seed).integers(n // 3, n + 1, B, np.int32)


def _segments(B, H, T, S):
    """Three documents and some padding, with other boundaries in each row."""
    cuts = np.sort(np.random.default_rng(0).random((B, 3, 1)), axis=1)
    ids = [np.array([4, 0, 7, -1], np.int32)[((np.arange(n) + 0.5) / n > 0.2 + 0.8 * cuts).sum(1)] for n in (T, S)]
    return {"segment_ids": tuple(ids)}


OPTIONS = {
    "causal": lambda B, H, T, S: {"is_causal": True},
    "window": lambda B, H, T, S: {"local_window_size": (S // 2, 9)},
    "offset": lambda B, H, T, S: {"query_offset": _lengths(1, B, 40) - 20 + S - T, "local_window_size": (S // 2, 9)},
    "lengths": lambda B, H, T, S: {"query_seq_lengths": _lengths(2, B, T), "key_value_seq_lengths": _lengths(3, B, S)},
    "segments": _segments,
    "mask": lambda B, H, T, S: {"mask": np.random.default_rng(4).random((B, 1, T, S)) < 0.7},
    "bias": lambda B, H, T, S: {"bias": normal(5, 1, H, T, S)},
    "key bias": lambda B, H, T, S: {"other_bias": normal(6, B, 1, 1, S, dtype="float32")},
    "alibi": lambda B, H, T, S: {"slopes": np.geomspace(0.05, 0.002, H, dtype=np.float32)},
    "relative": lambda B, H, T, S: {"table": normal(7, H, 21, dtype="float32")},
    "scale": lambda B, H, T, S: {"scale": np.array(0.15, np.float32)},
    "cap": lambda B, H, T, S: {"logits_soft_cap": 2.0},
    "sinks": lambda B, H, T, S: {"sinks": 2 + normal(8, H, dtype="float32")},
    "dropout": lambda B, H, T, S: {"dropout_rate": 0.25, "dropout_rng": jax.random.key(1)},
    "lse": lambda B, H, T, S: {"return_residual": True},
    "reproducible": lambda B, H, T, S: {"reproducible": True},
}


def options_for(names, q, k):
    (B, T, H, _), S = q.shape, k.shape[1]
    options = {} if T == S else {"query_offset": S - T}
    for name in names:
        options |= OPTIONS[name](B, H, T, S)
    return options
