"""Finding composite operators in a graph: by the traces of our own rules, or by a formula in any spelling."""
