"""From a trace to ONNX, through PyTorch's exporter. The parameters and buffers are the last inputs of the result."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast

import onnx_ir as ir
import torch
from onnx import ModelProto
from onnx_ir.passes import common as passes
from onnxscript import opset18 as op
from onnxscript import optimizer
from torch.export import ExportedProgram

from onnx_prism.torch.capture import STOP, as_model_error, recurrences_of_any_length
from onnx_prism.torch.pure import Pure
from prism_passes.autodiff.origins import SCOPES
from prism_passes.dialect.annotations import PADDING_IDX, PREFIX, SCALE_GRAD_BY_FREQ, STOP_GRADIENT, UPDATED
from prism_passes.errors import UsageError

aten = torch.ops.aten
EXPORTER_OPSET = 18
_OPAQUE_DOMAIN = "onnx_prism"


def translate(pure: Pure, program: ExportedProgram, output_names: Sequence[str] | None) -> ModelProto:
    names = pure.output_names if output_names is None else list(output_names)
    if len(set(names)) != len(pure.output_names) or len(names) != len(pure.output_names):
        raise UsageError(f"output_names needs a name of its own for each of: {', '.join(pure.output_names)}")
    table = {aten.embedding.default: _embedding, aten.nll_loss_nd.default: _likelihood_loss, STOP: _stop_gradient}
    with as_model_error(pure, "export"), recurrences_of_any_length(), _quiet_registry():
        # Its optimiser is off: it would fold weights, and take an epsilon of 1e-12 for zero.
        model = torch.onnx.export(
            program, opset_version=EXPORTER_OPSET, custom_translation_table=table, optimize=False, verbose=False
        ).model
    _drop_unchanged_buffers(model.graph, pure)
    updated = [output.meta["buffer"] + UPDATED for output in model.graph.outputs[len(names) :]]
    _simplify(model)
    _name_axes(model.graph, pure)
    _name_values(model.graph, [*pure.inputs, *names, *updated], list(pure.state))
    return cast(ModelProto, ir.to_proto(model))


@contextmanager
def _quiet_registry() -> Iterator[None]:
    """It warns on every export that torchvision is missing, and that our translations have no ONNX signature."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _embedding(
    table: ir.Value, ids: ir.Value, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> ir.Value:
    rows = op.Gather(table, ids)
    if padding_idx >= 0:  # PyTorch has already counted a negative one from the end
        rows.producer().metadata_props[PADDING_IDX] = str(padding_idx)
    if scale_grad_by_freq:
        rows.producer().metadata_props[SCALE_GRAD_BY_FREQ] = "1"
    return rows


def _likelihood_loss(
    log_prob: ir.Value, labels: ir.Value, weight: ir.Value | None = None, reduction: int = 1, ignore_index: int = -100
) -> ir.Value:
    """The exporter's own takes it apart above rank 2."""
    kind = ("none", "mean", "sum")[reduction]
    return op.NegativeLogLikelihoodLoss(log_prob, labels, weight, reduction=kind, ignore_index=ignore_index)


def _stop_gradient(x: ir.Value) -> ir.Value:
    stopped = op.Identity(x)
    stopped.producer().metadata_props[STOP_GRADIENT] = "1"
    return stopped


def _drop_unchanged_buffers(graph: ir.Graph, pure: Pure) -> None:
    count = len(pure.output_names)
    old_values = graph.inputs[len(graph.inputs) - len(pure.buffer_names) :]
    triples = list(zip(pure.buffer_names, old_values, graph.outputs[count:], strict=True))
    for _ in triples:
        graph.outputs.pop()
    for name, old, new in triples:
        source = new
        while (producer := source.producer()) and producer.op_type == "Identity":
            source = producer.inputs[0]
        if source is not old:
            new.meta["buffer"] = name
            graph.outputs.append(new)


