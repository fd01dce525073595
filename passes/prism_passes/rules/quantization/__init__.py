"""Quantised and packed tensors."""
