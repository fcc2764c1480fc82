"""Checks the options of a call and brings each into the shape that `Problem` describes."""

import math
import numbers
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_attn.algorithm import dropout
from pallas_attn.algorithm.masking import FAR
from pallas_attn.biases import ALiBi, RelativeBias
from pallas_attn.core.arrays import Shape
from pallas_attn.core.formula import Formula
from pallas_attn.core.operands import Operands
from pallas_attn.core.tuning import Tuning
from pallas_attn.functions import splitting, tracing
from pallas_attn.functions.terms import Constant, fuses
from pallas_attn.functions.tracing import Traced

type Given = Array | np.ndarray  # An argument that is known to be an array.
SCORES = "[*batch, heads, queries, keys]"


def array(name: str, x: object) -> Given:
    """NumPy's arrays stay as they are for now: JAX would wrap their 64-bit integers silently."""
    if isinstance(x, Array | np.ndarray):
        return x
    converted = jnp.asarray(x) if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(x)) else np.asarray(x)
    if converted.dtype.kind in "OUS":
        raise TypeError(f"{name} must be an array of numbers, got {type(x).__name__}.")
    return converted


def floats(name: str, x: object) -> Array:
    x = array(name, x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} must have a float dtype, got {x.dtype}.")
    return jnp.asarray(x)


