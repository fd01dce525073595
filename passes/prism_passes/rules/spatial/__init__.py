"""Operators on images and volumes."""
