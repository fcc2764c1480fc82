"""Greedy, sampled and beam search over a model's next tokens."""

from .request import generate

__all__ = ["generate"]
