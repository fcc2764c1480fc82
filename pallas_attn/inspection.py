"""Shows what becomes of a call's masks and biases."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import ShapeDtypeStruct

from pallas_attn import api
from pallas_attn.algorithm import block_sparsity


class Fusion(NamedTuple):
    fused: tuple[str, ...]  # The operations that run on each tile, by the names of JAX's primitives.
    stored: tuple[ShapeDtypeStruct, ...]  # The arrays that are read with both a query axis and a key axis.


def explain_fusion(*args: object, **options: object) -> Fusion:
    """Says what `dot_product_attention` computes on chip of these arguments' masks and biases, and what it stores.

    Arrays may be given as `jax.ShapeDtypeStruct`s. Attention is not computed.
    """
    operands = api.abstract_problem_of(*args, **options).operands
    names = (line.operation.name for f in (*operands.mask_formulas, *operands.bias_formulas) for line in f.lines)
    return Fusion(
        fused=tuple(name for name in names if name not in ("input", "constant")),
        stored=tuple(ShapeDtypeStruct(x.shape, x.dtype) for x in operands.tiled.leaves() if min(x.shape[-2:]) > 1),
    )


def draw_tiles(*args: object, tile: int = 128, **options: object) -> str:
    """Draws the plan that `dot_product_attention` would follow with square tiles, for the first row and head.

    Queries go down and keys across. A tile is skipped (`.`), masked (`+`), or computed without a mask (`#`).
    """
    if not (isinstance(tile, int) and tile > 0):
        raise ValueError(f"tile must be a positive integer, got {tile!r}.")
    problem = api.problem_of(*args, **options)
    if problem.is_empty:
        return ""
    grid = block_sparsity.TileGrid(queries=problem.queries, keys=problem.keys, rows=tile, columns=tile)
    plan = jax.jit(lambda operands: block_sparsity.classify(dataclasses.replace(problem, operands=operands), grid))
    nonempty, full = (np.asarray(x).reshape(-1, *grid.shape)[0] for x in plan(problem.operands))
    return "\n".join(map(" ".join, np.where(full, "#", np.where(nonempty, "+", "."))))
