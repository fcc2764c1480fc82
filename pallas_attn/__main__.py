"""`python -m pallas_attn`: checks a packed, biased, grouped forward and backward pass on the default device."""

import functools
import sys
import timeit
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_attn

BATCH, TOKENS, HEADS, KEY_HEADS, SIZE = 2, 1000, 8, 2, 64
TOLERANCE = 7e-3  # Relative, in the Frobenius norm: about three roundings to bfloat16.


@functools.partial(jax.jit, static_argnames="implementation")
def step(inputs: tuple[Array, ...], d_out: Array, segment_ids: Array, implementation: str | None = None) -> Any:
    options: dict[str, Any] = {"is_causal": True, "segment_ids": segment_ids, "implementation": implementation}
    out, pull = jax.vjp(functools.partial(pallas_attn.dot_product_attention, **options), *inputs)
    return out, *pull(d_out)


def main() -> int:
    rng = np.random.default_rng(0)
    by_query, by_key = ((BATCH, TOKENS, heads, SIZE) for heads in (HEADS, KEY_HEADS))
    shapes = by_query, by_query, by_key, by_key, (HEADS, TOKENS, TOKENS)
    d_out, *arrays = (jnp.asarray(rng.standard_normal(shape), jnp.bfloat16) for shape in shapes)
    inputs, segment_ids = tuple(arrays), jnp.cumsum(rng.random((BATCH, TOKENS)) < 4 / TOKENS, axis=1)

    name, reason = pallas_attn.choose_implementation(*inputs, is_causal=True, segment_ids=segment_ids)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}. Implementation: {name}, because {reason}.")
    print(
        f"{BATCH} packed rows of {TOKENS} tokens, {HEADS} heads of size {SIZE} on {KEY_HEADS} key heads, learned bias"
    )

    wide_inputs, wide_d_out = jax.tree.map(lambda x: x.astype(jnp.float32), (inputs, d_out))
    results = step(inputs, d_out, segment_ids), step(wide_inputs, wide_d_out, segment_ids, "reference")
    errors = [float(jnp.linalg.norm(got - want) / jnp.linalg.norm(want)) for got, want in zip(*results, strict=True)]
    for label, error in zip(("output", "d query", "d key", "d value", "d bias"), errors, strict=True):
        print(f"  {label:8} error {error:.1e}  {'ok' if error <= TOLERANCE else 'MISMATCH'}")

    times = timeit.repeat(lambda: jax.block_until_ready(step(inputs, d_out, segment_ids)), number=1, repeat=7)
    print(f"Forward and backward: {np.median(times) * 1e3:.2f} ms")
    return 0 if all(error <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
