"""`python -m bench.accuracy`: each library's error in bfloat16 gradients, on the activations of a real checkpoint."""

import argparse
import functools
import importlib.util
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import models
import pallas_attn
from bench.report import markdown
from pallas_attn.api import Options
from pallas_attn.core.arrays import round_to

type Attention = Callable[..., Array]


class Activations(NamedTuple):
    """Each `[layers, tokens, heads, size]`."""

    query: Array
    key: Array
    value: Array
    d_out: Array


def activations(name: str, tokens: int) -> Activations:
    """Those of next-token prediction on the language reference that comes with Python."""
    model, ids = models.load(name), jnp.array(models.Tokenizer(name).encode([topics["execmodel"]])[0][:tokens])
    assert isinstance(model, models.Decoder), f"{name} is no decoder"
    layers: list[Activations] = []

    def attend(query: Array, key: Array, value: Array, **options: Unpack[Options]) -> Array:
        @jax.custom_vjp
        def record(out: Array, *tensors: Array) -> Array:
            return out

        def backward(tensors: tuple[Array, ...], d_out: Array) -> tuple[Array | None, ...]:
            jax.debug.callback(layers.append, Activations._make((*tensors, d_out)))
            return d_out, None, None, None

        record.defvjp(lambda out, *tensors: (out, tensors), backward)
        return record(pallas_attn.dot_product_attention(query, key, value, **options), query, key, value)

    def loss(model: models.Decoder) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(ids[None])[0, :-1], ids[1:]).mean()

    jax.block_until_ready(jax.grad(loss)(model.replace(attention_fn=attend)))
    jax.effects_barrier()
    return jax.tree.map(lambda *x: jnp.concatenate(x).astype(jnp.bfloat16), *layers)


def unfused(query: Array, key: Array, value: Array, *, is_causal: bool = False) -> Array:
    """Ordinary attention: the softmax in float32, and P, dP and dS rounded to the inputs' dtype for their matmuls."""

    @jax.custom_vjp
    def rounded(x: Array) -> Array:
        return round_to(x, query.dtype)

    rounded.defvjp(lambda x: (rounded(x), None), lambda _, gradient: (rounded(gradient),))
    q, k, v = (x.astype(jnp.float32) for x in (query, key, value))
    products = jnp.einsum("bthd,bshd->bhts", q, k, precision="highest")
    products = jax.lax.stop_gradient(products - rounded(products)) + rounded(products)  # Only its gradient is rounded.
    visible = jnp.tri(q.shape[1], k.shape[1], dtype=bool) if is_causal else None
    weights = rounded(jax.nn.softmax(products / q.shape[-1] ** 0.5, where=visible))
    return jnp.einsum("bhts,bshd->bthd", weights, v, precision="highest").astype(query.dtype)


def contenders(implementation: str | None) -> dict[str, Attention]:
    found: dict[str, Attention] = {
        "pallas_attn": functools.partial(pallas_attn.dot_product_attention, implementation=implementation),
        "unfused": unfused,
        "jax.nn-xla": functools.partial(jax.nn.dot_product_attention, implementation="xla"),
    }
    if jax.default_backend() == "gpu":
        found["cudnn"] = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
        if importlib.util.find_spec("tokamax"):
            found["tokamax"] = importlib.import_module("tokamax").dot_product_attention
    return found


def gradients(attention: Attention, x: Activations) -> list[np.ndarray]:
    def pull(x: Activations) -> tuple[Array, ...]:
        return jax.vjp(functools.partial(attention, is_causal=True), x.query, x.key, x.value)[1](x.d_out)

    return [np.asarray(gradient, np.float64) for gradient in jax.jit(pull)(x)]


def table(x: Activations, attentions: dict[str, Attention]) -> str:
    """Relative errors in the Frobenius norm, for each head of each layer, against the dense formula in float32."""
    exact = functools.partial(pallas_attn.dot_product_attention, implementation="reference")
    wanted, rows = gradients(exact, jax.tree.map(lambda a: a.astype(jnp.float32), x)), []
    for name, attention in attentions.items():
        row = {"library": name}
        for label, got, want in zip(("dQ", "dK", "dV"), gradients(attention, x), wanted, strict=True):
            errors = np.linalg.norm(got - want, axis=(1, 3)) / np.linalg.norm(want, axis=(1, 3))
            row[f"{label}, median and worst head"] = f"{np.median(errors):.2%}, {errors.max():.2%}"
        rows.append(row)
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.accuracy", description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="distilbert/distilgpt2", help="a decoder on Hugging Face, or a folder"
    )
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--implementation", help="ours, if not the default")
    args = parser.parse_args()
    print(table(activations(args.model, args.tokens), contenders(args.implementation)))


if __name__ == "__main__":
    main()
