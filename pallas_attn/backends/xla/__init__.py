"""The blockwise algorithm in plain JAX: one tile at a time, read from where it lies, with hidden tiles skipped."""

from pallas_attn.backends.xla.blockwise import backward, forward

__all__ = ["backward", "forward"]
