"""Tries other tile sizes, stages and ways of sharing out the work."""

import dataclasses
from collections.abc import Iterator, Sequence

from bench.measure import Entry
from bench.report import markdown
from bench.results import OURS, Result
from bench.runner import Task
from bench.workload import Workload
from pallas_attn import Tiles, Tuning


def _alternatives(w: Workload) -> Iterator[Tuning]:
    if w.new_tokens:
        yield from (Tuning(forward=x) for x in (Tiles(splits=1), Tiles(splits=8), Tiles(stages=3), Tiles(columns=64)))
        return
    yield from (Tuning(forward=x) for x in (Tiles(rows=128), Tiles(rows=192), Tiles(columns=64), Tiles(stages=3)))
    yield from (Tuning(forward=Tiles(sum_by_matmul=by_matmul)) for by_matmul in (True, False))
    if w.bias == "learned":
        yield from (Tuning(forward=Tiles(bundle=n), backward=Tiles(bundle=n)) for n in (1, 2))
        yield from (Tuning(backward=Tiles(bias_pass=own)) for own in (True, False) if w.backward)
    if w.backward:
        yield from (Tuning(backward=Tiles(columns=n)) for n in (64, 128))
        yield from (Tuning(backward=Tiles(fused=fused)) for fused in (True, False))
        yield from (Tuning(backward=Tiles(splits=n)) for n in (1, 4) if w.group > 1)


def _label(tuning: Tuning) -> str:
    passes = dataclasses.asdict(tuning).items()
    return ", ".join(f"{name} {field}={x}" for name, tiles in passes for field, x in tiles.items() if x is not None)


def tasks(workloads: Sequence[Workload], implementation: str | None = None) -> list[Task]:
    def entries(w: Workload) -> Iterator[Entry]:
        for tuning in (Tuning(), *_alternatives(w)):
            yield Entry(name=OURS, label=_label(tuning), implementation=implementation, tuning=tuning)

    return [Task(workload=w, entries=tuple(entries(w))) for w in workloads]


def table(results: list[Result]) -> str:
    timed = [result for result in results if "ms" in result]

    def cells(default: Result) -> dict[str, str]:
        best = min((result for result in timed if result["workload"] == default["workload"]), key=lambda r: r["ms"])
        return {
            "workload": default["workload"],
            "default, ms": f"{default['ms']:.3g}",
            "fastest": best["label"] or "the default",
            "gain": f"{default['ms'] / best['ms']:.2f}×",
        }

    return markdown([cells(result) for result in timed if not result["label"]])
