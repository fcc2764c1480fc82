"""Tries other tile sizes, stages and ways of sharing out the work."""

from collections.abc import Iterator, Sequence
from typing import Any

from bench.measure import Entry
from bench.report import OURS, Result, markdown
from bench.runner import Task
from bench.workloads import Workload
from pallas_attn import Tiles, Tuning


def _alternatives(w: Workload) -> Iterator[tuple[str, dict[str, Any]]]:
    if w.new_tokens:
        yield from (("forward", x) for x in ({"splits": 1}, {"splits": 8}, {"stages": 3}, {"columns": 64}))
        return
    yield from (("forward", x) for x in ({"rows": 128}, {"rows": 192}, {"columns": 64}, {"stages": 3}))
    if w.backward:
        yield from (("backward", x) for x in ({"columns": 64}, {"columns": 128}, {"fused": True}, {"fused": False}))
        yield from (("backward", {"splits": n}) for n in (1, 4) if w.key_heads)


def tasks(workloads: Sequence[Workload]) -> list[Task]:
    def entry(name: str, changes: dict) -> Entry:
        label = name + " " + ", ".join(f"{field}={value}" for field, value in changes.items())
        return Entry(OURS, tuning=Tuning(**{name: Tiles(**changes)}), label=label)

    return [Task(w, (Entry(OURS), *(entry(*x) for x in _alternatives(w)))) for w in workloads]


def table(results: list[Result]) -> str:
    timed, body = [result for result in results if "ms" in result], []
    for default in (result for result in timed if not result["label"]):
        best = min((result for result in timed if result["workload"] == default["workload"]), key=lambda r: r["ms"])
        body.append(
            [
                default["workload"],
                f"{default['ms']:.3g}",
                best["label"] or "the default",
                f"{default['ms'] / best['ms']:.2f}×",
            ]
        )
    return markdown(["workload", "default, ms", "fastest", "gain"], body)
