"""Where a compiled module spends its time."""
