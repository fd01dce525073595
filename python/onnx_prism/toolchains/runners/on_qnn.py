"""Qualcomm's NPU, through onnxruntime's QNN provider. On x86-64 it is simulated."""

from typing import Any

import onnxruntime
import onnxruntime_qnn

PRECISION = "float16"
_PROVIDER = "QNNExecutionProvider"
_SNAPDRAGON_8_GEN_3 = {"soc_model": "57", "htp_arch": "75"}  # with the default chip no float model builds


def run(model: str, feeds: dict[str, Any], outputs: list[str]) -> tuple[list[Any], bool]:
    onnxruntime.register_execution_provider_library(_PROVIDER, onnxruntime_qnn.get_library_path())
    try:
        session, is_on_npu = _session(model, may_fall_back=False), True
    except Exception:
        session, is_on_npu = _session(model, may_fall_back=True), False
    results = session.run(outputs, feeds)
    print("all is on the NPU" if is_on_npu else "the QNN provider does not take it")
    return results, is_on_npu


def _session(model: str, *, may_fall_back: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(not may_fall_back)))
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == _PROVIDER]
    settings = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), **_SNAPDRAGON_8_GEN_3}
    options.add_provider_for_devices(devices, settings)
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)
