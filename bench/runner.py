"""Runs each workload in a process of its own, so that a contender may crash, hang or exhaust memory.

A wave of processes compiles side by side. They then take the device in turn, with nothing else running.
"""

import dataclasses
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import jax

from bench import measure
from bench.measure import Entry
from bench.report import Result
from bench.workloads import Workload


@dataclasses.dataclass(frozen=True)
class Task:
    workload: Workload
    entries: tuple[Entry, ...]


def _describe(error: Exception) -> Result:
    expected = isinstance(error, NotImplementedError | ModuleNotFoundError)
    return {"skipped" if expected else "failed": f"{error}".strip().split("\n")[0][:200] or type(error).__name__}


def _serve(task: Task, pipe: Connection) -> None:
    """Sends one message for each entry compiled, waits for the device, then sends one for each entry timed."""
    w = task.workload
    x = jax.block_until_ready(w.inputs())
    check = measure.checker(w, x)
    ready: list[measure.Prepared | None] = []
    for entry in task.entries:
        start = time.perf_counter()
        try:
            ready.append(measure.prepare(w, entry, x))
            pipe.send({"compile_seconds": round(time.perf_counter() - start, 2)})
        except Exception as error:
            ready.append(None)
            pipe.send(_describe(error))
    pipe.recv()
    for entry, prepared in zip(task.entries, ready, strict=True):
        try:
            pipe.send({} if prepared is None else _time(w, entry, prepared, check))
        except Exception as error:
            pipe.send(_describe(error))
    os._exit(0)


def _time(w: Workload, entry: Entry, prepared: measure.Prepared, check: Any) -> Result:
    error = check(entry, prepared.arrays(prepared.wait(prepared.run())))
    if not error < measure.TOLERANCE:
        return {"failed": f"wrong result: relative error {error:.1e}"}
    seconds, (work, unit) = measure.seconds_per_call(prepared), w.useful_work()
    return {
        "ms": round(seconds * 1e3, 4),
        "rate": round(work / seconds, 3),
        "unit": unit,
        "bytes": prepared.memory,
        "error": round(error, 5),
    }


class _Child:
    def __init__(self, task: Task) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["bench.runner", "pallas_attn.backends.hopper"])
        self.task, self.results = task, [{"contender": e.name, "label": e.label} for e in task.entries]
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(task, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.culprit: int | None = None

    def collect(self, patience: float) -> None:
        """Receives a message for each entry, or finds the one that stopped the process."""
        for i, result in enumerate(self.results):
            try:
                if not self.pipe.poll(patience):
                    raise TimeoutError
                result |= self.pipe.recv()
            except (EOFError, TimeoutError, ConnectionError) as error:
                result["failed"] = f"no answer in {patience:.0f} s" if isinstance(error, TimeoutError) else "crashed"
                self.culprit = i
                self.process.kill()
                return


def run(tasks: Sequence[Task], width: int, deadline: float, patience: float) -> Iterator[Result]:
    """Yields a result for each entry. No wave starts after `deadline`, a `time.monotonic()`."""
    waiting = list(tasks)
    while waiting and time.monotonic() < deadline:
        wave, waiting = [_Child(task) for task in waiting[:width]], waiting[width:]
        for child in wave:
            child.collect(patience)
        for child in wave:
            if child.culprit is None:
                child.pipe.send("go")
                child.collect(patience / 4)
            child.process.join()
            is_done = [bool({"ms", "skipped", "failed"} & result.keys()) for result in child.results]
            yield from (
                {"workload": child.task.workload.name} | r
                for r, done in zip(child.results, is_done, strict=True)
                if done
            )
            if left := tuple(entry for entry, done in zip(child.task.entries, is_done, strict=True) if not done):
                waiting.append(Task(child.task.workload, left))
    for task in waiting:
        for entry in task.entries:
            yield {
                "workload": task.workload.name,
                "contender": entry.name,
                "label": entry.label,
                "skipped": "out of time",
            }
