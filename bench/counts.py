"""What can be counted without a GPU, for us and for tokamax in each of its forms. None of it is a timing."""

import contextlib
import functools
import importlib.util
import logging
import math
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
from jax import Array

from bench import compiler, hlo, measure, peers
from bench.measure import Entry
from bench.peers.call import Call, Output
from bench.report import markdown, with_form
from bench.results import OURS
from bench.sass import TILE
from bench.training import TrainingStep
from bench.workload import Workload
from pallas_attn import api
from pallas_attn.algorithm.block_sparsity import TileGrid, classify
from pallas_attn.core.problem import Problem


def _our_share(w: Workload) -> Array:
    problem_of: Callable[..., Problem] = api.problem_of
    x = w.inputs()
    problem = problem_of(x["q"], x["k"], x["v"], **w.options(x))
    return classify(problem, TileGrid(queries=w.queries, keys=w.tokens, rows=TILE, columns=TILE)).nonempty.mean()


def _tokamax_tiles(call: Call) -> Array:
    """For one head, going forward and backward, by the rules of its H100 kernels in releases 0.0.13 to 0.0.18."""
    batch, queries, keys = *call.query.shape[:2], call.key.shape[1]
    first_query, first_key = jnp.arange(0, queries, TILE)[:, None], jnp.arange(0, keys, TILE)
    every = jnp.ones((batch, len(first_query), len(first_key)), bool)
    forward = every & (first_key <= first_query) if call.is_causal else every
    backward = every if call.window or call.key_lengths is not None else forward
    if call.window:
        left, right = call.window
        forward &= first_key < first_query + TILE + right
        forward &= left is None or first_key + TILE > first_query - left
    if call.key_lengths is not None:
        forward &= first_key < call.key_lengths[:, None, None]
    return jnp.stack([forward.sum(), backward.sum()])


def _tokamax_shares(w: Workload, form: str) -> Array:
    tiles = []

    def attend(call: Call) -> Output:
        tiles.append(_tokamax_tiles(call))
        return Output(out=jnp.zeros((*call.query.shape[:-1], call.value.shape[-1]), call.query.dtype))

    x = w.inputs()
    peers.attention(attend, form)(x["q"], x["k"], x["v"], **w.options(x))
    return jnp.stack(tiles).sum(0) / (w.batch * math.ceil(w.tokens / TILE) ** 2)


def tiles_visited(w: Workload, entry: Entry) -> list[float]:
    """For each pass, the tiles of 128 by 128 that are not skipped, as a share of those that the scores have."""
    shares = jax.jit(lambda: jnp.full(2, _our_share(w)) if entry.is_ours else _tokamax_shares(w, entry.label))()
    return shares.tolist()[: 1 + w.backward]


def _compile(card: str, w: Workload, entry: Entry) -> compiler.Program:
    with contextlib.ExitStack() as stack:
        if not entry.is_ours:
            stack.enter_context(importlib.import_module("tokamax").config.cross_compile(True))
            logging.getLogger("absl").setLevel(logging.ERROR)  # It warns of each shape that it has not tuned.
        return compiler.compile_for(card, entry.workload(w).step(entry.attention(w)), jax.eval_shape(w.inputs))


def cells(program: compiler.Program) -> dict[str, str]:
    """Cells that list several figures have one for each kernel."""

    def listed[T](items: Sequence[T], cell: Callable[[T], object]) -> str:
        return ", ".join(str(cell(item)) for item in items)

    around = hlo.around_kernels(program.hlo)
    loops = [kernel.loops for kernel in program.kernels if kernel.loops]
    tiles = [kernel.tcgen05 for kernel in program.kernels if kernel.tcgen05]
    accesses = [loop.spill_accesses for each in loops for loop in each] + [tile.spill_accesses for tile in tiles]
    return {
        "scratch, MiB": f"{program.scratch_bytes / 2**20:.0f}",
        "XLA's launches": str(around.launches),
        "XLA's MiB moved": f"{around.bytes / 2**20:.0f}",
        "spilled bytes": str(max((kernel.spilled_bytes for kernel in program.kernels), default="")),
        "most spill accesses in a loop": str(max(accesses, default="")),
        "instructions per tensor cycle": listed(
            loops, lambda each: f"{min(loop.instructions / loop.tensor_cycles for loop in each):.2f}"
        ),
        "matmuls": listed(tiles, lambda tile: tile.matmuls),
        "tensor cycles": listed(tiles, lambda tile: tile.tensor_cycles),
        "softmax instructions": listed(tiles, lambda tile: tile.softmax_instructions),
        "MUFU cycles": listed(tiles, lambda tile: tile.mufu_cycles),
    }


def _row(card: str, w: Workload, entry: Entry) -> tuple[dict[str, str], str | None]:
    """Its cells, and why it has no counts if it has none."""
    jax.config.update("jax_platforms", "cpu")
    row = {"workload": w.name, "library": with_form(entry.name, entry.label)}
    try:
        row |= cells(_compile(card, w, entry))
    except Exception as error:
        return row, f"{error}".strip().split("\n")[0][:200] or type(error).__name__
    has_plan = (entry.is_ours or card == "H100") and not (isinstance(w, TrainingStep) or w.new_tokens)
    shares = tiles_visited(w, entry) if has_plan else []
    return row | {"tiles visited": ", ".join(f"{share:.0%}" for share in shares)}, None


def table(
    card: str, workloads: Sequence[Workload], *, implementation: str | None, with_tokamax: bool, processes: int
) -> str:
    jobs = []
    for w in workloads:
        jobs.append((w, Entry(name=OURS, implementation=implementation)))
        if with_tokamax and importlib.util.find_spec("tokamax"):
            jobs += [(w, entry) for entry in measure.entries(peers.TOKAMAX, w)]
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = list(pool.map(functools.partial(_row, card), *zip(*jobs, strict=True)))
    refusals = [f"{row['library']} does not compile for {row['workload']}: {why}" for row, why in rows if why]
    return "\n\n".join([markdown([row for row, why in rows if not why]), *refusals])
