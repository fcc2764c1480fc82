"""Overrides for the choices that affect speed and nothing else."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Tiles:
    """How one pass is tiled. A field left at `None` is chosen for the shape.

    Rows are the tokens that stay on chip (queries in the forward pass, keys in the backward pass),
    and columns the tokens that stream past them.
    """

    rows: int | None = None
    columns: int | None = None
    stages: int | None = None  # Column tiles in flight.
    splits: int | None = None  # Blocks that share a row tile: by keys going forward, by query heads going backward.
    fused: bool | None = None  # Backward: one kernel that adds into dQ, or a kernel of its own for dQ.
    x: tuple = ()  # EXPERIMENT


@dataclasses.dataclass(frozen=True)
class Tuning:
    forward: Tiles = Tiles()
    backward: Tiles = Tiles()
