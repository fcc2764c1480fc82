"""Overrides for the choices that affect speed and nothing else."""

import dataclasses
from collections.abc import Iterable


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
    sum_by_matmul: bool | None = None  # Forward, on Hopper: add up each row's weights on the tensor cores.
    bundle: int | None = None  # On Hopper: at most so many rows of the batch share each load of a dense bias.
    bias_pass: bool | None = None  # Backward, on Hopper: a kernel of its own for the gradient of a dense bias.

    def __post_init__(self) -> None:
        for name in ("rows", "columns", "stages", "splits", "bundle"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value > 0):
                raise ValueError(f"{name} must be a positive integer or None, got {value!r}.")

    def override(self, choices: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
        return list(dict.fromkeys((self.rows or rows, self.columns or columns) for rows, columns in choices))


@dataclasses.dataclass(frozen=True)
class Tuning:
    forward: Tiles = Tiles()
    backward: Tiles = Tiles()
