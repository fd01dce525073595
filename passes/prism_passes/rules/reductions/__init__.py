"""Operators that combine or order the elements along an axis."""
