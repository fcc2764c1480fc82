"""Flax's layers, set up from a configuration."""

from typing import Any

import jax
from flax import nnx
from jax import Array

from models.config import ACTIVATIONS, Config


def linear(
    config: Config, inputs: int, outputs: int, bias: bool, rngs: nnx.Rngs, variance: float = 1.0, residual: bool = False
) -> nnx.Linear:
    return nnx.Linear(
        inputs,
        outputs,
        use_bias=bias,
        kernel_init=nnx.initializers.variance_scaling(variance, "fan_in", "normal"),
        precision=config.precision,
        preferred_element_type=config.residual_dtype if residual else None,
        rngs=rngs,
        **config.dtypes,
    )


def norm(config: Config, rngs: nnx.Rngs) -> nnx.LayerNorm | nnx.RMSNorm:
    dtypes: dict[str, Any] = config.dtypes | {"dtype": config.residual_dtype}  # Flax rounds a norm's input to this.
    if config.norm == "rms":
        return nnx.RMSNorm(config.width, epsilon=config.norm_epsilon, rngs=rngs, **dtypes)
    # The fast variance cancels badly on the few huge activations that trained models have.
    return nnx.LayerNorm(config.width, epsilon=config.norm_epsilon, use_fast_variance=False, rngs=rngs, **dtypes)


def table(config: Config, rows: int, rngs: nnx.Rngs) -> nnx.Embed:
    return nnx.Embed(rows, config.width, rngs=rngs, **config.dtypes)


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
        self.gate = linear(config, config.width, config.mlp_width, config.mlp_bias, rngs) if config.gated else None
        self.up = linear(config, config.width, config.mlp_width, config.mlp_bias, rngs)
        self.down = linear(config, config.mlp_width, config.width, config.mlp_bias, rngs, residual=True)

    def __call__(self, x: Array) -> Array:
        activate = ACTIVATIONS[self.activation]
        return self.down(activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x))
