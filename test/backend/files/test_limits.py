"""What passes a limit is refused at once and in little memory, and what does not takes linear work."""

import cProfile
import subprocess
import sys

import numpy as np
import pytest
from onnx import helper

import onnx_prism
from onnx_prism.io.model_files import Source
from prism_passes import limits
from prism_passes.analysis.propagation import analyze
from support import (
    assert_same_outputs,
    declare,
    model_of,
    operators_in,
    parse,
    run_onnxruntime,
)
from support.text import read_text, text_of, through_text

DEEP = 50_000
CAPPED = """
import resource, sys
from onnx_prism.cli.main import main
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for path in sys.argv[1:]:
    print(main(["decompose", path, "-o", path + ".onnx", "--ops", "LSTM,Loop,Relu"]), flush=True)
"""


def function(body, result="tensor<f32>", before=""):
    signature = f"@main_graph(%x: tensor<f32>, %c: tensor<i1>) -> {result}"
    return f"{before}\nfunc.func {signature} {{\n{body}\nreturn %y : {result}\n}}"


def with_attribute(value, before=""):
    return function(f'%y = "onnx.Relu"(%x) {{__a = {value}}} : (tensor<f32>) -> tensor<f32>', before=before)


def nested_ifs(depth):
    body = '%y = "onnx.Relu"(%x) : (tensor<f32>) -> tensor<f32>'
    for _ in range(depth):
        branches = f"{{\n{body}\nonnx.Yield %y : tensor<f32> }}, {{ onnx.Yield %x : tensor<f32> }}"
        body = f'%y = "onnx.If"(%c) ({branches}) : (tensor<i1>) -> tensor<f32>'
    return function(body)


def nested_sequences(depth):
    result = "!onnx.Seq<" * depth + "tensor<f32>" + ">" * depth
    return function(f'%y = "onnx.Relu"(%x) : (tensor<f32>) -> {result}', result)


def aliases(count, uses):
    return "#a0 = [1]\n" + "".join(f"#a{n + 1} = [{', '.join([f'#a{n}'] * uses)}]\n" for n in range(count))


def nested_functions(depth, calls):
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    bodies = ["y = Relu(x)"]
    bodies += [f"y = local.f{n}(x)" if calls == 1 else f"h = local.f{n}(x) y = local.f{n}(h)" for n in range(depth)]
    functions = "".join(f"{header} f{n} (x) => (y) {{ {body} }}" for n, body in enumerate(bodies))
    return parse(f"g (float[2] x) => (float[2] y) {{ y = local.f{depth}(x) }} {functions}")


def lstm(steps):
    return parse(f"""g (float[{steps},1,2] x, float[1,8,2] w, float[1,8,2] r) => (float[{steps},1,1,2] y) {{
        y = LSTM<hidden_size = 2>(x, w, r)
    }}""")


def splat(count, value="1.0", element="f32"):
    tensor = f"tensor<{count}x{element}>"
    return function(f"%y = onnx.Constant dense<{value}> : {tensor}", tensor)


def test_what_passes_a_limit_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    cases = [
        (with_attribute("[" * DEEP + "]" * DEEP), "brackets nest deeper"),
        (with_attribute("[affine_set<(d) : (d >= 0)>, " * DEEP), "brackets nest deeper"),
        (with_attribute(f"#a{DEEP}", aliases(DEEP, 1)), "brackets nest deeper"),
        (with_attribute("#a40", aliases(40, 2)), "aliases stand for more"),
        (with_attribute(f"affine_map<(d) -> ({'- ' * DEEP}d)>"), "affine map is longer"),
        (nested_ifs(limits.DEEPEST_SUBGRAPH + 1), "subgraphs nest deeper"),
        (nested_sequences(60), "a type nests deeper"),
        (splat("100000x100000"), "limit of 2 GB"),
        (splat("4294967296x4294967296"), "limit of 2 GB"),
        (splat(2**24, '"word"', "!onnx.String"), "splats pass the limit"),
        (with_attribute(f"dense<1.0> : tensor<{2**28}xf32>"), "splats pass the limit"),
        (splat("x".join("1" * 65)), "limit of 64 axes"),
        (nested_functions(40, 2), "with its functions written out, more nodes"),
        (nested_functions(2000, 1), "calls nest deeper"),
        (lstm(10**9), "limit of 4,096 steps"),
    ]
    paths = [tmp_path / f"{n}.{'mlir' if isinstance(case, str) else 'onnx'}" for n, (case, _) in enumerate(cases)]
    for path, (case, _) in zip(paths, cases, strict=True):
        path.write_bytes(case.encode() if isinstance(case, str) else case.SerializeToString())
    done = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True)
    assert done.stdout.split() == ["1"] * len(cases), done.stderr
    for message, (_, expected) in zip(done.stderr.splitlines(), cases, strict=True):
        assert expected in message


