"""A runner with planted faults: `python planted.py FAULT,... model.onnx inputs.npz outputs.npz`."""

import os
import sys
import time

import numpy as np
import onnx
import onnxruntime
from onnx import helper


def attribute(node, name, default=None):
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def without(node, name):
    kept = [each for each in node.attribute if each.name != name]
    del node.attribute[:]
    node.attribute.extend(kept)


def main(faults, model_path, inputs, outputs):
    faults, model, status = faults.split(","), onnx.load(model_path), 0
    typed = onnx.shape_inference.infer_shapes(model).graph
    tensors = {info.name: info.type.tensor_type for info in (*typed.input, *typed.value_info, *typed.output)}
    makers = {name: node.op_type for node in model.graph.node for name in node.output}
    if "old" in faults and model.opset_import[0].version > 14:
        return 1
    if "static" in faults and any(not dim.dim_value for x in typed.input for dim in x.type.tensor_type.shape.dim):
        return 1
    for node in model.graph.node:
        kind, seen = node.op_type, [tensors[name] for name in (*node.input, *node.output) if name in tensors]
        if f"no-{kind}" in faults or ("rank" in faults and any(len(each.shape.dim) > 5 for each in seen)):
            return 1
        if "int64" in faults and kind in ("Add", "Mul", "Sub") and seen[0].elem_type == onnx.TensorProto.INT64:
            return 1
        if f"crash-{kind}" in faults:
            os.abort()
        if f"hang-{kind}" in faults:
            time.sleep(1000)
        status = 3 if f"cpu-{kind}" in faults else status
        if "axis" in faults and kind == "Softmax":
            without(node, "axis")
        if "edge" in faults and kind == "Pad" and attribute(node, "mode") == b"edge":
            without(node, "mode")
        if "alpha" in faults and kind == "LeakyRelu":
            without(node, "alpha")
        if "pair" in faults and kind == "Relu" and makers.get(node.input[0]) == "Neg":
            node.op_type = "Abs"
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1

    def stored(x):
        return x.astype("f2").astype("f4") if x.dtype == "f4" and {"half", "silent-half"} & {*faults} else x

    feeds = {name: stored(x) for name, x in np.load(inputs).items()}
    results = map(stored, onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds))
    print("precision: float16\n" * ("half" in faults), end="")
    np.savez(outputs, **{info.name: y for info, y in zip(model.graph.output, results, strict=True)})
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
