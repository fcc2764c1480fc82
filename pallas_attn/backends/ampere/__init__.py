"""Pallas Mosaic GPU kernels on mma, for Ampere and Ada cards and for newer ones that have no kernels of their own."""

from pallas_attn.backends.ampere import architecture
from pallas_attn.backends.mosaic.backend import MosaicBackend

BACKEND = MosaicBackend(architecture)
