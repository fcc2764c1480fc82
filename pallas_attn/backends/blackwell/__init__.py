"""Pallas Mosaic GPU kernels for the B200 and B300: TMA, tcgen05 and tensor memory."""

from pallas_attn.backends.blackwell import architecture
from pallas_attn.backends.mosaic.backend import MosaicBackend

BACKEND = MosaicBackend(architecture)
