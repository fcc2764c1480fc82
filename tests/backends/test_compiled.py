"""What the compiler makes of the kernels. The interpreter accepts much that would not compile, or would be slow."""

import dataclasses
import re

import pytest

from bench.workloads import GPU, Workload
from tests.support import compiled

pytestmark = compiled.needs_cuda
WORKLOADS = {w.name: w for w in GPU} | {
    "bias-256": Workload("", 2, 1000, 4, 256, 2, causal=True, documents=300, bias="learned"),
}
CASES = {
    "H100": ["dense-64", "dense-256", "packed", "packed-bias", "relative", "decode-4"],
    "A100": ["packed"],
    "RTX 4090": ["bias-256"],
    "B200": ["bert-dropout"],
}


@pytest.mark.parametrize(("card", "name"), [(card, name) for card, names in CASES.items() for name in names])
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


def test_each_layer_reuses_the_scratch_of_the_last():
    w, layers = WORKLOADS["relative-baseline"], 8
    program = compiled.elsewhere(compiled.stack, w, layers)
    assert len(program.kernels) == 2, "repeated layers are compiled once"
    activation = 2 * w.batch * w.tokens * w.heads * w.size
    # Each layer saves its output. A float32 dQ for each would take twice that again.
    assert program.scratch_bytes < (layers + 8) * activation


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
    assert program.scratch_bytes < 4 * float32_queries_of_one_device
