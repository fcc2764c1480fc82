"""Flax's layers, set up from a configuration."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec

from ..config import ACTIVATIONS, Config


class RMSNormFromOne(nnx.Module):
    """The scale is one more than the weight, a sum that half precision would round."""

    def __init__(self, config: Config, width: int) -> None:
        self.epsilon, self.dtype = config.norm_epsilon, config.residual_dtype
        self.weight = nnx.Param(jnp.zeros(width, config.param_dtype))

    def __call__(self, x: Array) -> Array:
        wide = jnp.promote_types(self.dtype, jnp.float32)
        x, scale = x.astype(wide), 1 + self.weight[...].astype(wide)
        return (x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon) * scale).astype(self.dtype)


type Norm = nnx.LayerNorm | nnx.RMSNorm | RMSNormFromOne


def linear(
    config: Config,
    inputs: int,
    outputs: int,
    rngs: nnx.Rngs,
    *,
    bias: bool,
    variance: float = 1.0,
    residual: bool = False,
) -> nnx.Linear:
    return nnx.Linear(
        inputs,
        outputs,
        use_bias=bias,
        kernel_init=nnx.initializers.variance_scaling(variance, "fan_in", "normal"),
        precision=config.precision,
        preferred_element_type=config.residual_dtype if residual else None,
        dtype=config.dtype,
        param_dtype=config.param_dtype,
        rngs=rngs,
    )


def norm(config: Config, rngs: nnx.Rngs, *, width: int | None = None) -> Norm:
    width = width or config.width
    if config.norm == "rms_from_one":
        return RMSNormFromOne(config, width)
    # The fast variance cancels badly on the few huge activations that trained models have.
    layer_norm = functools.partial(nnx.LayerNorm, use_bias=config.norm_bias, use_fast_variance=False)
    make = nnx.RMSNorm if config.norm == "rms" else layer_norm
    dtype = config.residual_dtype  # Flax rounds a norm's input to this.
    return make(width, epsilon=config.norm_epsilon, dtype=dtype, param_dtype=config.param_dtype, rngs=rngs)


def table(config: Config, rows: int, rngs: nnx.Rngs) -> nnx.Embed:
    return nnx.Embed(rows, config.width, dtype=config.dtype, param_dtype=config.param_dtype, rngs=rngs)


def look_up(table: nnx.Embed, ids: Array) -> Array:
    """An id outside the table gives NaN. The result is sharded as the ids are."""
    rows = (
        table.embedding[...]
        .at[ids]
        .get(mode="fill", wrap_negative_indices=False, out_sharding=jax.typeof(ids).sharding)
    )
    return rows.astype(table.dtype)


def token_logits(config: Config, hidden: Array, table: Array) -> Array:
    """In float32, so that rounding makes no ties between tokens."""
    table = table.astype(config.dtype)
    return jnp.einsum("...w,vw->...v", hidden, table, precision=config.precision, preferred_element_type="float32")


def by_rows[W](function: Callable[..., Array], *arrays: Array, weights: tuple[W, ...] = ()) -> Array:
    """`function(*weights, *arrays)`, on each device's own rows if they are split. Gathers cannot say so themselves."""
    if any(spec := jax.typeof(arrays[0]).sharding.spec):
        rows = PartitionSpec(spec[0])
        specs = (*[PartitionSpec()] * len(weights), *[rows] * len(arrays))
        function = jax.shard_map(function, in_specs=specs, out_specs=rows, check_vma=False)
    return function(*weights, *arrays)


class MLP(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.activation = config.activation
        self.gate = linear(config, config.width, config.mlp_width, rngs, bias=config.mlp_bias) if config.gated else None
        self.up = linear(config, config.width, config.mlp_width, rngs, bias=config.mlp_bias)
        self.down = linear(config, config.mlp_width, config.width, rngs, bias=config.mlp_bias, residual=True)

    def __call__(self, x: Array) -> Array:
        activate = ACTIVATIONS[self.activation]
        return self.down(activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x))
