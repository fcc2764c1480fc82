"""One checked call, as the value that every later stage works on."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.tuning import Tuning

type Shape = tuple[int, ...]
type Index = Array | int


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options that are known while tracing."""

    scale: float | None  # None: the scale is traced, and is among the operands.
    left: int | None = None  # The window, inclusive. Causality is `right = 0`.
    right: int | None = None
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    reproducible: bool = False
    implementation: str | None = None
    tuning: Tuning = dataclasses.field(default_factory=Tuning)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operands:
    """Every array option, each with the axes of the scores, `[*B, H, T, S]`, and size 1 where it is shared.

    That one convention lets tiling, `vmap`, sharding and decoding treat them all alike. Inside a back
    end the same class holds one tile of each.
    """

    scale: Any = None
    biases: tuple[Any, ...] = ()
    slopes: Any = None
    sinks: Any = None
    mask: Any = None
    query_segments: Any = None  # Padding is -1 here and -2 among the keys, so equality alone decides.
    key_segments: Any = None
    query_lengths: Any = None
    key_lengths: Any = None
    offset: Any = None
    query_noise: Any = None  # The two factors of the dropout hash.
    key_noise: Any = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    query: Array  # [*B, T, H, D]
    key: Array  # [*B, S, K, D]
    value: Array  # [*B, S, K, Dv]
    table: Any  # [*b, H, 1, 2R + 1], or None.
    operands: Operands
    settings: Settings = dataclasses.field(metadata={"static": True})

    @property
    def batch(self) -> Shape:
        return self.query.shape[:-3]

    @property
    def heads(self) -> int:
        return self.query.shape[-2]

    @property
    def group(self) -> int:
        """Query heads for each key head."""
        return self.heads // self.key.shape[-2]

    @property
    def queries(self) -> int:
        return self.query.shape[-3]

    @property
    def keys(self) -> int:
        return self.key.shape[-3]

    @property
    def out_shape(self) -> Shape:
        return (*self.query.shape[:-1], self.value.shape[-1])

    @property
    def statistic_shape(self) -> Shape:
        """The shape of an operand with one number for each row of scores."""
        return (*self.batch, self.heads, self.queries, 1)

    @property
    def accumulator(self) -> jnp.dtype:
        return accumulator_for(self.query.dtype)

    def with_operands(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, operands=dataclasses.replace(self.operands, **changes))


class Normaliser(NamedTuple):
    """A row's softmax denominator. One log-sum-exp would round away the sum when the scores are huge."""

    top: Any  # The greatest score, in the units of `scores.Units`.
    log_total: Any  # log2 of the sum of the weights relative to the top's; -inf if the row sees nothing.


class Upstream(NamedTuple):
    """What the backward pass needs of each query, as operands."""

    top: Any
    log_total: Any  # +inf if the row sees nothing, which makes its weights zero.
    delta: Any  # sum(out * d_out) - d_lse


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The gradients to compute besides those of the query, key and value."""

    biases: tuple[int, ...] = ()
    slopes: bool = False
    table: bool = False
    scale: bool = False
    mapped_axes: int = 0  # Leading batch axes that came from `vmap`. No gradient is summed over them.

    def shape_for(self, problem: Problem, operand: Any) -> Shape:
        return (*problem.batch[: self.mapped_axes], *operand.shape[self.mapped_axes :])


class Gradients(NamedTuple):
    """The first three have the dtype of the inputs; the others are still in the accumulator's."""

    query: Any
    key: Any
    value: Any
    biases: tuple[Any, ...] = ()
    slopes: Any = None
    table: Any = None
    scale: Any = None


def accumulator_for(dtype: Any) -> jnp.dtype:
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def sum_to(x: Array, shape: Sequence[int]) -> Array:
    """Undoes broadcasting from `shape`, which has the rank of `x`."""
    return x.sum([axis for axis, size in enumerate(shape) if size == 1], keepdims=True)


def per_query(x: Array) -> Array:
    """`[*B, T, H]` as an operand."""
    return x.swapaxes(-1, -2)[..., None]


def per_token(x: Array) -> Array:
    """An operand `[*B, H, T, 1]` as `[*B, T, H, 1]`, to multiply an output by."""
    return x.swapaxes(-2, -3)


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def pad_axes(x: Array, multiples: dict[int, int]) -> Array:
    """Appends zeros until each of the given axes is a multiple of its number."""
    widths = [(0, 0, 0)] * x.ndim
    for axis, multiple in multiples.items():
        widths[axis] = (0, -x.shape[axis] % multiple, 0)
    return lax.pad(x, jnp.zeros((), x.dtype), widths) if any(map(any, widths)) else x


def zeros_after(inputs: Any, shape: Sequence[int], dtype: Any) -> Array:
    """Zeros to add into, made only once `inputs` exist.

    XLA may otherwise clear every layer's buffer in one launch at the start of a step, and hold them all.
    """
    zero = jnp.zeros((), dtype)
    is_large = math.prod(shape) >= 2**18  # A small buffer is not worth the launch that the barrier costs.
    return jnp.broadcast_to(lax.optimization_barrier((zero, inputs))[0] if is_large else zero, shape)


def crop(x: Array, shape: Sequence[int]) -> Array:
    return lax.slice(x, (0,) * x.ndim, shape)


def query_gradients(problem: Problem, wanted: Wanted, unscaled: Array) -> tuple[Array, Array | None]:
    """The gradients of the query and of the scale, from dS·K."""
    scale, d_scale = problem.operands.scale, None
    factor: Any = problem.settings.scale if scale is None else scale
    if wanted.scale:
        d_scale = sum_to((unscaled * problem.query).sum((-3, -2, -1), keepdims=True), wanted.shape_for(problem, scale))
    return (unscaled * factor).astype(problem.query.dtype), d_scale


def is_empty(problem: Problem) -> bool:
    return not math.prod(problem.out_shape) * problem.keys
