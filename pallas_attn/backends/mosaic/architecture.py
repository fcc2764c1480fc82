"""What a kind of GPU supplies: how tiles move and multiply, and how large they are."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from pallas_attn.backends.mosaic.inputs import Inputs
from pallas_attn.backends.mosaic.layouts import TileLayout
from pallas_attn.backends.mosaic.outputs import Output
from pallas_attn.backends.mosaic.spec import BackwardSpec, ForwardSpec, Pass
from pallas_attn.core.problem import Problem
from pallas_attn.core.target import Target


class Buffers[Outputs, Scratch](NamedTuple):
    """All that a kernel is given."""

    inputs: Inputs
    outputs: Outputs  # The tree of `spec.outputs`, with an `Output` for each.
    scratch: Scratch
    counter: Output | None  # Of the work ids that blocks have claimed.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    """An architecture's code for one launch."""

    body: Callable[[Buffers], None]
    scratch: object  # A tree that describes its shared memory and barriers.
    blocks: int  # If there are more work ids, blocks claim them from the counter.
    warpgroups: int = 1
    auto_barriers: bool = True


class Architecture(Protocol):
    LAYOUT: TileLayout

    def unsupported(self, problem: Problem, target: Target) -> str | None:
        """The reason, unless it is only that no tiles fit."""

    def forward_tiles(self, problem: Problem) -> list[tuple[int, int]]:
        """Rows and columns, from the fastest to the smallest."""

    def backward_tiles(self, problem: Problem, computes: Pass) -> list[tuple[int, int]]: ...

    def forward_kernel(self, spec: ForwardSpec, target: Target) -> Kernel | None:
        """`None` if the tiles do not fit."""

    def backward_kernel(self, spec: BackwardSpec, target: Target) -> Kernel | None: ...


class NoTilesFit(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "The tiles that `tuning` asks for are not possible for this call, or do not fit in shared memory."
        )


def first_that_fits[S](specs: Iterable[S], build: Callable[[S], Kernel | None]) -> tuple[S, Kernel]:
    for spec in specs:
        if kernel := build(spec):
            return spec, kernel
    raise NoTilesFit
