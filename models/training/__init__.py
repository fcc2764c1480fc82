"""Losses, and a loop that lowers them. A batch is a dict of the model's arguments."""

from .loop import adamw, make_step, train
from .losses import loss

__all__ = ["adamw", "loss", "make_step", "train"]
