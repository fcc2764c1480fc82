"""Checks and times pallas_attn beside its peers, on the GPU if there is one and otherwise on the CPU."""

import argparse
import importlib.metadata
import json
import multiprocessing
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from bench import compiler, contenders, counts, measure, report, runner, sweep, training, workloads
from bench.measure import Entry

TORCH = ["torch-sdpa", "torch-flex"]
PACKAGES = {"jax", "flax", "tokamax", "torch", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects workloads by name")
    parser.add_argument(
        "--peers", nargs="*", choices=[*contenders.peers(), *TORCH], help="default: those that JAX can call"
    )
    parser.add_argument("--implementation", help="ours, if not the default")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for results.json and chart.png")
    parser.add_argument("--minutes", type=float, default=6, help="no more workloads start after this long")
    parser.add_argument(
        "--tokens", type=int, help="shrinks the GPU workloads to about this length, to try them on a CPU"
    )
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="so many compile side by side")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--sweep", action="store_true", help="try other tiles instead of the peers")
    mode.add_argument("--compile-only", nargs="?", const="H100", choices=compiler.CARDS, help="count instead of timing")
    mode.add_argument("--report", type=Path, metavar="JSON", help="draw the table and chart of an earlier run")
    return parser.parse_args()


def _environment() -> dict[str, Any]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # This process must leave the device's memory alone.
        device = pool.apply(measure.describe_device)
    commit = subprocess.run("git describe --always --dirty", shell=True, capture_output=True, text=True).stdout.strip()
    versions = {d.name: d.version for d in importlib.metadata.distributions() if d.name in PACKAGES}
    return device | {"versions": versions, "commit": commit or None}


def _show(run: dict[str, Any], folder: Path) -> None:
    print(report.table(run))
    folder.mkdir(parents=True, exist_ok=True)
    report.chart(run, folder / "chart.png")


def main() -> int:
    args, everything = _arguments(), [*workloads.GPU, *training.STEPS]
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if args.report:
        _show(json.loads(args.report.read_text(encoding="utf-8-sig")), args.out)
        return 0
    run = {} if args.compile_only else _environment()
    on_cpu = run.get("platform") == "cpu"
    chosen = [w.reduced(args.tokens) for w in everything] if args.tokens else workloads.CPU if on_cpu else everything
    if not (matching := [w for w in chosen if re.search(args.pattern, w.name)]):
        sys.exit(f"No workload matches {args.pattern!r}. There are: {', '.join(w.name for w in chosen)}.")
    if args.compile_only:
        print(counts.table(args.compile_only, matching, args.processes))
        return 0

    peers = args.peers if args.peers is not None else ["jax.nn-xla"] if on_cpu else list(contenders.peers())
    entries = Entry(report.OURS, args.implementation), *map(Entry, peers)
    tasks = sweep.tasks(matching) if args.sweep else [runner.Task(w, entries) for w in matching]
    run |= {"targets": {w.name: w.target for w in matching}, "results": []}
    args.out.mkdir(parents=True, exist_ok=True)
    for result in runner.run(tasks, min(args.processes, 16), time.monotonic() + 60 * args.minutes, patience=120):
        outcome = (
            f"{result['ms']:.3f} ms" if "ms" in result else result.get("failed") or f"skipped: {result['skipped']}"
        )
        print(result["workload"], result["label"] or result["contender"], outcome, sep="  ", file=sys.stderr)
        run["results"].append(result)
        (args.out / "results.json").write_text(json.dumps(run, indent=0) + "\n")
    if args.sweep:
        print(sweep.table(run["results"]))
    else:
        _show(run, args.out)
    return any("failed" in r for r in run["results"] if r["contender"] == report.OURS and not r["label"])


if __name__ == "__main__":
    sys.exit(main())
