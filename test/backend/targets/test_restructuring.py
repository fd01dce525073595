"""Rewrites of more than one node: ranks, types, control flow, masks, and parts of a model."""

import json
import math

import numpy as np
import onnx
import pytest

import onnx_prism
from support import MODELS, assert_same_outputs, operators_in, parse, run_named, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
INT32_ONLY = """operators = ["Cast", "Constant"]
[[accept]]
operators = ["Add", "Mul", "Sub", "Less", "Where"]
types = ["float32", "int32"]
[[accept]]
operators = ["Gather"]
types = { data = ["float32", "int32"], indices = "int32" }
"""


@pytest.fixture
def target(tmp_path):
    def write(text):
        (path := tmp_path / "chip.toml").write_text(text)
        return path

    return write


def tensors_of(model):
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    return {info.name: info.type.tensor_type for info in (*graph.input, *graph.value_info, *graph.output)}


def up_to_rank(rank):
    entries = (
        f'[[refuse]]\noperators = "*"\nranks = {{ {side}0 = "{rank + 1}.." }}\nwhy = "rank"'
        for side in ("input", "output")
    )
    return 'extends = "core"\n' + "\n".join(entries)


@pytest.mark.parametrize("rank", [4, 5])
@pytest.mark.parametrize(
    "nodes",
    [
        "b = Transpose<perm = [0, 1, 3, 2, 4, 5]>(a)",
        "b = Transpose<perm = [5, 3, 1, 4, 2, 0]>(a)",
        "c = ReduceMax(a, axes)  d = Sub(a, c)  e = Softmax<axis = 3>(d)  b = Concat<axis = 2>(e, a)",
        "c = SpaceToDepth<blocksize = 2>(x)  b = DepthToSpace<blocksize = 2>(c)",
    ],
)
def test_no_value_has_more_axes_than_the_target(target, rank, nodes):
    model = parse(f"""g (float[2, 8, 8, 6] x) => (float[?, 3] y)
        <int64[6] split = {{2, 2, 4, 2, 8, 3}}, int64[2] axes = {{1, 4}}, int64[2] rows = {{-1, 3}}>
        {{ a = Reshape(x, split)  {nodes}  y = Reshape(b, rows) }}""")
    model = onnx_prism.decompose(model, ops=[], outputs=["y"])
    result = onnx_prism.decompose(model, target=target(up_to_rank(rank)), verify=True)
    assert max(len(tensor.shape.dim) for tensor in tensors_of(result).values()) <= rank


def test_an_output_of_too_many_axes_is_refused_by_check_too(target):
    model = parse("g (float[2, 4] x) => (y) <int64[6] s = {1, 2, 1, 2, 1, 2}> { [wide] y = Reshape(x, s) }")
    assert not onnx_prism.check(model, target=target(up_to_rank(5))).reachable
    with pytest.raises(onnx_prism.Error, match=r"'wide'.*rank"):
        onnx_prism.decompose(model, target=target(up_to_rank(5)))


def test_a_volume_is_convolved_as_images_for_rknn():
    model = parse(
        "g (float[1, 2, 4, 5, 5] x, float[3, 2, 2, 3, 3] w) => (y) { y = Conv<pads = [1, 1, 1, 0, 1, 1]>(x, w) }"
    )
    result = onnx_prism.decompose(
        model, target="rknn", input_values={"w": np.linspace(-1, 1, 108).reshape(3, 2, 2, 3, 3)}, verify=True
    )
    tensors = tensors_of(result)
    assert {len(tensors[node.input[0]].shape.dim) for node in result.graph.node if node.op_type == "Conv"} == {4}
    assert max(len(tensor.shape.dim) for tensor in tensors.values()) == 5


LOOK_UP = """g (int64[4] i) => (float[4] y) <float[5] table = {1, 2, 3, 4, 5}, int64 one = {1}, int64 two = {2}>
    { a = Add(i, two)  b = Sub(a, one)  y = Gather(table, b) }"""


def test_integers_that_index_are_narrowed_exactly_with_one_cast(target):
    result = onnx_prism.decompose(
        parse(LOOK_UP), target=target(INT32_ONLY), verify=True, inputs={"i": np.array([-6, 0, 3, -1])}
    )
    assert [node.op_type for node in result.graph.node].count("Cast") == 1


