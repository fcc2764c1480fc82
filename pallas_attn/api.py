"""The public functions."""

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pallas_attn import arguments, dispatch, vjp
from pallas_attn.biases import Bias
from pallas_attn.problem import Operands, Problem, Settings, accumulator_for
from pallas_attn.target import Target
from pallas_attn.tracing import usual_rules
from pallas_attn.tuning import Tuning
from pallas_attn.visibility import FAR

type Window = int | tuple[int | None, int | None]
type Biases = Bias | tuple[Bias, ...]


@usual_rules()
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: Biases | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: Window | None = None,
    query_offset: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    broadcast_dropout: bool = False,
    return_residual: bool = False,
    reproducible: bool = False,
    implementation: str | None = None,
    tuning: Tuning | None = None,
) -> Any:
    """Computes `softmax(cap(scale * query·key) + bias) · value` over the keys that each query may see.

    A key is visible only if every rule allows it. A query that sees none gives zeros and has no gradient.

    Args:
        query: `[*B, T, H, D]`.
        key: `[*B, S, K, D]`, where `K` divides `H`. Query head `h` reads key head `h // (H // K)`.
        value: `[*B, S, K, Dv]`.
        bias: A float array that broadcasts to `[*B, H, T, S]`, an `ALiBi`, a `RelativeBias`, or a tuple of them.
        mask: A boolean array that broadcasts to `[*B, H, T, S]`. True means visible.
        scale: A number or a differentiable scalar. The default is `D ** -0.5`.
        is_causal: Whether keys after a query's position are hidden.
        segment_ids: Integers `[*B, T]`, or a pair `([*B, T], [*B, S])`. Tokens with equal ids see each other.
            A negative id is padding.
        query_seq_lengths: Integers `[*B]`. Later queries see nothing.
        key_value_seq_lengths: Integers `[*B]`. Later keys and values are hidden and may hold anything, even NaN.
        local_window_size: `w` or `(left, right)`, inclusive. `None` leaves a side open.
        query_offset: The position of the first query among the keys: an integer or integers `[*B]`.
            Causality, windows and position biases need it when `T != S`.
        logits_soft_cap: `c` in `c * tanh(score / c)`, applied before the biases.
        sinks: `[H]`. One more score in each row's softmax, with a zero value.
        dropout_rate: The share of normalised weights to drop.
        dropout_rng: The key for dropout.
        broadcast_dropout: Whether all rows and heads share one dropout mask.
        return_residual: Whether to also return the log-sum-exp, float32 `[*B, T, H]`, which is differentiable.
        reproducible: Whether gradients must be identical, bit for bit, from run to run.
        implementation: "hopper", "ampere", "xla" or "reference". `None` takes the fastest that supports the call.
        tuning: Overrides for the tile sizes.

    Returns:
        `[*B, T, H, Dv]` in the dtype of the inputs, and the log-sum-exp if `return_residual` is set.
    """
    out, lse = vjp.attend(_problem(**locals()), return_residual)
    out = out.astype(jnp.result_type(*jax.tree.leaves(query)))  # 8-bit floats were widened.
    return (out, lse) if return_residual else out


