"""Compiles for an NVIDIA GPU that the machine need not have, and reads what the compiler made.

The compiler keeps its first GPU and every kernel for the life of a process, so a process serves one
kind of GPU, and a kernel is reported only the first time that it is compiled.
"""

import dataclasses
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies

from bench import sass


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_kib: int  # For a block.


CARDS = {
    "H100": Card(capability=(9, 0), multiprocessors=132, shared_kib=227),
    "A100": Card(capability=(8, 0), multiprocessors=108, shared_kib=163),
    "RTX 4090": Card(capability=(8, 9), multiprocessors=128, shared_kib=99),
    "B200": Card(capability=(10, 0), multiprocessors=148, shared_kib=227),
}


def devices(card: str, count: int = 1) -> list[jax.Device]:
    (major, minor), cores, kib = CARDS[card]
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    name: str
    spilled_bytes: int
    serialised: bool  # ptxas added waits of its own between wgmma instructions.
    loops: list[sass.Loop]  # The inner ones that multiply with wgmma or mma.
    tcgen05: sass.Tcgen05 | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Program:
    kernels: list[Kernel]
    scratch_bytes: int
    hlo: str


def compile_for(card: str, function: Callable[..., object], *args: object) -> Program:
    """`args` are trees of `jax.ShapeDtypeStruct`s. Those without a sharding go on one device."""
    device = devices(card)[0]
    alone = jax.sharding.make_single_device_sharding(device)
    args = jax.tree.map(lambda x: x if x.sharding else x.update(sharding=alone), args)
    with tempfile.TemporaryDirectory() as dump, jax.default_device(device):
        os.environ["MOSAIC_GPU_DUMP_TO"] = dump
        try:
            compiled = jax.jit(function).lower(*args).compile()
        finally:
            del os.environ["MOSAIC_GPU_DUMP_TO"]
        logs = sorted(Path(dump).glob("*.ptxas"), key=lambda log: int(log.stem.rpartition("_")[2]))
        kernels = [_read(log) for log in logs]  # In the order in which they were compiled: the forward pass first.
    memory, hlo = compiled.memory_analysis(), compiled.as_text()
    assert memory
    assert hlo
    return Program(kernels=kernels, scratch_bytes=memory.temp_size_in_bytes, hlo=hlo)


def _read(log: Path) -> Kernel:
    text, code = log.read_text(), log.with_suffix(".sass_ctrl").read_text()
    return Kernel(
        name=log.stem,
        spilled_bytes=max(map(int, re.findall(r"(\d+) bytes spill stores", text))),
        serialised="serialized" in text or "is injected" in text,
        loops=sass.loops(code),
        tcgen05=sass.tcgen05(code, is_backward=bool(re.search("backward|_dq|_dkv", log.stem))),
    )
