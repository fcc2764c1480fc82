"""What the compiler makes of the kernels. The interpreter accepts much that would not compile, or would be slow."""

import dataclasses
import re

import jax
import pytest

from bench.workloads import GPU, Workload
from tests.support import compiled

pytestmark = compiled.needs_cuda
WORKLOADS = {w.name: w for w in GPU} | {
    "bias-256": Workload("", 2, 1000, 4, 256, 2, causal=True, documents=300, bias="learned"),
}
CASES = {
    "H100": ["dense-64", "dense-256", "packed", "packed-bias", "relative", "decode-4", "paged-1"],
    "A100": ["packed"],
    "RTX 4090": ["bias-256"],
    "B200": ["bert-dropout"],
}


QUICK = {("H100", "packed"), ("A100", "packed")}


def each_case(cases):
    pairs = [(card, name) for card, names in cases.items() for name in names]
    params = [pytest.param(*pair, marks=[] if pair in QUICK else pytest.mark.slow) for pair in pairs]
    return pytest.mark.parametrize(("card", "name"), params)


@each_case(CASES)
def test_kernels_stay_in_registers_and_in_linear_memory(card, name):
    w = WORKLOADS[name]
    program = compiled.elsewhere(compiled.workload, card, w)
    assert program.kernels
    for kernel in program.kernels:
        assert not kernel.serialised
        assert kernel.loops
        # A few addresses may live on the stack; a tile of scores would be 128 bytes for each thread.
        assert kernel.spilled_bytes < 128, kernel
        assert all(loop.spill_accesses <= 4 for loop in kernel.loops), kernel
    d_query = 4 * w.batch * w.tokens * w.heads * w.size
    d_bias = 4 * w.heads * w.tokens**2 * (w.bias == "learned")
    assert program.scratch_bytes <= (1.3 * d_query + 2 * d_bias + 2**25 if w.backward else 2**24)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["window-cap", "bert-128"])
def test_a_backward_kernel_that_is_short_of_registers_compiles_at_head_size_128(name):
    w = dataclasses.replace(WORKLOADS[name], size=128)
    kernels = compiled.elsewhere(compiled.workload, "H100", w).kernels
    assert [kernel.serialised for kernel in kernels] == [False, False]


@pytest.mark.slow
def test_a_shared_bias_goes_through_one_backward_kernel_in_bundles_of_two():
    forward, backward = compiled.elsewhere(compiled.workload, "H100", WORKLOADS["bias-t5"]).kernels
    # A step of one row takes 512 + 32 tensor cycles going forward and 640 going backward, and may spill as above.
    for kernel, cycles in ((forward, 544), (backward, 640)):
        (loop,) = kernel.loops
        assert not kernel.serialised
        assert loop.tensor_cycles == 2 * cycles
        assert loop.spill_accesses <= 2 * 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vit-257", "dit", "packed-bias"])
def test_hopper_pads_no_tensor_and_keeps_no_float32_copy_of_a_sparse_bias(name):
    w = WORKLOADS[name]
    program = compiled.elsewhere(compiled.workload, "H100", w)
    query = 2 * w.batch * w.tokens * w.heads * w.size
    # The remainder and the statistics, and for the bias a float32 dQ. One padded tensor would be a query more.
    assert program.scratch_bytes < query * (3 if w.bias else 1)


@each_case({"H100": ["paged-int8-4", "float8-1"], "A100": ["paged-int8-4"]})
def test_an_8_bit_cache_is_not_copied(card, name):
    w = WORKLOADS[name]
    program = compiled.elsewhere(compiled.workload, card, w)
    assert [kernel.spilled_bytes for kernel in program.kernels] == [0]
    assert program.scratch_bytes < 0.05 * 2 * w.batch * w.tokens * w.key_heads * w.size


@pytest.mark.slow
def test_blackwells_softmax_fits_under_its_matmuls():
    program = compiled.elsewhere(compiled.workload, "B200", WORKLOADS["dense-128"], "blackwell")
    assert [kernel.tcgen05.matmuls for kernel in program.kernels] == [2, 5]
    for kernel in program.kernels:
        assert not kernel.spilled_bytes, kernel
        assert max(kernel.tcgen05.softmax_instructions, kernel.tcgen05.mufu_cycles) < kernel.tcgen05.tensor_cycles


@pytest.mark.slow
@pytest.mark.parametrize("name", ["packed-bias", "relative", "bias-256", "bert-dropout", "decode-4"])
def test_blackwells_loops_stay_in_registers(name):
    program = compiled.elsewhere(compiled.workload, "B200", WORKLOADS[name], "blackwell")
    assert program.kernels
    assert all(kernel.tcgen05.spill_accesses <= 4 for kernel in program.kernels), program.kernels


@pytest.mark.slow
def test_each_layer_reuses_the_scratch_of_the_last():
    w, layers = WORKLOADS["relative-baseline"], 8
    program = compiled.elsewhere(compiled.stack, w, layers)
    assert len(program.kernels) == 2, "repeated layers are compiled once"
    activation = 2 * w.batch * w.tokens * w.heads * w.size
    # Each layer saves its output. A float32 dQ for each would take twice that again.
    assert program.scratch_bytes < (layers + 8) * activation


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", ["Explicit", "Auto"])
def test_a_million_tokens_on_eight_h100s(axis_type):
    w = dataclasses.replace(WORKLOADS["packed"], batch=1, tokens=2**20)
    program = compiled.elsewhere(compiled.on_eight_h100s, axis_type, w)
    assert {re.sub(r"_\d+$", "", kernel.name) for kernel in program.kernels} == {
        "attention_forward",
        "attention_backward",
    }
    assert "collective-permute" in program.hlo
    assert not re.search("all-gather|all-to-all", program.hlo)
    assert not re.search(rf"\[[\d,]*{w.tokens}", program.hlo), "some array has the whole length"
    float32_queries_of_one_device = 4 * w.tokens // 8 * w.heads * w.size
    # From 0.12.2 on, XLA keeps buffers of their own for the keys and values in transit.
    in_transit = 2 * 2 * w.tokens // 8 * w.key_heads * w.size * (jax.__version_info__ >= (0, 12, 2))
    assert program.scratch_bytes < 4 * float32_queries_of_one_device + in_transit
