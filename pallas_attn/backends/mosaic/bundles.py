"""Bundles: batch indices that go through one block together, so that each tile of a bias is loaded once for all.

With a dense bias, bytes are the limit and not arithmetic. A bundle's members take turns within each step, and add up
their gradients of the bias before these leave the chip.
"""

import math

import jax
import jax.numpy as jnp

from pallas_attn.algorithm.block_sparsity import BlockMask
from pallas_attn.backends.mosaic.aux_inputs import AuxInputs, AuxKind
from pallas_attn.core.arrays import Shape
from pallas_attn.core.problem import Problem

MOST_KEYS_IF_RULES_DIFFER = 1024


def share(outer: Shape, batch: Shape, members: int) -> bool:
    """Whether all members of every bundle have the same entry of an array with the axes `outer`, `[*b, h]`."""
    last_own = max((axis for axis, size in enumerate(outer[:-1]) if size > 1), default=-1)
    run = math.prod(batch[last_own + 1 :])
    # Only the last bundle of all may be short. It repeats its last member.
    return run % members == 0 or run == math.prod(batch) >= 2 * members


def has_sparse_rows(problem: Problem) -> bool:
    """Whether each batch index probably visits few tiles, and others than its neighbours do."""
    rules = problem.operands.where(lambda _, declaration: declaration.hides).leaves()
    differ = any(math.prod(x.shape[:-3]) > 1 and x.shape[-2] > 1 for x in rules)
    return differ and problem.keys > MOST_KEYS_IF_RULES_DIFFER


def sizes(problem: Problem, aux: AuxInputs, *, most: int, asked: int | None, work_tiles: int, cores: int) -> list[int]:
    """The numbers of members to try, from the fastest. `most` is what the registers hold."""
    if not aux.of(AuxKind.TILE):
        return [1]
    biases = aux.of(AuxKind.TILE, AuxKind.STRIP)
    possible = [n for n in (4, 2) if n <= most and all(share(x.outer, problem.batch, n) for x in biases)]
    if asked:
        return [*(n for n in possible if n <= asked), 1]
    return [*(n for n in possible if work_tiles >= n * cores and not has_sparse_rows(problem)), 1]


def block_mask(of_each: BlockMask, batch: Shape, members: int) -> BlockMask:
    """`[bundles or 1, h, row tiles, column tiles]`: a bundle visits the tiles that any of its members needs."""

    def by_bundle(x: jax.Array) -> jax.Array:
        if math.prod(x.shape[:-3]) == 1:
            return x.reshape(1, 1, *x.shape[-3:])
        x = jnp.broadcast_to(x, (*batch, *x.shape[-3:])).reshape(-1, *x.shape[-3:])
        return jnp.pad(x, [(0, -len(x) % members)] + [(0, 0)] * 3, mode="edge").reshape(-1, members, *x.shape[1:])

    return jax.tree.map(lambda x: x[:, 0], jax.tree.map(by_bundle, of_each).merged(1))
