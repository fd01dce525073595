"""The ways to compute a loss."""

import onnx_prism
from support.graphs import BFLOAT16, NLL, SCE, operators_in
from support.running import compiled, run_onnxruntime, run_reference
from support.runtimes import run_on

FORMS = ("onehot", "gather")


def run_route(route, model, feeds):
    """Run a model by one of the ways to compute its loss: a decomposed form, "compiled", or "onnx-mlir FORM"."""
    if route.startswith("onnx-mlir"):
        target, form = route.split()
        return run_on(target, onnx_prism.decompose(model, target=target, loss_form=form), feeds)[0]
    if route == "compiled":
        return compiled(model).run(feeds)
    decomposed = onnx_prism.decompose(model, loss_form=route)
    assert not {SCE, NLL} & operators_in(decomposed)
    has_bfloat16 = any(x.dtype == BFLOAT16 for x in feeds.values())  # onnxruntime's Python interface lacks it
    return (run_reference if has_bfloat16 else run_onnxruntime)(decomposed, feeds)
