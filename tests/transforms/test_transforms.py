"""vmap, jacrev, scan, checkpoint and export."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn
from pallas_attn import dot_product_attention
from tests.support.compare import assert_close, attend, normal, qkv


def inputs(seed=0):
    x = dict(zip("qkv", qkv(B=2, T=16, H=2, K=1), strict=True))
    x |= {"bias": normal(3, 2, 16, 16), "table": normal(4, 2, 5, dtype="float32"), "sinks": np.float32([0, 1])}
    x |= {"scale": np.array(0.2, np.float32)}
    rules = {"segment_ids": (np.arange(32).reshape(2, 16) + seed) // 9, "query_offset": np.array(seed)}
    return jax.tree.map(lambda a: np.roll(a, seed) if a.ndim else a + np.array(seed / 8, a.dtype), x), rules


def loss(x, rules, implementation):
    return jnp.sin(attend(x, is_causal=True, implementation=implementation, **rules).astype(jnp.float32)).sum()


def assert_trees_close(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_close(a, b, 2e-2, floor=0.5)


def check_vmap(implementation, names):
    both = jax.tree.map(lambda *a: np.stack(a), inputs(0), inputs(1))
    args = tuple({n: a if n in names else a[0] for n, a in part.items()} for part in both)
    axes = tuple({n: 0 if n in names else None for n in part} for part in both)

    def inside_and_outside(implementation):
        f = functools.partial(loss, implementation=implementation)
        return jax.jit(
            lambda *a: (jax.vmap(jax.grad(f), axes)(*a), jax.grad(lambda *a: jax.vmap(f, axes)(*a).sum())(*a))
        )

    assert_trees_close(inside_and_outside(implementation)(*args), inside_and_outside("reference")(*args))


@pytest.mark.parametrize(
    "names",
    ["q", *(pytest.param(n, marks=pytest.mark.slow) for n in ("k v", "bias scale", "table sinks", "segment_ids"))],
)
def test_vmap_over_some_arguments(native, names):
    check_vmap(native, names.split())


@pytest.mark.slow
def test_vmap_gives_each_element_its_own_gradient_of_a_shared_bias(implementation):
    check_vmap(implementation, ["query_offset"])


def test_nested_vmap_is_one_pass_that_does_not_copy_the_bias():
    q, bias = jnp.zeros((3, 5, 2, 16, 2, 32)), jnp.zeros((2, 2, 16, 16))
    text = str(jax.make_jaxpr(jax.vmap(jax.vmap(lambda q: dot_product_attention(q, q, q, bias))))(q))
    assert text.count("pallas_attn[") == 1
    assert "[1,1,2,2,16,16]" in text
    assert "5,2,2,16,16]" not in text


def test_jacrev(native):
    q, k, v = qkv(T=3, D=8)
    jacobian = lambda name: jax.jacrev(functools.partial(dot_product_attention, implementation=name), (0, 3))
    assert_trees_close(jacobian(native)(q, k, v, normal(3, 3, 3)), jacobian("reference")(q, k, v, normal(3, 3, 3)))


@pytest.mark.slow
def test_scan_over_checkpointed_layers_with_traced_rules(implementation):
    x, rules = inputs()[0], jax.tree.map(lambda *a: np.stack(a), inputs(0)[1], inputs(1)[1])

    def stack(x, name):
        layer = lambda h, rules: (h + attend(x | {"q": h}, is_causal=True, implementation=name, **rules), None)
        return jnp.sin(jax.lax.scan(jax.checkpoint(layer), x["q"], rules)[0].astype(jnp.float32)).sum()

    gradient = jax.jit(jax.grad(stack), static_argnums=1)
    assert_trees_close(gradient(x, implementation), gradient(x, "reference"))


def test_the_documented_policy_saves_the_second_forward_pass():
    def passes(policy):
        f = jax.checkpoint(functools.partial(loss, implementation="xla"), policy=policy)
        return str(jax.make_jaxpr(jax.grad(f))(*inputs())).count("pallas_attn[")

    assert passes(None) == 3
    assert passes(jax.checkpoint_policies.save_only_these_names(pallas_attn.RESIDUAL_NAME)) == 2


@pytest.mark.parametrize(
    "derive", [jax.jacfwd, jax.hessian, lambda f: jax.jacrev(jax.grad(f))], ids=["jvp", "hessian", "rev"]
)
def test_other_derivatives_say_what_to_use(derive):
    q, k, v = qkv(T=3, D=2, dtype="float32")
    f = lambda name: lambda q: (dot_product_attention(q, k, v, implementation=name) ** 2).sum()
    with pytest.raises(NotImplementedError, match="reference"):
        derive(f("xla"))(q)
    assert np.isfinite(derive(f("reference"))(q)).all()


def test_a_bias_that_is_not_learned_costs_no_gradient():
    q, k, v = qkv()
    jaxpr = jax.make_jaxpr(jax.grad(lambda q, bias: dot_product_attention(q, k, v, bias).sum()))(q, normal(3, 136, 136))
    assert str(jaxpr).count("Wanted(paths=()") == 2


def test_export_for_a_gpu_and_a_cpu_at_once():
    x, f = qkv(), jax.grad(lambda *x: dot_product_attention(*x).astype(jnp.float32).sum())
    exported = jax.export.export(jax.jit(f), platforms=("cpu", "cuda"))(*x)
    assert "mosaic_gpu" in exported.mlir_module()
    assert_close(exported.call(*x), f(*x), 1e-2)


@pytest.mark.slow
def test_the_kernels_lower_under_a_users_strictest_settings():
    step = jax.jit(jax.grad(functools.partial(loss, implementation="hopper")))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.checking_leaks():
        assert "mosaic_gpu" in step.trace(*inputs()).lower(lowering_platforms=("cuda",)).as_text()


def test_a_symbolic_shape_is_refused():
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 16, 2, 16"), jnp.float32)
    with pytest.raises(ValueError, match="symbolic"):
        jax.eval_shape(dot_product_attention, like, like, like)
