"""The loss, its gradient and the softmax kernels, beside their peers and beside reading their input once."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np
import onnx
import torch
from benchmarks.timing import CORES, Comparison, milliseconds, session_of
from onnx import TensorProto, helper

import onnx_prism

IGNORE_INDEX = -100
LARGEST = 2048, 50257
SHAPES = LARGEST, (16384, 1000), (8, 21, 512, 512)
SHORT_ROWS = (100000, 128), (400000, 21)
ELEMENTS = {torch.float32: TensorProto.FLOAT, torch.float16: TensorProto.FLOAT16, torch.bfloat16: TensorProto.BFLOAT16}
READ, COMPILED_PEER = "one read", "torch.compile"


def one_node(kind: str, shape: Sequence[int], element: int = TensorProto.FLOAT) -> onnx.ModelProto:
    inputs = [helper.make_tensor_value_info("scores", element, ["batch", *shape[1:]])]
    if is_loss := kind.endswith("Loss"):
        inputs.append(helper.make_tensor_value_info("labels", TensorProto.INT64, ["batch", *shape[2:]]))
    attributes = {"ignore_index": IGNORE_INDEX} if is_loss else {"axis": 1}
    node = helper.make_node(kind, [info.name for info in inputs], ["result"], **attributes)
    output = helper.make_tensor_value_info("result", element, [] if is_loss else ["batch", *shape[1:]])
    graph = helper.make_graph([node], kind, inputs, [output])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


class Batch:
    """No label is ignored, since our kernels skip ignored rows and would gain from them."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> None:
        torch.manual_seed(0)
        torch.compiler.reset()
        self.scores, self.labels = torch.randn(*shape).to(dtype), torch.randint(shape[1], (shape[0], *shape[2:]))
        for tensor in self.scores, self.labels:
            torch._dynamo.mark_dynamic(tensor, 0)
        if dtype == torch.bfloat16:  # PyTorch gives NumPy only the types that NumPy has itself
            array = self.scores.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        else:
            array = self.scores.numpy()
        self.feeds = {"scores": array, "labels": self.labels.numpy()}
        self.loss = one_node("SoftmaxCrossEntropyLoss", shape, ELEMENTS[dtype])
        self.name = f"{' x '.join(map(str, shape))}, {str(dtype).removeprefix('torch.')}"
        pool, parts = ThreadPoolExecutor(CORES), np.array_split(array.reshape(-1).view(np.int32), CORES)
        self.read: Callable[[], object] = lambda: list(pool.map(np.max, parts))


def losses(rounds: int) -> Iterator[Comparison]:
    for shape in SHAPES:
        yield from _loss(Batch(shape), rounds)
    for dtype in torch.float16, torch.bfloat16:
        yield from _loss(Batch(LARGEST, dtype), rounds)


def _loss(batch: Batch, rounds: int) -> Iterator[Comparison]:
    compiled, peer = onnx_prism.compile(batch.loss), torch.compile(torch.nn.functional.cross_entropy)
    runs = {
        "ours": lambda: compiled.run(batch.feeds)[0],
        COMPILED_PEER: lambda: peer(batch.scores, batch.labels).float(),
    }
    if is_single := batch.scores.dtype == torch.float32:
        forms = {form: onnx_prism.decompose(batch.loss, loss_form=form) for form in ("gather", "onehot")}
        for name, model in {"original": batch.loss, **forms}.items():
            runs[name] = lambda session=session_of(model): session.run(None, batch.feeds)[0]  # noqa: B008
    expected = torch.nn.functional.cross_entropy(batch.scores.double(), batch.labels).item()
    for name, run in runs.items():
        np.testing.assert_allclose(float(run()), expected, rtol=1e-4 if is_single else 1e-2, err_msg=name)
    times = milliseconds(runs | {READ: batch.read}, rounds)
    yield Comparison("peers", f"loss, {batch.name}", times["ours"], COMPILED_PEER, times[COMPILED_PEER])
    yield Comparison("limit", f"loss, {batch.name}", times["ours"], READ, times[READ])
    for form in ("gather", "onehot") if is_single else ():
        yield Comparison("forms", f"`{form}`, {batch.name}", times[form], "the original node", times["original"])


def gradient(rounds: int) -> Iterator[Comparison]:
    batch = Batch(LARGEST)
    compiled = onnx_prism.compile(onnx_prism.grad(batch.loss, wrt="scores"))
    peer, leaf = torch.compile(torch.nn.functional.cross_entropy), batch.scores.detach().requires_grad_()
    torch._dynamo.mark_dynamic(leaf, 0)
    runs = {
        "ours": lambda: compiled.run(batch.feeds)[1],
        COMPILED_PEER: lambda: torch.autograd.grad(peer(leaf, batch.labels), leaf)[0],
    }
    np.testing.assert_allclose(*(np.asarray(run()[::64]) for run in runs.values()), rtol=1e-4)
    times, work = milliseconds(runs | {READ: batch.read}, rounds), f"loss and gradient, {batch.name}"
    yield Comparison("peers", work, times["ours"], COMPILED_PEER, times[COMPILED_PEER])
    yield Comparison("limit", work, times["ours"], READ, times[READ])


def softmaxes(rounds: int) -> Iterator[Comparison]:
    for shape, kind in itertools.product((LARGEST, *SHORT_ROWS), ("Softmax", "LogSoftmax")):
        feeds = {"scores": (batch := Batch(shape)).feeds["scores"]}
        compiled, session = onnx_prism.compile(model := one_node(kind, shape)), session_of(model)
        runs = {"ours": partial(compiled.run, feeds), "onnxruntime": partial(session.run, None, feeds)}
        np.testing.assert_allclose(*(run()[0][::64] for run in runs.values()), rtol=1e-4)
        times, work = milliseconds(runs | {READ: batch.read}, rounds), f"{kind}, {batch.name}"
        yield Comparison("peers", work, times["ours"], "onnxruntime", times["onnxruntime"])
        if shape == LARGEST:
            yield Comparison("limit", work, times["ours"], READ, times[READ])
