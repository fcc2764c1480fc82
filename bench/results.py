"""The results file. Every earlier one must still open, so a field may be added but never changed."""

from typing import TypedDict

OURS = "pallas_attn"
OUR_XLA = "pallas_attn-xla"


class Result(TypedDict, total=False):
    """One contender on one workload. It has `ms`, `skipped` or `failed`."""

    workload: str
    contender: str
    label: str  # A peer's form, or our tiles in a sweep.
    compile_seconds: float
    ms: float
    rate: float
    unit: str
    bytes: int | None
    error: float
    skipped: str
    failed: str


class Device(TypedDict):
    device: str
    platform: str
    copy_gb_per_second: int


class Run(Device):
    versions: dict[str, str]
    commit: str | None
    targets: dict[str, float | None]  # By workload.
    results: list[Result]
