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
from collections.abc import Sequence
from pathlib import Path

from bench import compiler, counts, measure, peers, report, runner, sweep, training, workloads
from bench.measure import Entry
from bench.results import OUR_XLA, OURS, Device, Result, Run
from bench.workload import Workload
from pallas_attn.__main__ import has_nvidia_gpu
from pallas_attn.backends.dispatch import NAMES

PACKAGES = {"jax", "flax", "tokamax", "torch", "triton", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects workloads by name")
    parser.add_argument(
        "--peers", nargs="*", choices=[*peers.IN_JAX, OUR_XLA, *peers.IN_TORCH], help="default: those that JAX can call"
    )
    parser.add_argument("--implementation", choices=NAMES, help="ours, if not the default")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for results.json and chart.png")
    parser.add_argument("--minutes", type=float, default=30, help="no more workloads start after this long")
    parser.add_argument(
        "--tokens", type=int, help="shrinks the GPU workloads to about this length, to try them on a CPU"
    )
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="so many compile side by side")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--sweep", action="store_true", help="try other tiles instead of the peers")
    mode.add_argument("--compile-only", nargs="?", const="H100", choices=compiler.CARDS, help="count instead of timing")
    mode.add_argument("--report", type=Path, metavar="JSON", help="draw the table and chart of an earlier run")
    return parser.parse_args()


def _chosen(args: argparse.Namespace, *, on_cpu: bool) -> Sequence[Workload]:
    for_gpu = [*workloads.GPU, *training.STEPS]
    offered = [w.reduced(args.tokens) for w in for_gpu] if args.tokens else workloads.CPU if on_cpu else for_gpu
    if not (matching := [w for w in offered if re.search(args.pattern, w.name)]):
        sys.exit(f"No workload matches {args.pattern!r}. There are: {', '.join(w.name for w in offered)}.")
    return matching


def _device() -> Device:
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # This process must leave the device's memory alone.
        return pool.apply(measure.describe_device)


def _new_run(device: Device, chosen: Sequence[Workload]) -> Run:
    commit = subprocess.run("git describe --always --dirty", shell=True, capture_output=True, text=True).stdout.strip()
    versions = {d.name: d.version for d in importlib.metadata.distributions() if d.name in PACKAGES}
    targets = {w.name: w.target for w in chosen}
    return {**device, "versions": versions, "commit": commit or None, "targets": targets, "results": []}


def _task(w: Workload, implementation: str | None, contenders: Sequence[str]) -> runner.Task:
    others = [entry for contender in contenders for entry in measure.entries(contender, w)]
    return runner.Task(workload=w, entries=(Entry(name=OURS, implementation=implementation), *others))


def _outcome(result: Result) -> str:
    outcome = f"{result['ms']:.3f} ms" if "ms" in result else result.get("failed") or f"skipped: {result['skipped']}"
    return f"{result['workload']}  {report.with_form(result['contender'], result['label'])}  {outcome}"


def _show(run: Run, folder: Path) -> None:
    print(report.table(run))
    folder.mkdir(parents=True, exist_ok=True)
    report.chart(run, folder / "chart.png")


def _time(args: argparse.Namespace) -> int:
    device = _device()
    on_cpu = device["platform"] == "cpu"
    chosen = _chosen(args, on_cpu=on_cpu)
    contenders = args.peers if args.peers is not None else [peers.JAX_NN] if on_cpu else [*peers.IN_JAX, OUR_XLA]
    if args.sweep:
        tasks = sweep.tasks(chosen, args.implementation)
    else:
        tasks = [_task(w, args.implementation, contenders) for w in chosen]

    run, deadline = _new_run(device, chosen), time.monotonic() + 60 * args.minutes
    args.out.mkdir(parents=True, exist_ok=True)
    for result in runner.run(tasks, width=min(args.processes, 16), deadline=deadline, patience=120):
        print(_outcome(result), file=sys.stderr)
        run["results"].append(result)
        (args.out / "results.json").write_text(json.dumps(run, indent=0) + "\n")
    if args.sweep:
        print(sweep.table(run["results"]))
    else:
        _show(run, args.out)
    return any("failed" in r for r in run["results"] if r["contender"] == OURS and not r["label"])


def main() -> int:
    args = _arguments()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not has_nvidia_gpu():  # Otherwise each process would log the CUDA plugin's traceback.
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    if args.report:
        _show(json.loads(args.report.read_text(encoding="utf-8-sig")), args.out)
    elif args.compile_only:
        table = counts.table(
            args.compile_only,
            _chosen(args, on_cpu=False),
            implementation=args.implementation,
            with_tokamax=args.peers is None or peers.TOKAMAX in args.peers,
            processes=args.processes,
        )
        print(table)
    else:
        return _time(args)
    return 0


if __name__ == "__main__":
    sys.exit(main())
