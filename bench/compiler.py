"""Compiles for an NVIDIA GPU that the machine need not have, and reads what the compiler made.

The compiler keeps its first GPU and every kernel for the life of a process, so a process serves one
kind of GPU, and a kernel is reported only the first time that it is compiled.
"""

import dataclasses
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

CARDS = {  # Compute capability, multiprocessors, KiB of shared memory for a block.
    "H100": (9, 0, 132, 227),
    "A100": (8, 0, 108, 163),
    "RTX 4090": (8, 9, 128, 99),
    "B200": (10, 0, 148, 227),
}


def devices(card: str, count: int = 1) -> list[Any]:
    major, minor, cores, kib = CARDS[card]
    limits = {
        "core_count": cores,
        "fpus_per_core": 128,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": kib * 1024,
        "shared_memory_per_core": (kib + 1) * 1024,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "device_memory_size": 80 * 2**30,
        "l2_cache_size": 50 * 2**20,
        "memory_bandwidth": 3 * 10**12,
        "clock_rate_ghz": 1.8,
    }
    capability = f"major: {major} minor: {minor}" + " feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    info = " ".join(f"{name}: {value}" for name, value in limits.items()) + f" cuda_compute_capability {{{capability}}}"
    config = f'platform_name: "CUDA" device_description_str: "NVIDIA {card}" gpu_device_info {{{info}}}'
    config += " dnn_version_info {major: 9}"
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology=f"1x1x{count}").devices


class Loop(NamedTuple):
    instructions: int
    tensor_cycles: int
    spill_accesses: int


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    spilled_bytes: int
    serialised: bool  # ptxas added waits of its own between wgmma instructions.
    loops: list[Loop]  # The inner ones that multiply.


@dataclasses.dataclass(frozen=True)
class Program:
    kernels: list[Kernel]
    scratch_bytes: int
    hlo: str


def compile_for(card: str, function: Callable[..., Any], *args: Any) -> Program:
    """`args` are trees of `jax.ShapeDtypeStruct`s. Those without a sharding go on one device."""
    device = devices(card)[0]
    alone = jax.sharding.SingleDeviceSharding(device)
    args = jax.tree.map(lambda x: x if x.sharding else x.update(sharding=alone), args)
    with tempfile.TemporaryDirectory() as dump, jax.default_device(device):
        os.environ["MOSAIC_GPU_DUMP_TO"] = dump
        try:
            compiled: Any = jax.jit(function).lower(*args).compile()
        finally:
            del os.environ["MOSAIC_GPU_DUMP_TO"]
        logs = sorted(Path(dump).glob("*.ptxas"), key=lambda log: int(log.stem.rpartition("_")[2]))
        kernels = [_read(log) for log in logs]  # In the order in which they were compiled: the forward pass first.
    return Program(kernels, compiled.memory_analysis().temp_size_in_bytes, compiled.as_text())


def _read(log: Path) -> Kernel:
    text = log.read_text()
    spilled = max(map(int, re.findall(r"(\d+) bytes spill stores", text)))
    is_serialised = "serialized" in text or "is injected" in text
    return Kernel(log.stem, spilled, is_serialised, list(_loops(log.with_suffix(".sass_ctrl").read_text())))


def _loops(sass: str) -> Iterator[Loop]:
    """A loop ends in a jump back to a label. Outer loops come later, and are left out."""
    last_end = 0
    for jump in re.finditer(r"BRA[^`\n]*`\((\.L_\w+)\)", sass):
        start = sass.find(f"{jump[1]}:", last_end, jump.start())
        body = sass[start : jump.end()] if start >= 0 else ""
        if "EXIT" in body:  # The slow paths of barrier waits lie past the kernel's end, and jump back into it.
            continue
        # An m64nNk16 wgmma keeps the tensor cores for N / 2 cycles, and an m16n8k16 mma keeps an A100's for 8.
        if cycles := sum(int(n) // 2 for n in re.findall(r"HGMMA\.64x(\d+)", body)) + 8 * body.count("HMMA.16816"):
            last_end = jump.end()
            yield Loop(len(re.findall(r"/\*[0-9a-f]{4,}\*/", body)), cycles, len(re.findall(r"\b(LDL|STL)\b", body)))
