"""Flax's layers, set up from a configuration."""

import functools

import jax
from flax import nnx
from jax import Array

from ..config import ACTIVATIONS, Config

type Norm = nnx.LayerNorm | nnx.RMSNorm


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


def norm(config: Config, rngs: nnx.Rngs) -> Norm:
    # The fast variance cancels badly on the few huge activations that trained models have.
    make = nnx.RMSNorm if config.norm == "rms" else functools.partial(nnx.LayerNorm, use_fast_variance=False)
    dtype = config.residual_dtype  # Flax rounds a norm's input to this.
    return make(config.width, epsilon=config.norm_epsilon, dtype=dtype, param_dtype=config.param_dtype, rngs=rngs)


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


class MLP(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.activation = config.activation
        self.gate = linear(config, config.width, config.mlp_width, rngs, bias=config.mlp_bias) if config.gated else None
        self.up = linear(config, config.width, config.mlp_width, rngs, bias=config.mlp_bias)
        self.down = linear(config, config.mlp_width, config.width, rngs, bias=config.mlp_bias, residual=True)

    def __call__(self, x: Array) -> Array:
        activate = ACTIVATIONS[self.activation]
        return self.down(activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x))
