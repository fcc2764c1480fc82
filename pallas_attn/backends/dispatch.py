"""Chooses the back end for a call and a device."""

import functools
import importlib
import warnings
from typing import NamedTuple

import jax.numpy as jnp

from pallas_attn.backends import xla
from pallas_attn.backends.protocol import Backend, PartialBackend
from pallas_attn.core.problem import Problem
from pallas_attn.core.target import Target

DEFAULT_KERNELS = ("hopper", "ampere")  # The fastest first.
KERNELS = ("blackwell", *DEFAULT_KERNELS)  # Kernels that no card has run yet are used only by name.
NAMES = (*KERNELS, "xla", "reference")


class Choice(NamedTuple):
    name: str
    reason: str


def check_name(name: str | None) -> str | None:
    if name is not None and name not in NAMES:
        raise ValueError(f"implementation must be None, for the fastest, or one of {NAMES}, got {name!r}.")
    return name


def _kernels(name: str) -> PartialBackend:
    """Imported on first use: Pallas takes a while to load, and a CPU never needs it."""
    return importlib.import_module(f"pallas_attn.backends.{name}").BACKEND


def choose(problem: Problem, target: Target) -> Choice:
    if name := problem.settings.implementation:
        if name in KERNELS and (reason := _kernels(name).unsupported(problem, target)):
            raise NotImplementedError(f"implementation={name!r} cannot run this call: {reason}.")
        return Choice(name, "it was asked for by name")
    if target.platform != "cuda":
        return Choice("xla", f"the kernels need an NVIDIA GPU, and the device is {target.name}")
    if advantage := _advantage_of_xla(problem):
        return Choice("xla", advantage)
    for name in DEFAULT_KERNELS:
        if not (reason := _kernels(name).unsupported(problem, target)):
            return Choice(name, _why_default(problem, target))
    return Choice("xla", str(reason))


def _advantage_of_xla(problem: Problem) -> str | None:
    """Calls on which the kernels would move several times the bytes."""
    if max(problem.queries, problem.keys) <= 16:
        return "rows this short would fill only a corner of the kernels' tiles"
    if problem.key.dtype == jnp.float32 and problem.queries <= 16 and not problem.settings.training:
        return "it reads a float32 cache where it lies, and the kernels would first convert all of it"
    return None


def _why_default(problem: Problem, target: Target) -> str:
    if target.capability[0] != 10 or _kernels("blackwell").unsupported(problem, target):
        return f"it is the fastest on {target.name}"
    return (
        f"it is the default on {target.name}; implementation='blackwell' is written for this card and should be "
        "faster, but has never run on one: check it with `python -m pallas_attn --implementation blackwell`"
    )


def backend_for(problem: Problem, platform: str) -> tuple[Backend, Target]:
    # A kernel that is asked for by name is built for the default device, whatever then runs it.
    is_named_kernel = problem.settings.implementation in KERNELS
    target = Target.of(None if is_named_kernel and platform == "cpu" else platform)
    choice = choose(problem, target)
    if (
        target.platform == "cuda"
        and choice.name == "xla"
        and not (problem.settings.implementation or _advantage_of_xla(problem))
    ):
        _warn_once(choice.reason)
    return _kernels(choice.name) if choice.name in KERNELS else xla, target


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"pallas_attn is using its slower 'xla' implementation on this GPU: {reason}. "
        "Pass implementation='xla' to accept that without this warning.",
        stacklevel=1,
    )
