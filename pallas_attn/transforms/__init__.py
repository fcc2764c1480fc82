"""How a call behaves under `grad`, `vmap` and lowering."""
