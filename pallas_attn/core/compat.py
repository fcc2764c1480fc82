"""The private parts of JAX that are used outside the kernels. `backends/mosaic/compat.py` has those used inside.

Each is imported where it is needed, so a release of JAX that moves one cannot break `import pallas_attn`.
"""

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir


def lower_with_devices(primitive: Primitive) -> None:
    """Makes JAX say which devices a program is for when it lowers this primitive, as `custom_partitioning` needs."""
    from jax._src.dispatch import prim_requires_devices_during_lowering

    prim_requires_devices_during_lowering.add(primitive)


def is_on_one_device(context: mlir.ModuleContext) -> bool:
    from jax._src.sharding_impls import SPMDAxisContext

    axes = context.axis_context
    return (axes.mesh.size if isinstance(axes, SPMDAxisContext) else axes.num_devices) == 1


def devices_lowered_for(context: mlir.ModuleContext) -> list[jax.Device]:
    """The program's devices, or others of their kind. An export may have none, or those of another platform."""
    from jax._src.sharding_impls import SPMDAxisContext

    axes = context.axis_context
    if not isinstance(axes, SPMDAxisContext):
        return list(axes.device_assignment or ())
    like = axes.mesh.abstract_mesh.abstract_device
    if context.backend is None or like is None:
        return []
    return [device for device in context.backend.devices() if device.device_kind == like.device_kind]
