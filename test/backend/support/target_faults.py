"""Cases that a real target gets wrong although its file takes them, because no condition can tell them apart.

Each pattern matches whole names of `target_cases.all_cases()`. The target's file names the same faults in a comment.
"""

from prism_passes.backend.iree.devices import device_named

_VARIANT = r"(-\w+)?"
HAS_AVX512 = "avx512f" in device_named().instructions
"""OpenVINO has other kernels for it, with other faults."""

KNOWN_FAULTS = {
    "onnxruntime": {
        r"linear_attention_\w+_length_0-dynamic": "a Loop of no iterations loses the shape of its scan output",
    },
    "openvino": {
        r"trap_(MatMul|ReduceMax|ReduceMin|ReduceSum)_int(32|64)" + _VARIANT: "it reduces integers in float32",
        r"(bitshift_left_int32_overflow|(un)?pack_uint32_axis|trap_Slice_at_run_time)" + _VARIANT: "it has only int32",
        r"(reduce_(max|min)_empty_set|trap_Reduce(Max|Min)_infinite)" + _VARIANT: "an infinity comes out finite",
        r"(expm1_special_values_\w+|logcumsumexp_special_values|mod_float_edge_cases_fmod_0_float(16|32))"
        + _VARIANT: "it loses NaN or an infinity",
        r"((gru|rnn)_seq_length|(gru|lstm|simple_rnn)_with_initial_bias|lstm_with_peepholes)-dynamic": (
            "it cannot add a bias to a product with weights of dynamic shape"
        ),
        r"trap_Range_empty" + _VARIANT: "Range gives elements when its start is past its limit",
        r"top_k_same_values\w*(-dynamic)?|unique_not_sorted_single_output-dynamic": "TopK is not stable",
        r"nonmaxsuppression_iou_threshold_boundary(-constants)?": "it drops a box whose overlap equals the threshold",
        r"dynamicquantizelinear" + _VARIANT + "|qlinearmatmul_2D_uint8_float32-bfloat16" * HAS_AVX512: (
            "it rounds a tie otherwise"
        ),
        r"convtranspose_autopad_same-dynamic": "it cannot bound the padding that follows from weights of dynamic shape",
        r"dequantizepacked_empty(-dynamic)?|linear_attention_\w+_length_0(-constants)?"
        r"|gemm_linear_empty_features_\w+-(constants|dynamic)"
        r"|groupedmatmul_(transB_empty_\w+|zero_\w+)-constants": "it mishandles empty tensors",
    },
    "onnx-mlir": {
        r"trap_(MatMul_ones|Einsum)_broadcast-dynamic": "MatMul does not broadcast a dynamic batch axis",
        r"trap_Range_empty" + _VARIANT: "Range returns a negative length when its start is past its limit",
        r"nonmaxsuppression_iou_threshold_boundary" + _VARIANT: "it drops a box whose overlap equals the threshold",
        r"scan_sum" + _VARIANT: "it lacks the Scan of opset 8",
        r"scan9_\w+-dynamic": "Scan needs static sizes",
    },
}
