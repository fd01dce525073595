"""The public functions that take a model. The commands call the same code, and only print its reports."""