def _problem(**given: Any) -> Problem:
    query, key, value = arguments.tensors(given["query"], given["key"], given["value"])
    *batch, queries, heads, head_size = query.shape
    keys = key.shape[-3]
    scores = (*batch, heads, queries, keys)
    accumulator = accumulator_for(query.dtype)

    def optional(name: str, check: Any, *more: Any) -> Any:
        return None if given[name] is None else check(name, given[name], *more)

    biases, slopes, table = arguments.biases(given["bias"], scores, accumulator)
    static_scale, traced_scale = arguments.scale(given["scale"], head_size, len(scores), accumulator)
    settings = Settings(
        static_scale,
        *arguments.window(given["local_window_size"], given["is_causal"]),
        soft_cap=arguments.soft_cap(given["logits_soft_cap"]),
        dropout_rate=arguments.dropout_rate(given["dropout_rate"]),
        reproducible=bool(given["reproducible"]),
        implementation=dispatch.check_name(given["implementation"]),
        tuning=arguments.tuning(given["tuning"]),
    )
    offset = optional("query_offset", arguments.per_row, tuple(batch), -FAR // 2, FAR // 2)
    uses_positions = any(x is not None for x in (settings.left, settings.right, slopes, table))
    if uses_positions and offset is None and queries != keys:
        raise ValueError(
            f"With {queries} queries and {keys} keys, causality, windows and position biases need query_offset, the "
            f"position of the first query among the keys: {keys - queries} aligns the last query with the last key, "
            "as in decoding, and 0 aligns the first with the first."
        )
    operands = Operands(
        scale=traced_scale,
        biases=biases,
        slopes=slopes,
        sinks=optional("sinks", arguments.per_head, scores, accumulator),
        mask=None if given["mask"] is None else arguments.mask(given["mask"], scores),
        query_lengths=optional("query_seq_lengths", arguments.per_row, tuple(batch), 0, queries),
        key_lengths=optional("key_value_seq_lengths", arguments.per_row, tuple(batch), 0, keys),
        offset=offset if uses_positions else None,
    )
    if given["segment_ids"] is not None:
        query_ids, key_ids = arguments.segments(given["segment_ids"], scores)
        operands = dataclasses.replace(operands, query_segments=query_ids, key_segments=key_ids)
    if settings.dropout_rate:
        query_noise, key_noise = arguments.noise(given["dropout_rng"], given["broadcast_dropout"], scores)
        operands = dataclasses.replace(operands, query_noise=query_noise, key_noise=key_noise)
    return Problem(query, key, value, table, operands, settings)


@usual_rules()
def problem_of(*args: Any, **options: Any) -> Problem:
    """What `dot_product_attention` makes of these arguments."""
    bound = inspect.signature(dot_product_attention).bind(*args, **options)
    bound.apply_defaults()
    return _problem(**bound.arguments)


def choose_implementation(*args: Any, **options: Any) -> dispatch.Choice:
    """Says which implementation `dot_product_attention` takes for these arguments on the default device, and why.

    Arrays may be given as `jax.ShapeDtypeStruct`s. Nothing is computed.
    """
    leaves, tree = jax.tree.flatten((args, options))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct | Array)}

    def build(traced: dict[int, Array]) -> Problem:
        args, options = jax.tree.unflatten(tree, [traced.get(i, leaf) for i, leaf in enumerate(leaves)])
        return problem_of(*args, **options)

    return dispatch.choose(jax.eval_shape(build, arrays), Target.of())


@usual_rules()
def merge_attention(outputs: Sequence[ArrayLike], residuals: Sequence[ArrayLike]) -> tuple[Array, Array]:
    """Joins results for the same queries over disjoint sets of keys into the result over all of them.

    Args:
        outputs: Each `[*B, T, H, Dv]`. Give `sinks` to only one of the calls that made them.
        residuals: Their log-sum-exps, each `[*B, T, H]`, from `return_residual=True`.

    Returns:
        The output and the log-sum-exp, both differentiable.
    """
    shapes = [jnp.shape(x) for x in outputs], [jnp.shape(x) for x in residuals]
    if len(set(shapes[0])) != 1 or [shape[:-1] for shape in shapes[0]] != shapes[1]:
        raise ValueError(
            "Expected one or more outputs of one shape [*batch, queries, heads, size] and as many residuals "
            f"[*batch, queries, heads], got outputs {shapes[0]} and residuals {shapes[1]}."
        )
    outs, lses = jnp.stack(list(outputs)), jnp.stack(list(residuals))
    sees = functools.reduce(jnp.logical_or, lses != -jnp.inf)
    lses = jnp.where(sees, lses, 0)  # Keeps NaN out of the gradients of rows that see nothing.
    out = (outs * jax.nn.softmax(lses, 0)[..., None]).sum(0)
    return out.astype(outs.dtype), jnp.where(sees, jax.nn.logsumexp(lses, 0), -jnp.inf)
