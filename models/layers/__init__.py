"""The layers that every architecture is made of."""
