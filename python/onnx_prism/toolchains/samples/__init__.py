"""Ordinary calls of each operator, as the newest opset writes them."""
