"""Hands a kernel to Pallas."""

from typing import Any, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.algorithm.block_sparsity import BlockMask
from pallas_attn.backends.mosaic.architecture import Buffers, Kernel
from pallas_attn.backends.mosaic.inputs import Inputs, InputTree, arrays_for, for_work_tiles
from pallas_attn.backends.mosaic.outputs import BackwardOutputs, Output, OutputSpec
from pallas_attn.backends.mosaic.refs import Ref
from pallas_attn.backends.mosaic.spec import BackwardSpec, ForwardSpec, Spec
from pallas_attn.core.arrays import zeros_after
from pallas_attn.core.passes import Attended


@overload
def launch(spec: ForwardSpec, kernel: Kernel, block_mask: BlockMask) -> Attended[Array]: ...
@overload
def launch(spec: BackwardSpec, kernel: Kernel, block_mask: BlockMask) -> BackwardOutputs[Array]: ...
def launch(spec: Spec, kernel: Kernel, block_mask: BlockMask) -> Attended[Array] | BackwardOutputs[Array]:
    needs_counter = kernel.blocks < spec.schedule.work_ids
    counter = OutputSpec(shape=(1,), dtype=jnp.int32, accumulated=True) if needs_counter else None
    specs, tree = jax.tree.flatten((spec.outputs, counter))
    block_mask = for_work_tiles(spec, block_mask)
    arrays = arrays_for(spec, block_mask)
    zeroed: dict[int, Any] = {
        i: jax.new_ref(zeros_after((arrays.resident, arrays.streamed), x.shape, x.dtype))
        for i, x in enumerate(specs)
        if x.accumulated
    }
    fresh = {i: jax.ShapeDtypeStruct(x.shape, x.dtype) for i, x in enumerate(specs) if i not in zeroed}

    def body(refs: InputTree[Ref], fresh: dict[int, Ref], scratch: object) -> None:
        outputs, counter = jax.tree.unflatten(tree, [Output(x, (fresh | zeroed)[i]) for i, x in enumerate(specs)])
        inputs = Inputs(spec, refs, block_mask.nonempty.shape[:-2])
        kernel.body(Buffers(inputs=inputs, outputs=outputs, scratch=scratch, counter=counter))

    (results,) = plgpu.kernel(
        body,
        out_type=(fresh,),
        scratch_types=(kernel.scratch,),
        grid=(kernel.blocks,),
        grid_names=("block",),
        num_threads=kernel.warpgroups,
        thread_name="warpgroup",
        kernel_name=spec.name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            reduction_scratch_bytes=0,
            unsafe_no_auto_barriers=not kernel.auto_barriers,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )(arrays)
    results |= {i: jax.freeze(ref) for i, ref in zeroed.items()}
    outputs, _ = jax.tree.unflatten(tree, [results[i] for i in range(len(specs))])
    return outputs
