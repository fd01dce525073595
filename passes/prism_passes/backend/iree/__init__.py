"""Driving IREE's compiler: what it compiles for, and the way from lowered text to a module."""
