"""Targets: what a compiler, runtime or chip takes, read from TOML files."""
