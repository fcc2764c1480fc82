"""What can be counted without a GPU, for us and for tokamax. None of it is a timing."""

import contextlib
import functools
import importlib.util
import multiprocessing
from collections.abc import Collection, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax

import pallas_attn
from bench import compiler, contenders
from bench.report import OURS, markdown
from bench.training import TrainingStep
from bench.workloads import Workload
from pallas_attn import api
from pallas_attn.algorithm.block_sparsity import TileGrid, classify


def tiles_visited(w: Workload, name: str) -> list[float]:
    """For each pass, the share of tiles of 128 by 128 that is not skipped.

    tokamax's is worked out from the rules by which the H100 kernels of its release 0.0.13 skip.
    """

    def share(rules: Collection[str] | None) -> jax.Array:
        x = w.inputs()
        options = {rule: value for rule, value in w.options(x).items() if rules is None or rule in rules}
        problem = api.problem_of(x["q"], x["k"], x["v"], **options)
        return classify(problem, TileGrid(queries=w.queries, keys=w.tokens, rows=128, columns=128)).nonempty.mean()

    causality = () if w.new_tokens else ("is_causal",)  # With an offset, tokamax needs a dense mask for it.
    passes = [None, None] if name == OURS else [(*causality, "local_window_size", "key_value_seq_lengths"), causality]
    return [float(jax.jit(share, static_argnums=0)(rules)) for rules in passes[: 1 + w.backward]]


def _row(card: str, w: Workload, name: str) -> list[str]:
    jax.config.update("jax_platforms", "cpu")
    attention: Any = pallas_attn.dot_product_attention if name == OURS else contenders.tokamax
    context = (
        contextlib.nullcontext() if name == OURS else importlib.import_module("tokamax").config.cross_compile(True)
    )
    try:
        with context:
            program = compiler.compile_for(card, w.step(attention), jax.eval_shape(w.inputs))
    except Exception as error:
        return [w.name, name, f"{error}".split("\n")[0][:60], "", "", ""]
    leanest = [min(instructions / cycles for instructions, cycles, _ in k.loops) for k in program.kernels if k.loops]
    has_plan = (name == OURS or card == "H100") and not isinstance(w, TrainingStep)
    return [
        w.name,
        name,
        f"{program.scratch_bytes / 2**20:.0f}",
        str(max((kernel.spilled_bytes for kernel in program.kernels), default="")),
        ", ".join(f"{density:.2f}" for density in leanest),
        ", ".join(f"{share:.0%}" for share in tiles_visited(w, name)) if has_plan else "",
    ]


def table(card: str, workloads: Sequence[Workload], processes: int) -> str:
    names = [OURS] + ["tokamax"] * bool(importlib.util.find_spec("tokamax"))
    jobs = [(w, name) for w in workloads for name in names]
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        body = list(pool.map(functools.partial(_row, card), *zip(*jobs, strict=True)))
    header = [
        "workload",
        "library",
        "scratch, MiB",
        "spilled bytes",
        "instructions per tensor cycle, by kernel",
        "tiles visited, by pass",
    ]
    return markdown(header, body)
