"""What JAX's interpreter needs in order to check the Blackwell kernels' use of tensor memory.

It keeps aliased buffers apart and reports any two unordered accesses to them, whatever their columns. And it takes
only matmuls into one accumulator to run in order, where the kernels rely on that for all of one thread's.
"""

import dataclasses

import numpy as np
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, shared_memory
from jax._src.pallas.mosaic_gpu.interpret.race_detection_state import GPURaceDetectionState
from jax.experimental.pallas import mosaic_gpu as plgpu

TMEM = shared_memory.IDX_BY_GPU_MEMORY_SPACE[plgpu.TMEM]


def _with_columns(access, factor):
    rows, columns = access.range
    return dataclasses.replace(access, range=(rows, slice(int(columns.start * factor), int(columns.stop * factor), 1)))


def _by_column(stock, *, writes):
    """Checks an access to the 16-bit alias as one to the accumulator. A write through either spoils the other."""

    def check(races, thread, clock, key, access, source_info=None):
        accumulator, is_alias = races.ref_union_members.get(key, (None, False))
        if accumulator is None or key.memory_space_id != TMEM:
            return stock(races, thread, clock, key, access, source_info)
        (other,) = (x for x, (union, _) in list(races.ref_union_members.items()) if union == accumulator and x != key)
        there = _with_columns(access, 0.5 if is_alias else 2)
        if writes:
            memory = gpu_callbacks._get_shared_memory()
            spoiled = np.full(there.shape, np.nan, memory.buffer_shape_and_dtype(other).dtype)
            memory.store_buffer_content(other, there, spoiled, thread, increment_clock=False)
        return stock(races, thread, clock, accumulator, there if is_alias else access, source_info)

    return check


PATCHES = [
    (GPURaceDetectionState, "check_read", _by_column(GPURaceDetectionState.check_read, writes=False)),
    (GPURaceDetectionState, "check_write", _by_column(GPURaceDetectionState.check_write, writes=True)),
    (gpu_callbacks.TcGen05Mma, "forms_pipeline", lambda task, parent: True),
]
