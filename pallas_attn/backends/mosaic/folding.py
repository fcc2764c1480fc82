"""For a few queries, as in decoding: the heads of a group become rows, so their keys are read only once."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from pallas_attn.algorithm.block_sparsity import BlockMask
from pallas_attn.core.operands import Declaration
from pallas_attn.core.problem import Problem


@dataclasses.dataclass(frozen=True)
class Folding:
    heads: int  # So many share a row tile. Row `r` is token `r % tokens` of head `r // tokens` among them.
    tokens: int

    @staticmethod
    def of(problem: Problem, rows: int) -> "Folding":
        """Folds as much of a group as fits in `rows`."""
        group = problem.heads // problem.value.shape[-2]  # Halved values have more heads than the keys.
        fitting = (n for n in range(1, group + 1) if group % n == 0 and n * problem.queries <= rows)
        return Folding(max(fitting, default=1), problem.queries)

    def problem(self, problem: Problem) -> Problem:
        if self.heads == 1:
            return problem
        query = self._operand(problem.query.swapaxes(-2, -3)).swapaxes(-2, -3)

        def fold(x: Array, declaration: Declaration) -> Array:
            if declaration.by_key_head:
                return x[..., :: self.heads, :, :] if x.shape[-3] == problem.heads else x
            return self._operand(x) if declaration.tiled else x

        return dataclasses.replace(problem, query=query, operands=problem.operands.map(fold))

    def operands[T](self, tree: T) -> T:
        return tree if self.heads == 1 else jax.tree.map(self._operand, tree)

    def _operand(self, x: Array) -> Array:
        *batch, heads, tokens, last = x.shape
        if heads == tokens == 1:
            return x
        x = jnp.broadcast_to(x, (*batch, max(heads, self.heads), self.tokens, last))
        return x.reshape(*batch, -1, self.heads * self.tokens, last)

    def block_mask(self, block_mask: BlockMask) -> BlockMask:
        *batch, heads, rows, columns = block_mask.nonempty.shape
        if 1 in (heads, self.heads):
            return block_mask
        merged = jax.tree.map(lambda x: x.reshape(*batch, -1, self.heads, rows, columns), block_mask).merged(-3)
        return jax.tree.map(lambda x: x.squeeze(-3), merged)

    def unfold(self, operand: Array) -> Array:
        return operand.reshape(*operand.shape[:-3], -1, self.tokens, operand.shape[-1])