def test_integers_of_unknown_range_are_narrowed_only_on_request(target):
    model = parse("g (int64[4] a, int64[4] b) => (int64[4] y) { c = Add(a, b)  y = Mul(c, b) }")
    with pytest.raises(onnx_prism.Error, match=r"computes int64 in int32.*--approximate"):
        onnx_prism.decompose(model, target=target(INT32_ONLY))
    result = onnx_prism.decompose(model, target=target(INT32_ONLY), approximate=True)
    assert [node.op_type for node in result.graph.node].count("Cast") == 3
    assert run_named(result, a=np.arange(4), b=np.full(4, -3))["y"].tolist() == [9, 6, 3, 0]


@pytest.mark.parametrize(("factor", "is_exact"), [(2**23, True), (2**24, False)])
def test_a_product_is_narrowed_only_if_it_cannot_overflow(target, factor, is_exact):
    model = parse(f"g (uint8[4] x) => (int64[4] y) <int64 k = {{{factor}}}> {{ a = Cast<to = 7>(x)  y = Mul(a, k) }}")
    assert onnx_prism.check(model, target=target(INT32_ONLY)).reachable == is_exact


def test_doubles_are_narrowed_only_on_request(target):
    model = parse("g (double[4] x) => (double[4] y) { a = Add(x, x)  y = Mul(a, x) }")
    assert not onnx_prism.check(model, target=target(INT32_ONLY)).reachable
    result = onnx_prism.decompose(
        model, target=target(INT32_ONLY), approximate=True, verify=True, rtol=1e-6, inputs={"x": np.arange(4.0) / 3}
    )
    assert [node.op_type for node in result.graph.node] == ["Cast", "Add", "Mul", "Cast"]


BODY = "(int64 i, bool c, float[2] s) => (bool d, float[2] t, float[2] r)"
CONTROL_FLOW = {
    "three turns": f"""(float[2] x) => (y, all) <int64 n = {{3}}> {{ y, all = Loop(n, "", x) <body = b {BODY}
        {{ d = Identity(c)  f = Cast<to = 1>(i)  t = Add(s, f)  r = Mul(t, x) }}> }}""",
    "while": f"""(float[2] x) => (y, all) <int64 n = {{2}}, bool go = {{1}}> {{ y, all = Loop("", go, x)
        <body = b {BODY} {{ d = Less(i, n)  t = Mul(s, x)  r = Identity(s) }}> }}""",
    "scan": """(float[2] x, float[2, 3] rows) => (y, all) { y, all = Scan(x, rows) <num_scan_inputs = 1,
        scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [1], scan_output_directions = [1],
        body = b (float[2] s, float[2] row) => (t, r) { t = Mul(s, row)  r = Add(s, row) }> }""",
    "if": """(bool c, float[2] x) => (float[2] y) { y = If(c) <then_branch = a () => (float[2] p) { p = Log(x) },
        else_branch = b () => (float[2] q) { q = Add(x, x) }> }""",
    "if in a loop": f"""(float[2] x) => (y, all) <int64 n = {{3}}, int64 one = {{1}}> {{ y, all = Loop(n, "", x)
        <body = b {BODY} {{ d = Identity(c)  first = Less(i, one)  r = Identity(s)  t = If(first)
        <then_branch = u () => (float[2] p) {{ p = Neg(s) }},
        else_branch = v () => (float[2] q) {{ q = Add(s, x) }}> }}> }}""",
}


@pytest.mark.parametrize("chip", ["qnn", "rknn"])
@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_control_flow_becomes_straight(name, chip):
    result = onnx_prism.decompose(
        parse(f"g {CONTROL_FLOW[name]}"), target=chip, ops=["If", "Loop", "Scan"], verify=True
    )
    assert operators_in(result).isdisjoint(["If", "Loop", "Scan"])


def test_a_loop_of_unknown_length_names_the_remedy():
    model = parse("g " + CONTROL_FLOW["three turns"].replace(") => (y, all) <int64 n = {3}>", ", int64 n) => (y, all)"))
    with pytest.raises(onnx_prism.Error, match="--input-value"):
        onnx_prism.decompose(model, target="rknn")
    assert "Loop" not in operators_in(onnx_prism.decompose(model, target="rknn", input_values={"n": 2}, verify=True))


BY_RATE = parse("""g (float[b, n] x, int64 rate) => (float[b, 1] y)
    <int64 high = {16000}, float[4, 1] wide = {1, 2, 3, 4}, float[2, 1] narrow = {5, 6}> {
    is_high = Equal(rate, high)
    y = If(is_high) <then_branch = a () => (p) { p = MatMul(x, wide) },
        else_branch = b () => (q) { q = MatMul(x, narrow) }>
}""")


