"""What a back end provides."""

from typing import Protocol

from jax import Array

from pallas_attn.core.passes import Attended, Cotangents, Gradients, Wanted
from pallas_attn.core.problem import Problem
from pallas_attn.core.target import Target


class Backend(Protocol):
    """The two passes, on the arrays of one device. Only a forward pass that is not training is given caches."""

    def forward(self, problem: Problem, target: Target) -> Attended[Array]: ...

    def backward(
        self, problem: Problem, cotangents: Cotangents[Array], wanted: Wanted, target: Target
    ) -> Gradients[Array]: ...


class PartialBackend(Backend, Protocol):
    """One that cannot take every call on every device."""

    def unsupported(self, problem: Problem, target: Target) -> str | None:
        """The reason, if it cannot take this one."""
