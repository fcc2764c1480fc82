"""The public functions."""

from collections.abc import Callable, Sequence
from typing import Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from pallas_attn import arguments, tensors
from pallas_attn.algorithm import softmax
from pallas_attn.algorithm.masking import FAR
from pallas_attn.algorithm.scores import LOWEST, Units
from pallas_attn.backends import dispatch
from pallas_attn.biases import Bias
from pallas_attn.caches import KeysOrValues
from pallas_attn.core.arrays import accumulator_for, per_query
from pallas_attn.core.passes import Attended
from pallas_attn.core.problem import Problem, Settings
from pallas_attn.core.target import Target
from pallas_attn.core.tracing import usual_rules
from pallas_attn.core.tuning import Tuning
from pallas_attn.transforms import vjp

type Window = int | tuple[int | None, int | None]
type Biases = Bias | tuple[Bias, ...]
type Mask = ArrayLike | Callable[[], ArrayLike]


class Options(TypedDict, total=False):
    """The keyword arguments of `dot_product_attention` that leave the type of its result as it is."""

    scale: ArrayLike | None
    is_causal: bool
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    local_window_size: Window | None
    query_offset: ArrayLike | None
    logits_soft_cap: float | None
    sinks: ArrayLike | None
    dropout_rate: float
    dropout_rng: Array | None
    broadcast_dropout: bool
    reproducible: bool
    precision: PrecisionLike
    implementation: str | None
    tuning: Tuning | None


@overload
def dot_product_attention(
    query: ArrayLike,
    key: KeysOrValues,
    value: KeysOrValues,
    bias: Biases | None = None,
    mask: Mask | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[Options],
) -> Array: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: KeysOrValues,
    value: KeysOrValues,
    bias: Biases | None = None,
    mask: Mask | None = None,
    *,
    return_residual: Literal[True],
    **options: Unpack[Options],
) -> tuple[Array, Array]: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: KeysOrValues,
    value: KeysOrValues,
    bias: Biases | None = None,
    mask: Mask | None = None,
    *,
    return_residual: bool,
    **options: Unpack[Options],
) -> Array | tuple[Array, Array]: ...
@usual_rules()
def dot_product_attention(
    query: ArrayLike,
    key: KeysOrValues,
    value: KeysOrValues,
    bias: Biases | None = None,
    mask: Mask | None = None,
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
    precision: PrecisionLike = None,
    implementation: str | None = None,
    tuning: Tuning | None = None,
) -> Array | tuple[Array, Array]:
    """Computes `softmax(cap(scale * query·key) + bias) · value` over the keys that each query may see.

    A key is visible only if every rule allows it. A query that sees none gives zeros and has no gradient.

    Args:
        query: `[*B, T, H, D]`.
        key: `[*B, S, K, D]`, where `K` divides `H`. Query head `h` reads key head `h // (H // K)`. It may be
            `Paged` or `Quantized`, and a batch axis of size 1 is shared.
        value: `[*B, S, K, Dv]`, likewise.
        bias: A float array that broadcasts to `[*B, H, T, S]`, a function of no arguments that returns one, an
            `ALiBi`, a `RelativeBias`, or a tuple of them.
        mask: A boolean array that broadcasts to `[*B, H, T, S]`, or a function of no arguments that returns one.
            True means visible. What such a function computes elementwise from smaller arrays is never stored.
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
        precision: For float32, as in `jnp.matmul`: TF32 on a GPU, unless this or `jax.default_matmul_precision` asks
            for "highest".
        implementation: "blackwell", "hopper", "ampere", "xla" or "reference". `None` takes the fastest that
            supports the call, but never "blackwell", which no card has run yet.
        tuning: Overrides for the tile sizes.

    Returns:
        `[*B, T, H, Dv]` in the dtype of the inputs, and the log-sum-exp if `return_residual` is set.
    """
    problem, spoiled = _checked(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        segment_ids=segment_ids,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        query_offset=query_offset,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        reproducible=reproducible,
        precision=precision,
        implementation=implementation,
        tuning=tuning,
    )
    out, lse = vjp.attend(problem, return_residual)
    if spoiled is not None:
        out, lse = (
            jnp.where(spoiled[..., None], jnp.nan, out),
            jax.tree.map(lambda x: jnp.where(spoiled, jnp.nan, x), lse),
        )
    out = out.astype(jnp.result_type(*jax.tree.leaves(query)))  # 8-bit floats were widened.
    return (out, lse) if return_residual else out


