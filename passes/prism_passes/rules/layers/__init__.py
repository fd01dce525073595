"""Layers of neural networks, other than the spatial ones."""
