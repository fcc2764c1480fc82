"""For a few queries, as in decoding: the heads of a group become rows, so their keys are read only once."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_attn import plan
from pallas_attn.problem import Problem


@dataclasses.dataclass(frozen=True)
class Folding:
    heads: int  # So many share a row tile. Row `r` is token `r % tokens` of head `r // tokens` among them.
    tokens: int

    @staticmethod
    def of(problem: Problem, rows: int) -> "Folding":
        """Folds as much of a group as fits in `rows`."""
        fitting = (n for n in range(1, problem.group + 1) if problem.group % n == 0 and n * problem.queries <= rows)
        return Folding(max(fitting, default=1), problem.queries)

    def problem(self, problem: Problem) -> Problem:
        if self.heads == 1:
            return problem
        query = self._operand(problem.query.swapaxes(-2, -3)).swapaxes(-2, -3)
        return dataclasses.replace(problem, query=query, operands=self.operands(problem.operands))

    def operands(self, tree: Any) -> Any:
        return tree if self.heads == 1 else jax.tree.map(self._operand, tree)

    def _operand(self, x: Array) -> Array:
        *batch, heads, tokens, last = x.shape
        if heads == tokens == 1:
            return x
        x = jnp.broadcast_to(x, (*batch, max(heads, self.heads), self.tokens, last))
        return x.reshape(*batch, -1, self.heads * self.tokens, last)

    def kinds(self, kinds: plan.Kinds) -> plan.Kinds:
        *batch, heads, rows, columns = kinds.touched.shape
        if 1 in (heads, self.heads):
            return kinds
        merged = plan.Kinds(*(x.reshape(*batch, -1, self.heads, rows, columns) for x in kinds)).merged(-3)
        return plan.Kinds(*(x.squeeze(-3) for x in merged))

    def unfold(self, operand: Array) -> Array:
        return operand.reshape(*operand.shape[:-3], -1, self.tokens, operand.shape[-1])
