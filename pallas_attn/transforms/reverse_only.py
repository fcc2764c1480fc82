"""Says what to use in place of forward mode, before `custom_vjp` raises an error that does not."""

from typing import NoReturn

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def refuse(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        "pallas_attn's fused passes have first derivatives in reverse mode only. "
        "For second derivatives or forward mode, pass implementation='reference'."
    )


# An identity on tangents that can be transposed, and nothing else.
_tangent_p = Primitive("pallas_attn_tangent")
_tangent_p.def_abstract_eval(lambda x: x)
_tangent_p.def_impl(refuse)
mlir.register_lowering(_tangent_p, refuse)
batching.primitive_batchers[_tangent_p] = refuse
ad.deflinear2(_tangent_p, lambda cotangent, _: [cotangent])

# Not a `custom_jvp`: under `grad` of `vmap` its rule would be batched, and `_tangent_p` with it.
_guard_p = Primitive("pallas_attn_reverse_only")
_guard_p.def_abstract_eval(lambda x: x)
_guard_p.def_impl(lambda x: x)
mlir.register_lowering(_guard_p, lambda _, x: [x])
batching.defvectorized(_guard_p)
ad.defjvp(_guard_p, lambda tangent, _: _tangent_p.bind(tangent))


def guard(x: Array) -> Array:
    return _guard_p.bind(x)
