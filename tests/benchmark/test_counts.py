import importlib.util

import pytest

from bench import counts, hlo, sass
from bench.measure import Entry
from bench.workload import Workload
from tests.benchmark.test_report import cells
from tests.support.compiled import needs_cuda


@pytest.mark.parametrize(
    ("name", "form", "tiles"),
    [("pallas_attn", "", [7, 7]), ("tokamax", "", [7, 16]), ("tokamax", "dense window", [10, 10])],
)
def test_tiles_visited_under_a_causal_window(name, form, tiles):
    w = Workload("window", batch=1, tokens=512, heads=1, size=16, causal=True, window=(127, 0))
    assert counts.tiles_visited(w, Entry(name=name, label=form)) == [n / 16 for n in tiles]


MODULE = """HloModule step

%fused (p: f32[8]) -> bf16[8] {
  %p = f32[8]{0} parameter(0)
  ROOT %convert = bf16[8]{0} convert(%p)
}

%body (b: (s32[])) -> (s32[]) {
  %b = (s32[]) parameter(0)
  %n = s32[] get-tuple-element(%b), index=0
  %twice = s32[] add(%n, %n)
  ROOT %next = (s32[]) tuple(%twice)
}

ENTRY %main (q: bf16[4,8], n: (s32[])) -> bf16[8] {
  %q = bf16[4,8]{1,0} parameter(0)
  %n = (s32[]) parameter(1)
  %plan = (pred[4]{0}, f8e4m3fn[2]{0}) fusion(%q), kind=kLoop, calls=%other
  %loop = (s32[]) while(%n), condition=%elsewhere, body=%body, metadata={op_name="%fused"}
  %kernel = f32[8]{0} custom-call(%q, /*index=1*/%plan), custom_call_target="mosaic_gpu_v2"
  ROOT %round = bf16[8]{0} fusion(%kernel), kind=kLoop, calls=%fused
}
"""


def test_what_runs_around_the_kernels():
    plan, in_the_loop, rounding = 64 + 4 + 2, 4 + 4, 32 + 16
    assert hlo.around_kernels(MODULE) == hlo.Traffic(launches=3, bytes=plan + in_the_loop + rounding)


def loop(label, *instructions):
    lines = [*instructions, f"@P0 BRA `(.L_x_{label})"]
    return f".L_x_{label}:\n" + "".join(f"  -:-:-:Y:01  /*00a0*/  {line} \n" for line in lines)


def matmul(is_transposed):
    """128 by 128 by 128."""
    steps = [f"UTCHMMA gdesc[UR8], gdesc[UR4], tmem[UR6], tmem[UR2], idesc[UR3], {'!' * (not k)}UPT" for k in range(8)]
    return f"UMOV UR3, {0x8200490 | is_transposed << 16:#x}", *steps


def test_tcgen05_counts_are_for_one_tile():
    scores, values = matmul(is_transposed=False), matmul(is_transposed=True)
    exponentials = ["MUFU.EX2 R0, R0"] * 49 + ["LEA R1, R2, R1, 0x17"] * 16
    half_a_tile = loop(2, "LDTM.x32 R0, tmem[UR4]", "LDL R3, [R1]", *exponentials)
    expected = {"softmax_instructions": 2 * 68, "mufu_cycles": 2 * 49 * 8, "spill_accesses": 1}

    two_query_tiles = loop(1, *scores, *values, *scores, *values)
    forward = sass.tcgen05(two_query_tiles + half_a_tile, is_backward=False)
    assert forward == sass.Tcgen05(matmuls=2, tensor_cycles=1024, **expected)
    backward = sass.tcgen05(half_a_tile + loop(1, *scores * 2, *values * 3), is_backward=True)
    assert backward == sass.Tcgen05(matmuls=5, tensor_cycles=2560, **expected)


DENSE = Workload("dense", batch=2, tokens=8192, heads=16, size=128)


@needs_cuda
@pytest.mark.slow
def test_the_table_for_an_h100():
    row = cells(counts.table("H100", [DENSE], implementation=None, with_tokamax=False, processes=1))
    float32_d_query = 2 * 8192 * 16 * 128 * 4 / 2**20  # It is cleared, read and rounded.
    assert 2.5 * float32_d_query <= int(row["dense", "XLA's MiB moved"]) <= 8 * float32_d_query
    assert 2 <= int(row["dense", "XLA's launches"]) <= 20
    assert int(row["dense", "most spill accesses in a loop"]) <= 4
    assert row["dense", "tiles visited"] == "100%, 100%"


@needs_cuda
@pytest.mark.slow
def test_the_table_for_our_kernels_on_a_b200():
    row = cells(counts.table("B200", [DENSE], implementation="blackwell", with_tokamax=False, processes=1))
    assert row["dense", "matmuls"] == "2, 5"
    assert row["dense", "tensor cycles"] == "1024, 2560"  # Each matmul has eight steps of 64 cycles.
    for cycles in row["dense", "MUFU cycles"].split(", "):  # At least half of a thread's 128 exponentials.
        assert 64 * 8 <= int(cycles) <= 132 * 8


@needs_cuda
@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("tokamax"), reason="needs tokamax")
def test_tokamax_takes_two_matmuls_forward_and_seven_backward_on_a_b200():
    row = cells(counts.table("B200", [DENSE], implementation="xla", with_tokamax=True, processes=1))
    assert row["dense", "matmuls"] in ("2, 4, 3", "2, 3, 4")