def test_a_branch_that_the_size_rules_out_still_fails_if_it_is_asked_for():
    x, shapes = np.ones((3, 4), "f4"), {"x": (None, 4)}
    plain = onnx_prism.decompose(BY_RATE, input_shapes=shapes, verify=True)
    assert "If" not in operators_in(plain) and plain.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "b"
    for run in lambda feeds: run_onnxruntime(plain, feeds), onnx_prism.compile(BY_RATE, input_shapes=shapes).run:
        assert run({"x": x, "rate": np.array(16000)})[0].tolist() == [[10]] * 3
        with pytest.raises(Exception, match=r"(?i)ind(ex|ices)"):
            run({"x": x, "rate": np.array(8000)})


def test_a_fixed_value_is_no_input_any_more(prism):
    onnx.save(BY_RATE, "m.onnx")
    part = "--input-value", "rate=8000", "--input-shape", "x=?x2"
    assert prism("decompose", "m.onnx", "-o", "out.onnx", *part, "--verify").status == 0
    result = onnx.load("out.onnx")
    assert [info.name for info in result.graph.input] == ["x"] and "If" not in operators_in(result)
    assert prism("verify", "m.onnx", "out.onnx", *part).status == 0
    assert onnx_prism.compile(BY_RATE, input_values={"rate": 8000}).input_names == ["x"]
    for wrong in "rate=0.5", "rate=high", "rate=[1,2]", "rat=1":
        assert prism("decompose", "m.onnx", "-o", "out.onnx", "--input-value", wrong).status == 2


PLACES = "m = Greater(x, zero)  n = NonZero(m)  at = Transpose<perm = [1, 0]>(n)  v = GatherND(x, at)"
MASKED = {
    "as the older exporter": f"""{PLACES}  w = Mul(v, two)  s = Shape(x)  e = Expand(m, s)  n2 = NonZero(e)
        at2 = Transpose<perm = [1, 0]>(n2)  f = Reshape(w, all)  count = Shape<end = 1>(at2)
        u = Slice(f, front, count, front)  y = ScatterND(x, at2, u)""",
    "as the newer one": f"""{PLACES}  w = Log(v)  f = Reshape(m, all)  c = Cast<to = 7>(f)  count = ReduceSum(c)
        e = Expand(w, count)  u = Reshape(e, all)  y = ScatterND(x, at, u)""",
    "filled": f"{PLACES}  count = Shape(v)  u = Expand(two, count)  y = ScatterND(x, at, u)",
    "rows": """first = Gather<axis = 1>(x, nought)  m = Greater(first, zero)  n = NonZero(m)
        at = Transpose<perm = [1, 0]>(n)  v = GatherND(x, at)  u = Mul(v, row)  y = ScatterND(x, at, u)""",
    "summed": f"{PLACES}  w = Sqrt(v)  y = ReduceSum<keepdims = 0>(w)",
}


def masked(nodes):
    constants = (
        "float zero = {0}, float two = {2}, float[4] row = {1, 2, 3, 4}, int64[1] all = {-1}, int64[1] front = {0}"
    )
    return parse(f"g (float[3, 4] x) => (y) <{constants}, int64 nought = {{0}}> {{ {nodes} }}")


@pytest.mark.parametrize("name", MASKED)
def test_indexing_by_a_mask_becomes_where(name):
    kinds = operators_in(onnx_prism.decompose(masked(MASKED[name]), target="qnn", verify=True))
    assert "Where" in kinds and kinds.isdisjoint(["NonZero", "GatherND", "ScatterND"])


@pytest.mark.parametrize(
    "nodes",
    [
        f"{PLACES}  u = Softmax(v)  y = ScatterND(x, at, u)",
        f"{PLACES}  other = Less(x, two)  n2 = NonZero(other)  at2 = Transpose(n2)  y = ScatterND(x, at2, v)",
        f"{PLACES}  first = Constant<value_ints = [1]>()  u = Slice(v, front, first)  y = ReduceSum(u)",
        f"{PLACES}  count = Shape(v)  half = Div(count, all)  u = Slice(v, front, half)  y = ReduceSum(u)",
    ],
)
def test_what_only_looks_like_it_is_refused(nodes):
    with pytest.raises(onnx_prism.Error, match="known only at run time"):
        onnx_prism.decompose(masked(nodes), target="qnn")


def test_many_of_the_best_are_found_without_comparing_all_pairs():
    model = parse("g (float[1, 8400] x) => (v, i) <int64[1] k = {300}> { v, i = TopK(x, k) }")
    result, x = (
        onnx_prism.decompose(model, ops=["TopK"]),
        np.random.default_rng(0).integers(0, 999, (1, 8400)).astype("f4"),
    )
    assert max(math.prod(dim.dim_value for dim in each.shape.dim) for each in tensors_of(result).values()) < 2 * 8400
    assert_same_outputs(run_onnxruntime(result, {"x": x}), run_onnxruntime(model, {"x": x}), rtol=0)


