"""The device that a call is compiled for."""

import dataclasses

from jax.extend import backend


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str
    name: str
    capability: tuple[int, ...] = ()  # Of an NVIDIA GPU; empty for any other device.
    cores: int = 1

    @property
    def shared_memory(self) -> int:
        """The bytes that one block may use, from the table of compute capabilities in CUDA's programming guide."""
        if self.capability in ((8, 0), (8, 7)):
            return 163 * 1024
        return (227 if self.capability[0] in (9, 10, 11) else 99) * 1024

    @staticmethod
    def of(platform: str | None = None) -> "Target":
        """What lowering for `platform` aims at, or the default device.

        Like Mosaic GPU, this reads the card off the default device and assumes an H100 where there is none.
        While a pass is lowered, the default device is one of the program's.
        """
        device = backend.get_default_device()
        capability = str(getattr(device, "compute_capability", ""))
        if "." in capability and platform in (None, "cuda"):
            return Target("cuda", device.device_kind, tuple(map(int, capability.split("."))), device.core_count)
        if platform == "cuda":
            return Target("cuda", "NVIDIA H100", (9, 0), 132)
        return Target(platform or device.platform, platform or device.device_kind)
