"""Every rule, on every sample of its operator that it accepts, and on harder versions of the first few."""

import json
from dataclasses import replace

import numpy as np
import pytest

from onnx_prism.io.model_files import Source
from prism_passes.analysis.propagation import analyze
from prism_passes.errors import Refusal
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.planner import Planner
from prism_passes.rewrite.rule import all_rules
from prism_passes.rewrite.target import EVERYTHING
from prism_passes.transforms.legalize import replace_node
from samples import samples_of
from support import run_reference, slow_unless
from support.opinions import as_exported, disagreement, opinions, run_anywhere

NEWEST_IN_ONNXRUNTIME = 28
FOR_STATIC_SHAPES = "rules.ranks", "rules.elementwise.broadcasting"
"""Modules whose rules need every size, to know which axes broadcast or merge."""
NEEDS_A_STATIC_SIZE = {
    "AveragePool.convolved_with_ones": "the channels, which its weights repeat",
    "AveragePool.padded_for_ceil_mode": "the image's, to know that no further pad is counted",
    "ConvGrad.conv_gradients": "the kernel's, or ONNX infers no rank",
    "ConvTranspose.conv_for_each_phase": "the kernel's, which the stride must divide",
    "ConvTranspose.with_pads_alone": "the kernel's, or ONNX infers no rank",
    "CumProd.by_doubling": "the axis's, which sets the number of rounds",
    "CumSum.by_doubling": "the axis's, which sets the number of rounds",
    "Det.product_of_pivots": "the matrices' order, which sets the number of rounds",
    "Gather.of_all_in_order": "the axis's, to know that the indices name all of it",
    "GatherND.gather_from_merged_axes": "an index's length",
    "GatherNDGrad.gather_nd_gradient": "an index's length",
    "Inverse.by_gauss_jordan": "the matrices' order, which sets the number of rounds",
    "LinearAttention.standard_linear_attention": "the width of the queries and keys",
    "LogCumSumExp.log_add_exp_by_doubling": "the axis's, which sets the number of rounds",
    "MatMul.of_expanded_batches": "a batch axis of 1",
    "MaxRoiPool.largest_of_masked_image": "all, since static shapes are its purpose",
    "ReduceProd.product_of_halves": "the axis's, which sets the number of rounds",
    "Resize.by_asymmetric_scales": "the input's, to turn sizes into scales",
    "Resize.each_element_repeated": "the input's, to turn sizes into scales",
    "RoiAlign.samples_within_the_image": "all, since static shapes are its purpose",
    "STFT.convolution_with_waves": "a frame's, and the number of parts of a number",
    "ScatterElements.masked_among_updates": "all, to bound its memory",
    "ScatterElements.masked_reduction": "all, to bound its memory",
    "ScatterElements.one_hot_product": "a row's, to know that whole rows move",
    "ScatterElements.product_among_updates": "a row's, to know that whole rows move",
    "ScatterND.into_merged_axes": "an index's length",
    "TopK.by_bitonic_merges": "the axis's, which sets the number of rounds",
    "TopK.by_counting_rivals": "the axis's or a K that is not small, to bound its memory",
    "Unique.starts_of_sorted_runs": "that of the slices that it compares",
}


def rewritten(rule, sample):
    """The sample's model after this very rule, or None if the rule refuses it."""
    source = Source.open(sample.model())
    program = source.program()
    node = program.main.body.nodes()[-1]
    if not rule.covers(node.operator.standardized):
        return None
    oldest = 14 if sample.label == "empty" else 13  # before 14, a rule's Reshape may fail on an empty tensor
    if sample.expands:
        analyze(program)
    opset = program.opsets[""] = sample.to_opset or min(max(program.opsets[""], oldest), NEWEST_IN_ONNXRUNTIME)
    try:
        plan = Planner(EVERYTHING, opset, approximate=True).follow(rule, rule.trace(Call.of_node(node), opset))
    except Refusal:
        return None
    replace_node(node, plan)
    program.is_retargeted = True
    model = source.export(program).proto
    for info, value in zip(model.graph.output, program.main.body.results, strict=True):
        tensor = program.tensor_type(value)
        model.metadata_props.add(key=info.name, value=json.dumps(tensor.shape))
    return model