def test_the_deepest_subgraphs_and_calls_are_taken(tmp_path):
    (tmp_path / "deep.mlir").write_text(nested_ifs(limits.DEEPEST_SUBGRAPH))
    assert "Relu" not in operators_in(onnx_prism.decompose(tmp_path / "deep.mlir", ops=["Relu"]))
    assert "Relu" not in operators_in(onnx_prism.decompose(nested_functions(limits.DEEPEST_CALL - 1, 1), ops=["Relu"]))


def test_a_large_splat_is_not_written_out(monkeypatch):
    assert read_text(splat("20000x20000")).ByteSize() < 1000
    monkeypatch.setattr(limits, "MOST_SPLAT_BYTES", 2**14)
    model = read_text(splat("100x100", "2.5"))
    assert "ConstantOfShape" in operators_in(model)
    np.testing.assert_array_equal(
        run_onnxruntime(model, {"input_0": np.zeros((), "f4"), "input_1": np.array(True)})[0],
        np.full((100, 100), 2.5, "f4"),
        strict=True,
    )


def test_a_long_recurrence_becomes_a_loop():
    model, random = lstm(limits.MOST_UNROLLED_TURNS + 1), np.random.default_rng(0)
    shapes = {"x": (limits.MOST_UNROLLED_TURNS + 1, 1, 2), "w": (1, 8, 2), "r": (1, 8, 2)}
    feeds = {name: random.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    decomposed = onnx_prism.decompose(model, ops=["LSTM"])
    assert "Loop" in operators_in(decomposed)
    assert_same_outputs(run_onnxruntime(decomposed, feeds), run_onnxruntime(model, feeds), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("limit", "message"), [("MOST_OPERATORS_OF_A_RULE", "its rule passes the limit"), ("MOST_NODES", "the routes take")]
)
def test_rules_expand_within_the_limits(monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, 100)
    with pytest.raises(onnx_prism.Error, match=message):
        onnx_prism.decompose(lstm(30), ops=["LSTM"])


def chain(length):
    nodes = [helper.make_node("Neg", [f"v{n}"], [f"v{n + 1}"]) for n in range(length)]
    nodes.append(helper.make_node("SoftmaxCrossEntropyLoss", [f"v{length}", "t"], ["loss"]))
    return model_of(nodes, [declare("v0", "f4", ["N", 3]), declare("t", "i8", ["N"])], [declare("loss", "f4", [])])


def test_too_many_nodes_are_refused(monkeypatch):
    text = text_of(chain(20))
    monkeypatch.setattr(limits, "MOST_NODES", 10)
    for source in Source.open(chain(20)), Source("long.mlir", text):
        with pytest.raises(onnx_prism.Error, match="more nodes than the limit of 10"):
            source.program()


def test_folding_stays_within_its_limits(monkeypatch):
    def folded_sizes(size):
        model = parse(f"""g () => (float[N] d) <int64[1] shape = {{{size}}}> {{
            a = ConstantOfShape(shape)  b = Exp(a)  c = Exp(b)  d = Exp(c)
        }}""")
        return [array.size for array in analyze(Source.open(model).program()).values.values()]

    assert folded_sizes(1000) == [1000] * 4
    assert folded_sizes(2**40) == []
    monkeypatch.setattr(limits, "MOST_FOLDED_BYTES", 5000)
    assert folded_sizes(1000) == [1000] * 2


def to_text_and_back(model):
    assert len(through_text(onnx_prism.decompose(model)).graph.node) > len(model.graph.node)


def test_a_long_chain_takes_linear_work_and_no_recursion():
    def calls(length):
        with cProfile.Profile() as profile:
            to_text_and_back(chain(length))
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(4000) < 1.1 * 8 * calls(500)


@pytest.mark.slow
def test_a_very_long_chain():
    """The benchmark measures how its time grows."""
    to_text_and_back(chain(200_000))
