"""The shipped runners. They run in the toolchain's own environment, and so import nothing of onnx-prism.

Each `on_NAME.py` has `run(model, feeds, outputs)`, which takes a path, the inputs by name and the names of the outputs.
It returns their values and whether all ran on the target, or raises. `PRECISION` is what it computes floats in.
"""
