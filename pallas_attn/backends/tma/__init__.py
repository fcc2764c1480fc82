"""What warp-specialised kernels share: a producer that loads by TMA, its pipelines, and stores by TMA."""