def test_the_remedy_for_nms_leaves_it_to_the_host(prism):
    model, options = MODELS / "edge" / "yolo_nms.onnx", ("-o", "out.onnx", "--target", "qnn", "--verify")
    remedy = prism("decompose", model, *options).said.splitlines()[0].rpartition("as with ")[2].split()
    assert prism("decompose", model, *options, *remedy).status == 0
    result = onnx.load("out.onnx")
    assert [info.name for info in result.graph.output] == remedy[1].split(
        ","
    ) and "NonMaxSuppression" not in operators_in(result)
    onnx.checker.check_model(result, full_check=True)


def test_outputs_drop_the_inputs_that_they_do_not_need():
    result = onnx_prism.decompose(MODELS / "mlp_dynamo.onnx", outputs=["linear_1"], verify=True)
    assert [info.name for info in result.graph.input] == ["x"]
    assert onnx_prism.compile(MODELS / "mlp_dynamo.onnx", outputs=["linear_1"], verify=True).output_names == [
        "linear_1"
    ]
    with pytest.raises(onnx_prism.Error, match="did you mean 'linear_1'"):
        onnx_prism.check(MODELS / "mlp_dynamo.onnx", target="core", outputs=["linear1"])


def test_partial_rewrites_the_rest_and_lists_what_stays(prism, target):
    onnx.save(parse("g (float[2] x) => (float[2] y) { a = Sub(x, x)  b = Neg(a)  [stuck] y = Sin(b) }", 13), "m.onnx")
    options = "decompose", "m.onnx", "-o", "out.onnx", "--target", target(f'opsets = "18.."\n{INT32_ONLY}'), "--verify"
    assert prism(*options).status == 1
    finished = prism(*options, "--partial", "--json")
    assert finished.status == 0 and "node 'stuck' (Sin)" in json.loads(finished.printed)["remaining"][0]
    assert operators_in(onnx.load("out.onnx")) == {"Constant", "Mul", "Sin", "Sub"}


GELU = """g (float[4] x) => (float[4] y) <float h = {0.5}, float one = {1}, float root = {1.4142135}>
    { d = Div(x, root)  e = Erf(d)  a = Add(e, one)  m = Mul(h, x)  y = Mul(m, a) }"""


@pytest.mark.parametrize(
    "model",
    [parse(GELU), parse("g (float[4] x) => (float[4] y) { y = Gelu(x) }", 20)],
    ids=["spelled", "whole"],
)
def test_gelu_is_spelled_as_rknn_fuses_it(model):
    result = onnx_prism.decompose(model, target="rknn", verify=True)
    *_, product, halved = [node for node in result.graph.node if node.op_type != "Constant"]
    assert product.input[0] == "x" and halved.input[0] == product.output[0]
    assert (fit := onnx_prism.check(result, target="rknn")).supported and not fit.fallbacks


def test_a_fallback_is_avoided_where_a_route_stays_on_the_chip(target):
    path = target('operators = "*"\n[[fallback]]\noperators = ["Erf", "Softsign"]\nwhy = "no kernel"')
    model = parse("g (float[4] x) => (float[4] y) { a = Softsign(x)  y = Erf(a) }")
    assert onnx_prism.check(model, target=path).fallbacks == {"Erf": 1}
    assert operators_in(onnx_prism.decompose(model, target=path, verify=True)) == {
        "Abs",
        "Add",
        "Constant",
        "Div",
        "Erf",
    }
    assert not onnx_prism.check(model, target=path, approximate=True).fallbacks


def test_a_zipmap_gives_way_to_its_scores():
    model = parse("""g (float[n, 2] x) => (int64[n] label, seq(map(int64, float)) odds) {
        label, scores = ai.onnx.ml.LinearClassifier<classlabels_ints = [7, 3], coefficients = [1.0, 2.0, -1.0, 0.5],
            intercepts = [0.0, 1.0], post_transform = "SOFTMAX">(x)
        odds = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 3]>(scores) }""")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    with pytest.warns(UserWarning, match="'odds' is now a matrix"):
        result = onnx_prism.decompose(model, target="core", verify=True)
    x = np.array([[1, 0], [0, -1]], "f4")
    expected = [[row[7], row[3]] for row in run_named(model, x=x)["odds"]]
    for odds in run_named(result, x=x)["odds"], onnx_prism.compile(model, verify=True).run({"x": x})[1]:
        np.testing.assert_allclose(odds, expected, rtol=1e-5)
