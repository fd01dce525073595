"""From the dialect to a module."""