@usual_rules()
def _checked(
    query: ArrayLike,
    key: KeysOrValues,
    value: KeysOrValues,
    bias: Biases | None = None,
    mask: Mask | None = None,
    *,
    return_residual: bool = False,
    **options: Unpack[Options],
) -> tuple[Problem, Array | None]:
    """The problem, and the rows whose results must be NaN because a page of theirs does not exist."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"dot_product_attention has no arguments {sorted(unknown)}.")
    checked = tensors.check(query, key, value)
    query = checked.query
    batch, (queries, heads, head_size), keys = query.shape[:-3], query.shape[-3:], checked.key.shape[-3]
    scores, accumulator = (*batch, heads, queries, keys), accumulator_for(query.dtype)

    scale = arguments.scale(options.get("scale"), head_size, len(scores), accumulator)
    left, right = arguments.window(options.get("local_window_size"), options.get("is_causal"))
    settings = Settings(
        scale=scale.number,
        scale_is_positive=scale.is_positive,
        left=left,
        right=right,
        soft_cap=arguments.soft_cap(options.get("logits_soft_cap")),
        dropout_rate=arguments.dropout_rate(options.get("dropout_rate", 0.0)),
        reproducible=bool(options.get("reproducible")),
        precision=arguments.precision(options.get("precision"), query.dtype),
        implementation=dispatch.check_name(options.get("implementation")),
        tuning=arguments.tuning(options.get("tuning")),
    )
    sinks = options.get("sinks")
    fuse = settings.implementation != "reference"  # It checks the others, so it takes functions at their word.
    operands = arguments.biases(bias, scores, accumulator, fuse=fuse)
    operands = arguments.with_mask(operands, mask, scores, accumulator, fuse=fuse).replace(
        scale=scale.operand,
        sinks=None if sinks is None else arguments.per_head("sinks", sinks, scores, accumulator),
        query_lengths=arguments.per_row("query_seq_lengths", options.get("query_seq_lengths"), batch, 0, queries),
        key_lengths=arguments.per_row("key_value_seq_lengths", options.get("key_value_seq_lengths"), batch, 0, keys),
    )
    offset = arguments.per_row("query_offset", options.get("query_offset"), batch, -FAR // 2, FAR // 2)
    if (left, right) != (None, None) or operands.where(lambda _, declaration: declaration.positional).leaves():
        if offset is None and queries != keys:
            raise ValueError(
                f"With {queries} queries and {keys} keys, causality, windows and position biases need query_offset, "
                f"the position of the first query among the keys: {keys - queries} aligns the last query with the "
                "last key, as in decoding, and 0 aligns the first with the first."
            )
        operands = operands.replace(offset=offset)
    if (segment_ids := options.get("segment_ids")) is not None:
        query_ids, key_ids = arguments.segments(segment_ids, scores)
        operands = operands.replace(query_segments=query_ids, key_segments=key_ids)
    if settings.dropout_rate:
        is_broadcast = options.get("broadcast_dropout", False)
        query_noise, key_noise = arguments.noise(options.get("dropout_rng"), is_broadcast, scores)
        operands = operands.replace(query_noise=query_noise, key_noise=key_noise)
    problem = Problem(
        query=query,
        key=checked.key.array,
        value=checked.value.array,
        key_storage=checked.key.storage,
        value_storage=checked.value.storage,
        operands=operands,
        settings=settings,
    )
    return problem, checked.spoiled(operands.key_lengths)


def problem_of(*args: object, **options: object) -> Problem:
    """What `dot_product_attention` makes of these arguments."""
    problem, _ = _checked(*args, **options)  # type: ignore[arg-type]
    return problem


def abstract_problem_of(*args: object, **options: object) -> Problem:
    """The same with a `jax.ShapeDtypeStruct` for each array, as the arguments may have too."""
    leaves, tree = jax.tree.flatten((args, options))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct | Array)}

    def build(traced: dict[int, Array]) -> Problem:
        args, options = jax.tree.unflatten(tree, [traced.get(i, leaf) for i, leaf in enumerate(leaves)])
        return problem_of(*args, **options)

    return jax.eval_shape(build, arrays)


def choose_implementation(*args: object, **options: object) -> dispatch.Choice:
    """Says which implementation `dot_product_attention` takes for these arguments on the default device, and why.

    Arrays may be given as `jax.ShapeDtypeStruct`s. Nothing is computed.
    """
    return dispatch.choose(abstract_problem_of(*args, **options), Target.of())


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
    lses = jnp.where(lses == -jnp.inf, LOWEST, lses)  # Keeps NaN out of the gradients of rows that see nothing.
    merged = softmax.merge(Attended(outs, softmax.of_one_score(per_query(lses), Units())), Units())
    return merged.out.astype(outs.dtype), softmax.log_sum_exp(merged.stats, Units())
