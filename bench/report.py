"""The table and the chart of a run's results."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

type Result = dict[str, Any]
OURS = "pallas_attn"
PUBLIC = ("cudnn", "tokamax", "jax.nn-xla")


class Row(NamedTuple):
    workload: str
    results: dict[str, Result]

    def best(self, *names: str) -> Result | None:
        timed = [self.results[name] for name in names if "ms" in self.results.get(name, {})]
        return min(timed, key=lambda result: result["ms"], default=None)

    def ratio(self, *names: str) -> float | None:
        ours, peer = self.best(OURS), self.best(*names)
        return peer["ms"] / ours["ms"] if ours and peer else None

    def versus(self, *names: str) -> str:
        peer, ratio = self.best(*names), self.ratio(*names)
        if not (peer and ratio):
            return ""
        return f"{ratio:.2f}×" + (f" {peer['contender']}" if len(names) > 1 else "")


def rows(run: dict[str, Any]) -> list[Row]:
    return [Row(name, {r["contender"]: r for r in run["results"] if r["workload"] == name}) for name in run["targets"]]


def markdown(header: list[str], body: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *body])


def table(run: dict[str, Any]) -> str:
    def cells(row: Row) -> list[str]:
        ours, target = row.best(OURS), run["targets"][row.workload]
        if ours is None:
            return [row.workload, "not timed", *[""] * 7]
        return [
            row.workload,
            f"{ours['ms']:.3g}",
            f"{ours['rate']:.{0 if ours['rate'] > 10 else 2}f} {ours['unit']}",
            f"{ours['bytes'] / 2**20:.0f}",
            f"{ours['compile_seconds']:.1f}",
            row.versus(*PUBLIC),
            f"{target}×" if target else "",
            row.versus("cudnn-private"),
            row.versus("torch-sdpa", "torch-flex"),
        ]

    header = [
        "workload",
        "ms",
        "useful rate",
        "MiB",
        "compile, s",
        "vs best public peer",
        "goal",
        "vs private cuDNN",
        "vs PyTorch",
    ]
    columns = [column for column in zip(header, *map(cells, rows(run)), strict=True) if any(column[1:])]
    header, *body = map(list, zip(*columns, strict=True))
    return "\n".join([markdown(header, body), *_failures(run)])


def _failures(run: dict[str, Any]) -> Iterator[str]:
    for result in run["results"]:
        if "failed" in result:
            yield f"\n{result['contender']} failed on {result['workload']}: {result['failed']}"


def chart(run: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    ratios = {row.workload: ratio for row in rows(run) if (ratio := row.ratio(*PUBLIC))}
    figure = Figure(figsize=(7, 1 + 0.22 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        list(ratios), list(ratios.values()), color=["#2a6fb0" if r >= 1 else "#b0662a" for r in ratios.values()]
    )
    axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xlabel="speed relative to the best public peer in JAX", title=f"{run['device']}, JAX {run['versions']['jax']}"
    )
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)
