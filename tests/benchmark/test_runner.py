import dataclasses
import json
import os
import subprocess
import sys
import time
import types

import jax
import pytest

from bench import runner, sweep, timing
from bench.measure import Entry
from bench.workload import Workload
from tests.benchmark.small import SMALL


def run(task):
    return list(runner.run([task], width=1, deadline=time.monotonic() + 300, patience=120))


@pytest.mark.slow
def test_a_sweep_times_each_alternative_and_names_the_fastest():
    (task,) = sweep.tasks([SMALL["decode-4"]])
    results = run(task)
    assert len({result["label"] for result in results}) == len(task.entries) > 1
    fastest = min(results, key=lambda result: result["ms"])
    assert f"| {fastest['label'] or 'the default'} |" in sweep.table(results)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Troubled(Entry):
    def attention(self, w):
        if self.label == "crashes":
            os._exit(1)
        right = Entry(name=self.name).attention(w)
        return lambda *tensors, **options: 1.1 * right(*tensors, **options)


def test_the_run_survives_a_crash_and_never_times_a_wrong_result():
    entries = Entry(name="pallas_attn"), *(Troubled(name="jax.nn-xla", label=label) for label in ("crashes", "errs"))
    tiny = Workload("tiny", batch=1, tokens=16, heads=1, size=16, backward=False)
    results = {r["label"]: r for r in run(runner.Task(workload=tiny, entries=entries))}
    assert results[""]["ms"] > 0
    assert results["crashes"]["failed"] == "crashed"
    assert "wrong result" in results["errs"]["failed"]
    assert "ms" not in results["errs"]


def test_a_stopwatch_gives_the_median_and_spares_a_slow_contender(monkeypatch):
    now, durations = [0], iter([1, 1, 3, 2, 100])

    def finish():
        now[0] += next(durations)

    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    stopwatch = timing.Stopwatch(timing.Prepared(start=None, finish=finish, results=None))
    for _ in range(timing.BURSTS):
        stopwatch.lap()
    assert stopwatch.seconds() == 2


@pytest.mark.slow
def test_the_command_writes_results_and_a_chart(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "bench", "^window$", "--tokens", "64", "--peers", "jax.nn-xla", "--out", tmp_path]
    table = subprocess.run(command, cwd=pytestconfig.rootpath, check=True, stdout=subprocess.PIPE, text=True).stdout
    stored = json.loads((tmp_path / "results.json").read_text())
    assert [result["label"] for result in stored["results"]] == ["", "", "chunked"]
    ours, *forms = (result["ms"] for result in stored["results"])
    assert f"{min(forms) / ours:.2f}× jax.nn-xla" in table
    assert stored["versions"]["jax"] == jax.__version__
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
