import dataclasses
import json
import os
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

from bench import contenders, counts, runner, sweep, training, workloads
from bench.measure import Entry
from pallas_attn import dot_product_attention
from tests.support.compare import assert_close

SMALL = {w.name: dataclasses.replace(w.reduced(32), dtype="float32") for w in (*workloads.GPU, *training.STEPS)}


@pytest.mark.parametrize("name", SMALL)
def test_each_workload_runs_and_a_peer_computes_the_same(name):
    w = SMALL[name]
    x = w.inputs()
    ours = jax.jit(w.step(lambda *a, **o: dot_product_attention(*a, **o, implementation="xla")))(x)[0]
    assert all(np.isfinite(a).all() for a in ours.values())
    if not (w.soft_cap or w.dropout or w.sinks):
        for result, want in jax.jit(w.step(contenders.peers()["jax.nn-xla"]))(x)[0].items():
            assert_close(ours[result], want, 1e-4, result)


@pytest.mark.parametrize("name", ["dense-64", "packed", "window-two-sided", "bert-512", "decode-4"])
def test_useful_work_counts_the_visible_scores(name):
    w = SMALL[name]
    x = w.inputs()
    _, lse = dot_product_attention(
        0 * x["q"], x["k"], x["v"], **w.options(x) | {"return_residual": True}, implementation="reference"
    )
    assert w.visible_pairs() == np.exp(lse[..., 0]).round().sum()


def test_tiles_visited_under_a_causal_window():
    w = workloads.Workload("window", 1, 512, 1, 16, causal=True, window=(127, 0))
    assert counts.tiles_visited(w, "pallas_attn") == [7 / 16, 7 / 16]
    assert counts.tiles_visited(w, "tokamax") == [7 / 16, 10 / 16]


def test_a_sweep_times_each_alternative_and_names_the_fastest():
    (task,) = sweep.tasks([SMALL["decode-4"]])
    results = list(runner.run([task], 1, time.monotonic() + 300, patience=120))
    assert len({result["label"] for result in results}) == len(task.entries) > 1
    fastest = min(results, key=lambda result: result["ms"])
    assert f"| {fastest['label'] or 'the default'} |" in sweep.table(results)


@dataclasses.dataclass(frozen=True)
class Troubled(workloads.Workload):
    """Makes one contender crash and another give a wrong result."""

    def step(self, attention):
        if attention is contenders.tokamax:
            os._exit(1)
        is_wrong = getattr(attention, "args", None) == ("xla",)
        return super().step(lambda *a, **o: attention(*a, **o) * (1.1 if is_wrong else 1))


def test_the_run_survives_a_crash_and_never_times_a_wrong_result():
    task = runner.Task(
        Troubled("tiny", 1, 16, 1, 16, backward=False), (Entry("pallas_attn"), Entry("tokamax"), Entry("jax.nn-xla"))
    )
    results = {r["contender"]: r for r in runner.run([task], 1, time.monotonic() + 300, patience=120)}
    assert results["pallas_attn"]["ms"] > 0
    assert results["tokamax"]["failed"] == "crashed"
    assert "wrong result" in results["jax.nn-xla"]["failed"]


def test_the_command_writes_results_and_a_chart(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "bench", "^packed$", "--tokens", "64", "--peers", "jax.nn-xla", "--out", tmp_path]
    table = subprocess.run(command, cwd=pytestconfig.rootpath, check=True, stdout=subprocess.PIPE, text=True).stdout
    run = json.loads((tmp_path / "results.json").read_text())
    ours, peer = (result["ms"] for result in run["results"])
    assert f"{peer / ours:.2f}× jax.nn-xla" in table
    assert run["versions"]["jax"] == jax.__version__
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
