"""Runs each workload in a process of its own, so that a contender may crash, hang or exhaust memory.

A wave of processes compiles side by side. They then take the device in turn, with nothing else running.
"""

import contextlib
import dataclasses
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

import jax

from bench import measure, timing
from bench.measure import Entry
from bench.results import Result
from bench.workload import Workload


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    workload: Workload
    entries: tuple[Entry, ...]


@contextlib.contextmanager
def _attending_to(index: int, pipe: Connection) -> Iterator[Result]:
    """Says which entry is at work, so that a crash has a culprit, and then what was learned of it."""
    pipe.send((index, Result()))
    result = Result()
    try:
        yield result
    except Exception as error:
        reason = f"{error}".strip().split("\n")[0][:200] or type(error).__name__
        result["skipped" if isinstance(error, NotImplementedError | ModuleNotFoundError) else "failed"] = reason
    pipe.send((index, result))


def _serve(task: Task, pipe: Connection) -> None:
    """Compiles, waits for the device, checks, and times. Each of the two halves ends with a `None`."""
    w = task.workload
    x = jax.block_until_ready(w.inputs())
    check = measure.checker(w, x)
    ready: dict[int, timing.Prepared] = {}
    for i, entry in enumerate(task.entries):
        with _attending_to(i, pipe) as result:
            start = time.perf_counter()
            ready[i] = measure.prepare(w, entry, x)
            result["compile_seconds"] = round(time.perf_counter() - start, 2)
    pipe.send(None)
    pipe.recv()

    stopwatches: dict[int, timing.Stopwatch] = {}
    for i, prepared in ready.items():
        with _attending_to(i, pipe) as result:
            if not (error := check(task.entries[i], prepared.results())) < measure.tolerance(w):
                raise ValueError(f"wrong result: relative error {error:.1e}")
            result["error"] = round(error, 5)
            stopwatches[i] = timing.Stopwatch(prepared)
    for _ in range(timing.BURSTS):  # In turns, so that noise and heat touch all alike.
        for i in list(stopwatches):
            with _attending_to(i, pipe) as result:
                stopwatches[i].lap()
            if result:
                del stopwatches[i]
    for i, stopwatch in stopwatches.items():
        seconds, (work, unit) = stopwatch.seconds(), task.entries[i].workload(w).useful_work()
        rate = round(work / seconds, 3)
        pipe.send((i, Result(ms=round(seconds * 1e3, 4), rate=rate, unit=unit, bytes=ready[i].memory)))
    pipe.send(None)
    os._exit(0)


def _blank(w: Workload, entry: Entry) -> Result:
    return Result(workload=w.name, contender=entry.name, label=entry.label)


class _Child:
    def __init__(self, task: Task) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["bench.runner", "pallas_attn.backends.hopper"])
        self.task, self.results = task, [_blank(task.workload, entry) for entry in task.entries]
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(task, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.is_lost = False

    def collect(self, patience: float) -> None:
        """Receives one half of `_serve`'s messages, or finds the entry that stopped the process."""
        at_work = 0
        try:
            while self.pipe.poll(patience):
                if (message := self.pipe.recv()) is None:
                    return
                at_work, news = message
                self.results[at_work] |= news
            self.results[at_work]["failed"] = f"no answer in {patience:.0f} s"
        except (EOFError, ConnectionError):
            self.results[at_work]["failed"] = "crashed"
        self.is_lost = True
        self.process.kill()


def run(tasks: Sequence[Task], *, width: int, deadline: float, patience: float) -> Iterator[Result]:
    """Yields a result for each entry. No wave starts after `deadline`, a `time.monotonic()`."""
    waiting = list(tasks)
    while waiting and time.monotonic() < deadline:
        wave, waiting = [_Child(task) for task in waiting[:width]], waiting[width:]
        for child in wave:
            child.collect(patience)
        for child in wave:
            if not child.is_lost:
                child.pipe.send("go")
                child.collect(patience / 4)
            child.process.join()
            left = []
            for entry, result in zip(child.task.entries, child.results, strict=True):
                if {"ms", "skipped", "failed"} & result.keys():
                    yield result
                else:
                    left.append(entry)
            if left:
                waiting.append(Task(workload=child.task.workload, entries=tuple(left)))
    for task in waiting:
        yield from (_blank(task.workload, entry) | Result(skipped="out of time") for entry in task.entries)