def _simplify(model: ir.Model) -> None:
    passes.InlinePass()(model)
    stops = [node for node in model.graph.all_nodes() if STOP_GRADIENT in node.metadata_props]
    for node in stops:  # so that nothing looks through them
        node.domain = _OPAQUE_DOMAIN
    model.opset_imports[_OPAQUE_DOMAIN] = 1
    optimizer.fold_constants(model, onnx_shape_inference=True)
    for node in [node for node in model.graph.all_nodes() if node.op_type == "Dropout"]:
        _spell_out_dropout(node)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    passes.IdentityEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    for node in stops:
        node.domain = ""
    passes.RemoveUnusedOpsetsPass()(model)
    passes.OutputFixPass()(model)
    for graph in model.graphs():
        _constants_as_nodes(graph)
        graph.metadata_props.clear()
    for node in model.graph.all_nodes():
        scopes = node.metadata_props.get(SCOPES)
        for holder in (node, *node.outputs):  # the exporter's notes hold paths of the user's machine
            for key in [key for key in holder.metadata_props if not key.startswith(PREFIX)]:
                del holder.metadata_props[key]
        if scopes and any(x is not None and x.is_graph_input() for x in node.inputs):  # a tied weight's other layers
            node.metadata_props[SCOPES] = re.sub(r"'module(\.|(?='))", "'", scopes)


def _spell_out_dropout(node: ir.Node) -> None:
    """Folding leaves only those in training mode, which onnxruntime's optimiser would remove all the same."""
    x, ratio, tape = node.inputs[0], float(ir.convenience.get_const_tensor(node.inputs[1]).numpy()), ir.tape.Tape()

    def number(value: float, like: ir.Value) -> ir.Value:
        return tape.op("CastLike", [tape.op("Constant", [], {"value": ir.tensor(value, ir.DataType.DOUBLE)}), like])

    noise = tape.op("RandomUniformLike", [x], {"dtype": int(ir.DataType.FLOAT)})
    kept = tape.op("GreaterOrEqual", [noise, number(ratio, noise)])
    scaled = tape.op("Mul", [x, number(1 / (1 - ratio) if ratio < 1 else 0.0, x)])
    results = [tape.op("Where", [kept, scaled, number(0.0, x)]), kept][: len(node.outputs)]
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, node.outputs, results)


def _constants_as_nodes(graph: ir.Graph) -> None:
    """So that every initializer is a parameter or a buffer."""
    for name in list(graph.initializers):
        old = graph.initializers[name]
        node = ir.node("Constant", [], {"value": old.const_value})
        if len(graph):
            graph.insert_before(graph[0], node)
        else:
            graph.append(node)
        old.replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)
        del graph.initializers[name]
        node.outputs[0].name = name


def _values_in(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)]


def _name_axes(graph: ir.Graph, pure: Pure) -> None:
    labels: Mapping[str, str] = {
        str(value.shape[axis]): label
        for name, value in zip(pure.inputs, graph.inputs, strict=False)
        for axis, label in pure.axis_names.get(name, {}).items()
    }

    def labelled(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int) or size.value is None:
            return size if isinstance(size, int) else None
        return labels.get(size.value) or re.sub(r"\w+", lambda word: labels.get(word[0], word[0]), size.value)

    for value in _values_in(graph):
        value.metadata_props.clear()
        if value.shape is not None:
            value.shape = ir.Shape(map(labelled, value.shape))


def _name_values(graph: ir.Graph, port_names: Sequence[str], state_names: Sequence[str]) -> None:
    """Where names collide, the module's own come first, and then those of the inputs and outputs."""
    count, taken, named = len(graph.inputs) - len(state_names), set[str](), set[ir.Value]()
    wishes = [
        *zip(graph.inputs[count:], state_names, strict=True),
        *zip([*graph.inputs[:count], *graph.outputs], port_names, strict=True),
        *((value, value.name) for value in _values_in(graph)),
    ]
    for value, name in wishes:
        if name and value not in named:
            while name in taken:
                name += "_"
            value.name = name
            taken.add(name)
            named.add(value)
