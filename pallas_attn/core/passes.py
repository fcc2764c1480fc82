"""What the forward pass gives, and what the backward pass takes and gives."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from pallas_attn.core.arrays import Shape, Shaped, round_up
from pallas_attn.core.operands import Operands
from pallas_attn.core.problem import Problem


class SoftmaxStats[T](NamedTuple):
    """Each row's softmax denominator, as operands. One log-sum-exp would round away the sum of huge scores."""

    row_max: T  # The greatest score, in the units of `scores.Units`.
    log_sum: T  # log2 of the sum of the weights relative to the greatest; -inf if the row sees nothing.


class Attended[T](NamedTuple):
    """The result of a forward pass over all of the keys, or over some."""

    out: T
    stats: SoftmaxStats[T]
    remainder: T | None = None  # int16 [*B, T, H, `remainder_width`]. See `algorithm.remainder`.


def remainder_width(value_size: int) -> int:
    return round_up(value_size, 32) // 2


def forward_shapes(problem: Problem) -> Attended[ShapeDtypeStruct]:
    statistic = ShapeDtypeStruct(problem.stats_shape, problem.accumulator)
    words = ShapeDtypeStruct((*problem.out_shape[:-1], remainder_width(problem.out_shape[-1])), jnp.int16)
    return Attended(
        out=ShapeDtypeStruct(problem.out_shape, problem.query.dtype),
        stats=SoftmaxStats(row_max=statistic, log_sum=statistic),
        remainder=words if problem.keeps_remainder else None,
    )


class BackwardStats[T](NamedTuple):
    """What the backward pass needs of each query, as operands."""

    row_max: T
    log_sum: T  # +inf if the row sees nothing, which makes its weights zero.
    delta: T  # sum(out * d_out) - d_lse


class Cotangents[T](NamedTuple):
    """What the backward pass starts from."""

    attended: Attended[T]
    d_out: T
    d_lse: T | None  # As an operand.


class Arguments(NamedTuple):
    """Those of either pass."""

    problem: Problem
    cotangents: Cotangents[Array] | None = None  # Only the backward pass has them.


class Gradients[T](NamedTuple):
    """dQ has `Problem.dq_dtype`, dK and dV the dtype of the inputs, and those of the operands the accumulator's."""

    query: T
    key: T
    value: T
    operands: Operands[T]  # `None` for those that are not wanted.


type Results[T] = Attended[T] | Gradients[T]  # Those of either pass.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Wanted:
    """The operands whose gradients a backward pass computes."""

    paths: tuple[str, ...] = ()
    mapped_axes: int = 0  # Leading batch axes that came from `vmap`. No gradient is summed over them.
    is_final: bool = False  # No other device adds to them, so a back end may round them to their operands' dtypes.

    @staticmethod
    def all_of[T](operands: Operands[T]) -> "Wanted":
        return Wanted(tuple(jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(operands)))

    def shape_for(self, problem: Problem, operand: Shaped) -> Shape:
        return (*problem.batch[: self.mapped_axes], *operand.shape[self.mapped_axes :])

    def shapes(self, problem: Problem) -> Operands[ShapeDtypeStruct]:
        """The shape of each wanted gradient, and `None` for the others."""

        def shape(path: jax.tree_util.KeyPath, operand: Array) -> ShapeDtypeStruct | None:
            is_wanted = jax.tree_util.keystr(path) in self.paths
            return ShapeDtypeStruct(self.shape_for(problem, operand), problem.accumulator) if is_wanted else None

        return jax.tree.map_with_path(shape, problem.operands)
