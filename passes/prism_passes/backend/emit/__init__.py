"""What lowerings and kernels write a function with."""
