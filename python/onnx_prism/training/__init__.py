"""Gradients, their checker, and a training loop."""
