"""Random inputs, and the comparison of an implementation with the dense reference in float32."""

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn

# Relative error in the Frobenius norm: about three roundings of the type.
TOLERANCE = {"bfloat16": 7e-3, "float16": 1e-3, "float32": 2e-5}
LEARNED = ("bias", "other_bias", "slopes", "table", "sinks")


def normal(seed, *shape, dtype="bfloat16"):
    return np.random.default_rng(seed).standard_normal(shape).astype(jnp.dtype(dtype))


def qkv(B=1, T=136, S=None, H=1, K=None, D=32, Dv=None, dtype="bfloat16"):
    S, K = T if S is None else S, K or H
    shapes = (B, T, H, D), (B, S, K, D), (B, S, K, Dv or D)
    return [normal(seed, *shape, dtype=dtype) for seed, shape in enumerate(shapes)]


def runs(*pairs):
    """One row of segment ids, from (id, length) pairs."""
    return np.repeat(*np.array(pairs, np.int32).T)


def attend(x, **options):
    """The call for a dictionary of float inputs."""
    wrap = {"slopes": pallas_attn.ALiBi, "table": pallas_attn.RelativeBias}
    biases = tuple(wrap.get(name, lambda a: a)(x[name]) for name in LEARNED[:4] if name in x)
    options |= {name: x[name] for name in ("sinks", "scale") if name in x}
    return pallas_attn.dot_product_attention(x["q"], x["k"], x["v"], biases, **options)


def results(x, dtype, **options):
    """The outputs and every gradient by name, under jit and with each array option traced."""
    traced = {name: o for name, o in options.items() if any(hasattr(leaf, "shape") for leaf in jax.tree.leaves(o))}

    @jax.jit
    def step(x, traced):
        out, pull = jax.vjp(lambda x: attend(x, **(options | traced)), x)
        outs = dict(zip(("out", "lse"), jax.tree.leaves(out), strict=False))
        cotangents = [normal(9, *a.shape, dtype=dtype).astype(a.dtype) for a in outs.values()]
        return outs | pull(jax.tree.structure(out).unflatten(cotangents))[0]

    return jax.device_get(step(x, traced))


def assert_close(got, want, tolerance, name="", floor=0.0):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape, name
    assert np.isfinite(got).all(), f"{name} is not finite"
    size = max(np.linalg.norm(want), floor, 1e-3 * want.size**0.5)
    assert np.linalg.norm(got - want) <= tolerance * size, f"{name}: error {np.linalg.norm(got - want) / size:.1e}"
    peak = max(abs(want).max(initial=0), floor, 1e-3)
    assert abs(got - want).max(initial=0) <= 4 * tolerance * peak, (
        f"{name}: an entry is off by {abs(got - want).max():.1e} in {got.shape}, peak {peak:.1e}"
    )


def check(implementation, q, k, v, oracle="reference", **options):
    """Asserts that the outputs and all gradients match the oracle's, and returns them."""
    x = {"q": q, "k": k, "v": v} | {name: options.pop(name) for name in LEARNED if name in options}
    if hasattr(options.get("scale"), "shape"):
        x["scale"] = options.pop("scale")
    got = results(x, q.dtype, implementation=implementation, **options)
    wide = {name: a.astype(np.float32) for name, a in x.items()}
    want = results(wide, q.dtype, implementation=oracle, **options)

    # These gradients are sums of terms that cancel, so rounding is measured against the size of the terms.
    terms = max(np.linalg.norm(want["q"]), np.linalg.norm(want["k"]))
    floors = dict.fromkeys(LEARNED, terms) | {"slopes": terms * max(q.shape[-3], k.shape[-3]) / 3}
    floors["scale"] = terms * 4 / abs(float(x.get("scale", 1)) or 1)
    if x.get("scale", 1) == 0:  # That is 0 / 0, so take its limit.
        near = results(wide | {"scale": np.float32(1e-4)}, q.dtype, implementation=oracle, **options)
        floors["scale"] = max(np.linalg.norm(near["q"]), np.linalg.norm(near["k"])) * 4 / 1e-4
    for name, value in got.items():
        like = x.get(name, q)
        assert value.dtype == (np.float32 if name == "lse" else like.dtype), name
        tolerance = max(TOLERANCE[q.dtype.name], TOLERANCE[like.dtype.name])
        if name == "lse":
            np.testing.assert_allclose(value, want[name], atol=2 * tolerance, rtol=1e-5)
        else:
            is_sum = name in floors and value.size < q.shape[-3] * k.shape[-3]
            assert_close(value, want[name], tolerance, name, floors[name] if is_sum else 0.0)
    return got
