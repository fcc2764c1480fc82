"""Masks and biases that are given as functions: what runs outside the passes, and what runs on each tile."""
