"""Vector kernels for the CPU, each run as one IREE dispatch."""