def integers(name: str, x: object) -> Given:
    x = array(name, x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {x.dtype}.")
    return x


def with_rank[X: (Array, np.ndarray, Given)](name: str, x: X, target: Shape, axes: str) -> X:
    """Adds or drops leading axes of size 1, having checked that `x` broadcasts to `target`."""
    shape = (1,) * (len(target) - x.ndim) + x.shape
    while len(shape) > len(target) and shape[0] == 1:  # `jax.nn` takes an unbatched call as a batch of one.
        shape = shape[1:]
    if len(shape) != len(target) or any(n not in (1, m) for n, m in zip(shape, target, strict=True)):
        raise ValueError(f"{name} has shape {x.shape}, which does not broadcast to {axes} = {target}.")
    return x.reshape(shape)


def per_head(name: str, x: object, scores: Shape, dtype: DTypeLike) -> Array:
    x = floats(name, x)
    if x.shape != (scores[-3],):
        raise ValueError(f"{name} must have one value for each query head, shape ({scores[-3]},), got {x.shape}.")
    return x.astype(dtype).reshape((1,) * (len(scores) - 3) + (-1, 1, 1))


def _flatten(bias: object, fuse: bool) -> Iterator[object]:
    if isinstance(bias, tuple):
        for part in bias:
            yield from _flatten(part, fuse)
    elif callable(bias):
        yield from _flatten(tracing.call("bias", bias, fuse=fuse), fuse)
    elif isinstance(bias, list):
        raise TypeError("bias must be an array, a function, ALiBi, RelativeBias or a tuple of them, got a list.")
    elif bias is not None:
        yield bias if isinstance(bias, Traced) else tracing.computed(bias)


def biases(bias: object, scores: Shape, dtype: DTypeLike, *, fuse: bool) -> Operands[Array]:
    """The operands that `bias` stands for. Biases of one kind and shape are added up."""
    arrays: dict[Shape, Array] = {}
    formulas: list[Formula[Array]] = []
    masks: list[Formula[Array]] = []
    slopes = table = None

    def add(x: Array) -> None:
        x = _readable(x, dtype)
        arrays[x.shape] = arrays[x.shape].astype(dtype) + x if x.shape in arrays else x

    for part in _flatten(bias, fuse):
        if isinstance(part, ALiBi):
            more = per_head("ALiBi's slopes", part.slopes, scores, dtype)
            slopes = more if slopes is None else slopes + more
        elif isinstance(part, RelativeBias):
            more = _table(part.table, scores, dtype)
            table = more if table is None else _widen(table, more).astype(dtype) + _widen(more, table)
        elif isinstance(part, Traced):
            _bias(part.like, scores)
            term, visible = splitting.without_mask(part.terms, part.term)
            masks += [] if visible is None else [splitting.formula(visible, len(scores), dtype)]
            if fuses(term):
                formulas.append(splitting.formula(term, len(scores), dtype))
            elif term != Constant(0, term.dtype):
                add(splitting.operand(term, len(scores)))
        else:
            add(jnp.asarray(_bias(part, scores)))
    return Operands(
        biases=tuple(arrays.values()),
        bias_formulas=tuple(formulas),
        mask_formulas=tuple(masks),
        slopes=slopes,
        table=table,
    )


def _bias(x: object, scores: Shape) -> Given:
    x = array("bias", x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(
            f"bias must have a float dtype, got {x.dtype}. Pass booleans as mask, where True means visible."
        )
    return with_rank("bias", x, scores, SCORES)


def _readable(x: Array, accumulator: DTypeLike) -> Array:
    return x if x.dtype in (jnp.bfloat16, jnp.float16, jnp.float32) else x.astype(accumulator)


def _table(table: object, scores: Shape, dtype: DTypeLike) -> Array:
    x = floats("RelativeBias's table", table)
    if x.ndim != 2 or x.shape[0] != scores[-3] or x.shape[1] % 2 == 0:
        raise ValueError(f"RelativeBias's table must have shape ({scores[-3]}, 2 * reach + 1), got {x.shape}.")
    return _readable(x, dtype).reshape((1,) * (len(scores) - 3) + (x.shape[0], 1, x.shape[1]))


def _widen(table: Array, other: Array) -> Array:
    extra = max(other.shape[-1] - table.shape[-1], 0) // 2
    return jnp.pad(table, [(0, 0)] * (table.ndim - 1) + [(extra, extra)], mode="edge")


def booleans(x: object) -> Given:
    x = array("mask", x)
    if x.dtype != bool:
        raise TypeError(
            f"mask must be boolean, with True for visible, got {x.dtype}. "
            "Pass `mask != 0` for ones and zeros, or pass an additive mask as bias."
        )
    return x


def with_mask(operands: Operands[Array], x: object, scores: Shape, dtype: DTypeLike, *, fuse: bool) -> Operands[Array]:
    x = tracing.call("mask", x, fuse=fuse) if callable(x) else x
    if x is None:
        return operands
    checked = with_rank("mask", booleans(x.like if isinstance(x, Traced) else tracing.computed(x)), scores, SCORES)
    if not isinstance(x, Traced):
        return operands.replace(mask=jnp.asarray(checked))
    if not fuses(x.term):
        return operands.replace(mask=splitting.operand(x.term, len(scores)))
    return operands.replace(mask_formulas=(*operands.mask_formulas, splitting.formula(x.term, len(scores), dtype)))


def segments(ids: object, scores: Shape) -> tuple[Array, Array]:
    *batch, _, queries, keys = scores
    is_pair, given = isinstance(ids, tuple), ids if isinstance(ids, tuple) else (ids, ids)
    if len(given) != 2 or (not is_pair and queries != keys):
        raise ValueError(
            f"With {queries} queries and {keys} keys, segment_ids must be a pair (query ids, key ids)"
            + (f", got a tuple of {len(given)}." if is_pair else ", got one array.")
        )
    pair = []
    for side, length in zip(given, (queries, keys), strict=True):
        x = integers("segment_ids", side)
        if x.shape[-1:] != (length,):
            raise ValueError(f"segment_ids must have shape {(*batch, length)}, got {x.shape}.")
        pair.append(with_rank("segment_ids", x, (*batch, length), "[*batch, tokens]"))
    q, k = _narrow(*pair)
    return jnp.where(q < 0, -1, q)[..., None, :, None], jnp.where(k < 0, -2, k)[..., None, None, :]


def _narrow(q: Given, k: Given) -> tuple[Array, Array]:
    """Ids as int32. Those that might not fit are replaced by their rank among all the ids."""

    def fits(x: Given) -> bool:
        if isinstance(x, np.ndarray):
            return bool(np.array_equal(x, x.astype(np.int32)))
        return np.can_cast(x.dtype, np.int32)

    if not (fits(q) and fits(k)):
        xp: ModuleType = np if isinstance(q, np.ndarray) and isinstance(k, np.ndarray) else jnp
        wide = np.uint64 if xp is np else jax.dtypes.canonicalize_dtype(np.uint64)
        if any(isinstance(x, np.ndarray) and x.max(initial=0) > np.iinfo(wide).max for x in (q, k)):
            raise ValueError("segment_ids beyond 32 bits need jax_enable_x64, or NumPy arrays on both sides.")
        known = xp.sort(xp.concatenate([x.astype(wide).ravel() for x in (q, k)]))
        q, k = (xp.where(x < 0, -1, xp.searchsorted(known, x.astype(wide))) for x in (q, k))
    return jnp.asarray(q.astype(np.int32)), jnp.asarray(k.astype(np.int32))


def per_row(name: str, x: object, batch: Shape, least: int, most: int) -> Array | None:
    """Integers `[*B]`, clipped to the range in which they make a difference."""
    if x is None:
        return None
    x = with_rank(name, integers(name, x), batch, "[*batch]")
    limits = jnp.iinfo(x.dtype)
    return jnp.asarray(x.clip(max(least, limits.min), min(most, limits.max)).astype(np.int32))[..., None, None, None]


def _static(x: object) -> object:
    """A NumPy or JAX scalar as a Python one, unless it is traced."""
    if isinstance(x, Array | np.ndarray | np.generic) and not (x.ndim or isinstance(x, jax.core.Tracer)):
        return x.item()
    return x


def window(size: object, is_causal: object) -> tuple[int | None, int | None]:
    if not isinstance(_static(is_causal), int | None):
        raise TypeError(f"is_causal must be a Python bool (static under jit), got {is_causal!r}.")
    sides = tuple(map(_static, size if isinstance(size, tuple | list) else (size, size)))
    if len(sides) != 2 or not all(s is None or (isinstance(s, int) and s >= 0) for s in sides):
        raise ValueError(
            "local_window_size must be a Python integer that is not negative, or a pair (left, right) of them "
            f"with None for an open side, got {size!r}."
        )
    left, right = (int(s) if isinstance(s, int) and s < FAR else None for s in sides)
    return left, 0 if is_causal else right


class Scale(NamedTuple):
    number: float | None = None
    operand: Array | None = None
    is_positive: bool = False


def scale(x: object, head_size: int, rank: int, dtype: DTypeLike) -> Scale:
    """All but the usual numbers become an operand, so that a new one does not compile again."""
    if x is None:
        return Scale(number=head_size**-0.5)
    x = array("scale", x)
    if x.size != 1 or not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise ValueError(f"scale must be one real number, got {x.dtype} of shape {x.shape}.")
    if isinstance(x, Array):
        return Scale(operand=x.astype(dtype).reshape((1,) * rank))
    if not math.isfinite(number := float(x.item())):
        raise ValueError(f"scale must be finite, got {number}.")
    if number in (1, head_size**-0.5, 1 / math.sqrt(head_size)):
        return Scale(number=number)
    operand = np.full((1,) * rank, number, dtype)
    return Scale(operand=jnp.asarray(operand), is_positive=number >= float(np.finfo(operand.dtype).tiny))


def soft_cap(x: object) -> float | None:
    if x is not None and not (isinstance(x, numbers.Real) and 0 < float(x) < math.inf):
        raise ValueError(f"logits_soft_cap must be a positive Python number, or None for no cap, got {x!r}.")
    return None if x is None else float(x)


def dropout_rate(rate: object) -> float:
    if not (isinstance(rate, numbers.Real) and 0 <= float(rate) <= 1):
        raise ValueError(f"dropout_rate must be a Python number from 0 to 1, got {rate!r}.")
    return float(rate)


def precision(x: object, dtype: DTypeLike) -> lax.Precision:
    """As for a matmul. JAX's algorithms count as the default if no finer than TF32, and else as the highest."""
    x = jax.config.jax_default_matmul_precision if x is None else x
    if isinstance(x, tuple) and len(x) == 2:
        return max((precision(side, dtype) for side in x), key=lambda side: side.value)
    preset = lax.DotAlgorithmPreset.__members__.get(x) if isinstance(x, str) else x
    if isinstance(preset, lax.DotAlgorithmPreset):
        x = "highest" if "_X" in preset.name or preset.name.startswith(("F32", "F64")) else "default"
    try:
        level = lax.Precision(x)
    except ValueError:
        raise ValueError(
            f"precision must be None, 'default', 'high', 'highest', a lax.Precision or DotAlgorithmPreset, got {x!r}."
        ) from None
    return level if dtype == jnp.float32 else lax.Precision.DEFAULT


def tuning(x: object) -> Tuning:
    if not isinstance(x, Tuning | None):
        raise TypeError(f"tuning must be a pallas_attn.Tuning or None, got {x!r}.")
    return x or Tuning()


def noise(rng: object, broadcast: bool, scores: Shape) -> tuple[Array, Array]:
    if not isinstance(rng, Array | np.ndarray):
        raise ValueError(f"A dropout_rate above 0 needs dropout_rng, a key from jax.random.key, got {rng!r}.")
    is_typed = jnp.issubdtype(rng.dtype, jax.dtypes.prng_key)
    if rng.ndim != (0 if is_typed else 1) or not (is_typed or rng.dtype == jnp.uint32):
        raise ValueError(f"dropout_rng must be one key from jax.random.key, got {rng.dtype} of shape {rng.shape}.")
    *batch, heads = (1,) * (len(scores) - 2) if broadcast else scores[:-2]
    queries, keys = dropout.noise(jnp.asarray(rng), math.prod(batch), heads, *scores[-2:])
    return queries.reshape(*batch, heads, scores[-2], 1), keys.reshape((1,) * (len(scores) - 1) + keys.shape)