def check(rule, sample):
    """Whether the rule was put to the test."""
    expected = opinions(sample) if (model := rewritten(rule, sample)) else []
    if not expected:
        return False
    try:
        actual = run_anywhere(model, sample.feeds())
    except Exception as error:
        pytest.fail(f"{sample}: the rewritten model does not run: {error}", pytrace=False)
    problems = [disagreement(actual, opinion, sample) for opinion in expected]
    if None not in problems and sample.expected and not disagreement(actual, expected[0], replace(sample, atol=1e-6)):
        # A few node tests ask for more digits near zero than onnxruntime's own Tanh and LogSoftmax have.
        problems.append(disagreement(run_reference(model, sample.feeds()), expected[0], sample))
    assert None in problems, f"{sample}: {problems[0]}"
    for array, entry in zip(actual, model.metadata_props, strict=True):
        told = json.loads(entry.value)  # the shape that the rule claims
        assert told is None or all(n in (None, m) for n, m in zip(told, array.shape, strict=True)), f"{sample}: {told}"
    return True


def harder(sample):
    first, free = (
        sample.inputs[0],
        [i for i, x in enumerate(sample.inputs) if x is not None and i not in sample.constants],
    )
    unknown = replace(sample, expected=None, rtol=max(sample.rtol, 1e-3))
    if first is None or 0 not in free:
        return
    if first.dtype == "f4":
        yield replace(unknown, inputs=[np.asarray(first * 200), *sample.inputs[1:]], label="extreme")
    if first.ndim:
        batched = [i for i in free if sample.inputs[i].shape[:1] == first.shape[:1]]
        empty = [x[:0] if i in batched else x for i, x in enumerate(sample.inputs)]
        yield replace(unknown, inputs=empty, label="empty", is_dynamic=True)
    if sample.opset >= 11 and sample.attributes.get("axis", -1) >= 0 and not sample.formula:
        negative = sample.attributes | {"axis": sample.attributes["axis"] - first.ndim}
        yield replace(unknown, attributes=negative, label="negative axis")


SLOWEST = (
    "Attention.softmax_of_scaled_products",
    "GridSample.gathered_neighbours",
    "GroupQueryAttention.attention_over_ragged_cache",
    "Resize.gathered_and_weighted",
    "SVMClassifier.votes_of_pairs",
)


@pytest.mark.parametrize(
    "rule",
    [pytest.param(rule, marks=pytest.mark.slow if str(rule) in SLOWEST else ()) for rule in all_rules()],
    ids=str,
)
@pytest.mark.parametrize("made_harder", slow_unless([1], [1, 3]))
def test_rule(rule, made_harder):
    reached, refused_when_dynamic = 0, []
    for sample in samples_of(rule.kind):
        exported = as_exported(sample)
        versions = [sample, *[exported] * (exported.constants != sample.constants), replace(exported, is_dynamic=True)]
        if rewritten(rule, exported) and not rewritten(rule, versions[-1]):
            refused_when_dynamic.append(str(sample))
        if any([check(rule, version) for version in versions]):  # noqa: C419  (every version is checked)
            reached += 1
            for version in harder(exported) if reached <= made_harder else ():
                if version.label != "empty" or is_defined_when_empty(version):
                    check(rule, version)
    assert reached, "no sample reaches this rule; add one under test/backend/samples"
    needs_sizes = str(rule) in NEEDS_A_STATIC_SIZE or rule.binding.function.__module__.endswith(FOR_STATIC_SHAPES)
    assert bool(refused_when_dynamic) == needs_sizes, refused_when_dynamic


def is_defined_when_empty(sample):
    """Emptying a first axis makes many calls invalid, which shows in the reference evaluator's failing on them."""
    try:
        if sample.formula:
            return bool(opinions(sample))
        return bool(run_reference(sample.model(), sample.feeds()))
    except Exception:
        return False
