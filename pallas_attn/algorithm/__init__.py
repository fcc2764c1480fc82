"""The arithmetic of attention on one tile. It runs both inside kernels and in the `xla` back end."""
