"""Gradients, attached losses and optimizers."""
