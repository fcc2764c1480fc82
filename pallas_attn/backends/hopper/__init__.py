"""Pallas Mosaic GPU kernels for the H100 and H200: TMA, wgmma and warp specialisation."""

from pallas_attn.backends.hopper import architecture
from pallas_attn.backends.mosaic.backend import MosaicBackend

BACKEND = MosaicBackend(architecture)
