"""The table and the chart of a run's results."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bench import peers
from bench.results import OUR_XLA, OURS, Result, Run


class Row(NamedTuple):
    workload: str
    results: list[Result]

    def best(self, *names: str) -> Result | None:
        """The fastest form of any of these contenders. For us, only the default counts."""
        timed = [r for r in self.results if r["contender"] in names and "ms" in r]
        eligible = [r for r in timed if not (r["contender"] == OURS and r["label"])]
        return min(eligible, key=lambda result: result["ms"], default=None)

    def ratio(self, *names: str, ours: str = OURS) -> float | None:
        our, peer = self.best(ours), self.best(*names)
        return peer["ms"] / our["ms"] if our and peer else None

    def versus(self, *names: str, ours: str = OURS) -> str:
        peer, ratio = self.best(*names), self.ratio(*names, ours=ours)
        if not (peer and ratio):
            return ""
        return f"{ratio:.2f}× {with_form(peer['contender'] if len(names) > 1 else '', peer['label'])}".strip()


def with_form(contender: str, form: str) -> str:
    return f"{contender} ({form})".strip() if form else contender


def rows(run: Run) -> list[Row]:
    return [Row(name, [r for r in run["results"] if r["workload"] == name]) for name in run["targets"]]


def markdown(body: Sequence[dict[str, str]]) -> str:
    """A table of rows that map headings to cells, without the columns that are empty."""
    header = [heading for heading in max(body, key=len, default={}) if any(row.get(heading) for row in body)]
    lines = [header, ["---"] * len(header), *([row.get(heading, "") for heading in header] for row in body)]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)


def table(run: Run) -> str:
    has_other_peers = any(r["contender"] in set(peers.PUBLIC) - {peers.JAX_NN} for r in run["results"])

    def cells(row: Row) -> dict[str, str]:
        ours, target = row.best(OURS), run["targets"][row.workload]
        if ours is None:
            return {"workload": row.workload, "ms": "not timed"}
        return {
            "workload": row.workload,
            "ms": f"{ours['ms']:.3g}",
            "useful rate": f"{ours['rate']:.{0 if ours['rate'] > 10 else 2}f} {ours['unit']}",
            "MiB": f"{(ours['bytes'] or 0) / 2**20:.0f}",
            "compile, s": f"{ours['compile_seconds']:.1f}",
            "vs best public peer": row.versus(*peers.PUBLIC),
            "goal": f"{target}×" if target else "",
            "vs private cuDNN": row.versus(peers.PRIVATE_CUDNN),
            "vs PyTorch": row.versus(*peers.IN_TORCH),
            "vs jax.nn-xla": row.versus(peers.JAX_NN) if has_other_peers else "",
            "our xla vs jax.nn-xla": row.versus(peers.JAX_NN, ours=OUR_XLA),
        }

    return "\n".join([markdown([cells(row) for row in rows(run)]), *_failures(run)])


def _failures(run: Run) -> Iterator[str]:
    for r in run["results"]:
        if "failed" in r:
            yield f"\n{with_form(r['contender'], r['label'])} failed on {r['workload']}: {r['failed']}"


def chart(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    ratios = {row.workload: ratio for row in rows(run) if (ratio := row.ratio(*peers.PUBLIC))}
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
