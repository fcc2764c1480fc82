"""The private parts of JAX that are used outside the kernels. `backends/mosaic/compat.py` has those used inside.

Each is imported where it is needed, so a release of JAX that moves one cannot break `import pallas_attn`.
"""

from jax.extend.core import Primitive


def lower_with_devices(primitive: Primitive) -> None:
    """Makes JAX say which devices a program is for when it lowers this primitive, as `custom_partitioning` needs."""
    from jax._src.dispatch import prim_requires_devices_during_lowering

    prim_requires_devices_during_lowering.add(primitive)
