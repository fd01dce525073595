"""Products and determinants of matrices."""
