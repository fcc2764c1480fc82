"""Switch's sparse layer: each token goes to one expert, unless that expert is full."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from ..config import ACTIVATIONS, Config, Experts
from . import parts
from .cache import LayerCache
from .layout import Layout, count_earlier


class SwitchMLP(nnx.Module):
    def __init__(self, config: Config, experts: Experts, rngs: nnx.Rngs) -> None:
        self.config, self.experts = config, experts
        # In float32 whatever the model's dtype: a rounded score sends a token to another expert.
        self.router = nnx.Linear(
            config.width, experts.count, use_bias=experts.router_bias, dtype=jnp.float32, precision="highest", rngs=rngs
        )
        init = nnx.initializers.lecun_normal(batch_axis=0)
        self.ups = nnx.Param(init(rngs.params(), (experts.count, config.width, config.mlp_width), config.param_dtype))
        self.downs = nnx.Param(init(rngs.params(), (experts.count, config.mlp_width, config.width), config.param_dtype))

    def __call__(self, x: Array, layout: Layout, cache: LayerCache | None) -> tuple[Array, LayerCache | None]:
        shares = jax.nn.softmax(self.router(x))
        choices = shares.argmax(-1)
        # Counted by document and across steps, so that padding, packing and caching change nothing.
        ahead = count_earlier(layout.documents, choices)
        if cache is not None:
            ahead += jnp.take_along_axis(cache.routed, choices, axis=1)
            chosen = jax.nn.one_hot(choices, self.experts.count, dtype=bool) & layout.real[..., None]
            cache = dataclasses.replace(cache, routed=cache.routed + chosen.sum(1, dtype=jnp.int32))
        weights = jnp.where(ahead < self.experts.capacity, shares.max(-1), 0)
        y = parts.by_rows(SwitchMLP._by_expert, x.astype(self.config.dtype), choices, weights=(self,))
        return (y * weights[..., None]).astype(y.dtype), cache

    def _by_expert(self, x: Array, choices: Array) -> Array:
        order = jnp.argsort(choices.ravel())
        sizes = jnp.bincount(choices.ravel(), length=self.experts.count).astype(jnp.int32)

        def multiply(y: Array, kernels: nnx.Param, dtype: jnp.dtype) -> Array:
            return lax.ragged_dot(y, kernels[...].astype(y.dtype), sizes, self.config.precision, dtype)

        hidden = ACTIVATIONS[self.config.activation](multiply(x.reshape(-1, x.shape[-1])[order], self.ups, x.dtype))
        return multiply(hidden, self.downs, self.config.residual_dtype)[jnp.argsort(order)].reshape(x.shape)
