"""Operations that only rearrange elements. They pass through a term to its leaves, which stay small."""

import itertools
import operator
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from pallas_attn.core.arrays import Shape
from pallas_attn.functions.terms import Leaf, Terms

NAMES = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "dynamic_slice", "tile")


def on_leaves(terms: Terms, eqn: JaxprEqn, old: Shape, new: Shape, starts: Sequence[Array]) -> Callable[[Leaf], Leaf]:
    """What an equation that turns shape `old` into `new` does to each leaf. `starts` are its other arguments."""
    params = eqn.params

    def where_it_varies(leaf: Leaf, given: Sequence[int], elsewhere: int) -> Shape:
        return tuple(n if size > 1 else elsewhere for n, size in zip(given, leaf.shape, strict=True))

    def transposed(leaf: Leaf, order: Sequence[int]) -> Leaf:
        return leaf if list(order) == sorted(order) else terms.call(lax.transpose, leaf, tuple(order))

    def move(leaf: Leaf) -> Leaf:
        match eqn.primitive.name:
            case "broadcast_in_dim":
                sizes = dict(zip(params["broadcast_dimensions"], leaf.shape, strict=True))
                leaf = transposed(leaf, [list(sizes).index(axis) for axis in sorted(sizes)])
                return terms.reshaped(leaf, tuple(sizes.get(axis, 1) for axis in range(len(new))))
            case "transpose":
                return transposed(leaf, params["permutation"])
            case "rev":
                return terms.call(lax.rev, leaf, params["dimensions"])
            case "tile":
                return terms.call(jnp.tile, leaf, where_it_varies(leaf, params["reps"], 1))
            case "slice":
                first = where_it_varies(leaf, params["start_indices"], 0)
                limit = where_it_varies(leaf, params["limit_indices"], 1)
                return terms.call(lax.slice, leaf, first, limit, params["strides"])
            case "dynamic_slice":
                window = where_it_varies(leaf, new, 1)
                return Leaf(lax.dynamic_slice(leaf.array, starts, window, allow_negative_indices=False))
            case "reshape" if (order := params["dimensions"]) is not None:
                return reshape(terms, transposed(leaf, order), tuple(old[axis] for axis in order), new)
        return reshape(terms, leaf, old, new)

    return move


def reshape(terms: Terms, leaf: Leaf, old: Shape, new: Shape) -> Leaf:
    """A reshape turns runs of axes into other runs of the same size. A leaf fills only those along which it varies."""
    old_ends, new_ends = (list(itertools.accumulate(shape, operator.mul)) for shape in (old, new))
    ends = set(old_ends) & {*new_ends, 1}
    old_runs, new_runs = ([min(end for end in ends if end >= n) for n in side] for side in (old_ends, new_ends))
    varying = {run for run, size in zip(old_runs, leaf.shape, strict=True) if size > 1}

    def filled(shape: Shape, runs: list[int]) -> Shape:
        return tuple(n if run in varying else 1 for n, run in zip(shape, runs, strict=True))

    if filled(old, old_runs) != leaf.shape:
        leaf = terms.call(jnp.broadcast_to, leaf, filled(old, old_runs))
    return terms.reshaped(leaf, filled(new, new_runs))
