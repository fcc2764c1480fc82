"""What the kernels need from below Pallas's public interface, or differently from each release of JAX."""

from collections.abc import Iterable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

from pallas_attn.backends.mosaic.refs import Ref

# From this release on, a loop over tiles of 128 columns keeps about 8 more addresses in registers.
HOISTS_MORE = jax.__version_info__ >= (0, 12, 2)


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
def claim(_: mgpu.LaunchContext, counter: ir.Value, mailbox: ir.Value) -> None:
    """`mailbox[0] = counter[0]++`, atomically. Pallas's own atomics return nothing."""
    first = [mgpu.c(0, ir.IndexType.get())]
    mgpu.warpgroup_barrier()
    with mgpu.single_thread(scope=mgpu.ThreadSubset.WARPGROUP):
        one = mgpu.c(1, ir.IntegerType.get_signless(32))
        memref.store(memref.atomic_rmw(arith.AtomicRMWKind.addi, one, counter, first), mailbox, first)
    mgpu.warpgroup_barrier()


def as_left_factor(tile: Array) -> Array:
    """An accumulator's registers are already in the order that mma reads, but Pallas has no cast that says so."""
    layout = plgpu.Layout.MMA_LHS(tile.dtype)
    result = plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=result)
    def relabel(_: mgpu.LaunchContext, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        target = layout.to_mgpu()
        return mgpu.FragmentedArray(
            _registers=x.registers.reshape(target.registers_shape(x.shape)), _layout=target, _is_signed=None
        )

    return relabel(tile)


def to_float32(tile: Array, layout: plgpu.Layout) -> Array:
    """One instruction for each bfloat16, where a cast takes three for each pair."""
    if tile.dtype != jnp.bfloat16:
        return tile.astype(jnp.float32)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(tile.shape, jnp.float32, layout=layout))
    def widen(_: mgpu.LaunchContext, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        i32, f32 = ir.IntegerType.get_signless(32), ir.F32Type.get()
        registers = np.empty_like(x.registers)
        for index, pair in np.ndenumerate(x.registers):
            word = llvm.bitcast(i32, pair)
            halves = [
                llvm.inline_asm(f32, [word], code, "=r,r")
                for code in ("shl.b32 $0, $1, 16;", "and.b32 $0, $1, 0xffff0000;")
            ]
            registers[index] = vector.from_elements(ir.VectorType.get((2,), f32), halves)
        return mgpu.FragmentedArray(_registers=registers, _layout=x.layout, _is_signed=None)

    return widen(tile)


def any_row(flags: Array, layout: plgpu.Layout) -> Array:
    """Whether any of a warpgroup's threads has its one flag set. Pallas's reductions would need shared memory."""
    result = plgpu.ShapeDtypeStruct((), jnp.int32, layout=plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def vote(_: mgpu.LaunchContext, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        i32 = ir.IntegerType.get_signless(32)
        barrier = arith.addi(mgpu.warpgroup_idx(sync=False), mgpu.c(1, i32))  # The one that Mosaic gives a warpgroup.
        code = "{ .reg .pred p; setp.ne.b32 p, $1, 0; bar.red.or.pred p, $2, 128, p; selp.b32 $0, 1, 0, p; }"
        votes = llvm.inline_asm(
            i32, [llvm.bitcast(i32, x.registers.item()), barrier], code, "=r,r,r", has_side_effects=True
        )
        return mgpu.FragmentedArray.splat(votes, (), is_signed=True)

    return vote(flags.astype(jnp.int32)) != 0


def aliased(*buffers: Ref) -> Iterable[Ref]:
    """Buffers that share their memory. Inside the kernel, the result unpacks into them."""
    union = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # It moved in JAX 0.12.2.
    return cast("Iterable[Ref]", union(*buffers))


def store_from_registers(window: Ref, tile: Array, add: bool = False) -> None:
    """Stores a tile straight into global memory, or adds it there."""
    if jax.__version_info__ >= (0, 12):  # A store that fills only part of each memory sector must say so.
        (plgpu.atomic_add if add else plgpu.store)(window, tile, optimized=False)
    elif add:
        plgpu.atomic_add(window, tile)
    else:
        window[...] = tile
