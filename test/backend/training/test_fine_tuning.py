"""Adapters, a new head, evaluation, and the options of a step."""

import json
import shutil
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import onnx_prism
from support import MODELS, ROOT, assert_close, compiled, parse, run_named, run_onnxruntime, slow_unless

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "first.weight": (6, 4),
    "first.bias": (6,),
    "onnx::MatMul_7": (6, 6),
    "last.weight": (5, 6),
    "last.bias": (5,),
}
WEIGHTS = {name: RANDOM.standard_normal(shape, "f4") for name, shape in WEIGHTS.items()}
MODEL = parse("""g (float[n, 4] x) => (float[n, 5] y) <float ratio = {0}, bool yes = {1}, float[n, 5] scores> {
    a = Gemm<transB=1>(x, "first.weight", "first.bias")  ["/middle/MatMul"] b = MatMul(a, "onnx::MatMul_7")
    c = Tanh(b)  d = Dropout(c, ratio, yes)  scores = Gemm<transB=1>(d, "last.weight", "last.bias")  y = Softmax(scores)
}""")
MODEL.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in WEIGHTS.items())
BATCH = {"x": RANDOM.standard_normal((8, 4), "f4"), "labels": np.arange(8) % 3}
TRAINING = {"loss": "cross-entropy", "optimizer": "sgd"}


def trainer_of(model=MODEL, learning_rate=0.1, **options):
    return onnx_prism.Trainer(model, onnx_prism.grad(model, **TRAINING | options), learning_rate=learning_rate)


def probabilities(state, x, scale):
    def adapted(name, weight):
        return weight + scale * state[f"{name}.lora_B.weight"] @ state[f"{name}.lora_A.weight"]

    hidden = x @ adapted("first", WEIGHTS["first.weight"]).T + WEIGHTS["first.bias"]
    odds = np.exp(
        np.tanh(hidden @ adapted("middle", WEIGHTS["onnx::MatMul_7"].T).T) @ state["head.weight"].T + state["head.bias"]
    )
    return odds / odds.sum(1, keepdims=True)


@pytest.mark.parametrize("is_compiled", slow_unless([False], [False, True]))
def test_adapters_and_a_new_head(is_compiled, tmp_path):
    options = {"lora": ["first", "mid*"], "lora_options": {"rank": 2, "alpha": 6}, "head": {"classes": 3}}
    step = onnx_prism.grad(MODEL, **TRAINING, **options)
    trainer = onnx_prism.Trainer(MODEL, compiled(step) if is_compiled else step, learning_rate=0.05)
    losses = [trainer.step(BATCH)["loss"] for _ in range(60)]
    assert losses[-1] < 0.6 * losses[0] and len(trainer.state) == 7
    expected = probabilities(trainer.state, BATCH["x"], 3)
    for merge, count in (True, 0), (False, 4):
        onnx.checker.check_model(trained := trainer.trained_model(merge=merge), full_check=True)
        assert sum("lora" in x.name for x in trained.graph.initializer) == count
        assert_close(run_onnxruntime(trained, {"x": BATCH["x"]})[0], expected, rtol=1e-4, atol=1e-6)
    trainer.save_adapter(tmp_path / "adapter.npz")
    again = onnx_prism.Trainer(MODEL, step, initial=tmp_path / "adapter.npz")
    assert len(np.load(tmp_path / "adapter.npz")) == 6
    assert_close((trainer if is_compiled else again).evaluate(BATCH)["y"], expected, rtol=1e-4, atol=1e-6)


def test_an_adapter_changes_nothing_at_first_and_is_not_merged_into_a_shared_weight():
    model = parse("""g (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
        ["/a/MatMul"] h = MatMul(x, w)  ["/b/MatMul"] y = MatMul(h, w) }""")
    trainer = trainer_of(model, 1e-4, loss="mse", lora="a")
    batch = {"x": np.eye(2, dtype="f4"), "labels": np.zeros((2, 2), "f4")}
    assert trainer.step(batch)["y"].tolist() == [[7, 10], [15, 22]]
    (y,) = run_onnxruntime(trainer.trained_model(), {"x": batch["x"]})
    assert_close(y, trainer.step(batch)["y"], rtol=1e-6)
    assert y[0, 0] != 7


@pytest.mark.parametrize("exporter", ["dynamo", "legacy"])
def test_adapters_on_an_exported_model(exporter):
    path = MODELS / f"bert_{exporter}.onnx"
    arrays, step = np.load(path.with_suffix(".npz")), onnx_prism.grad(path, lora="*.query", optimizer="adamw")
    batch = {info.name: arrays[info.name] for info in onnx.load(path).graph.input}
    trainer = onnx_prism.Trainer(path, step, learning_rate=0.01)
    losses = [trainer.step(batch)["loss"] for _ in range(3)]
    assert_close(losses[0], arrays["loss"], rtol=1e-5)
    assert all("query.lora_" in name for name in trainer.state.keys() - {"optimizer.step"})
    assert_close(run_onnxruntime(trainer.trained_model(), batch)[0], trainer.step(batch)["loss"], rtol=1e-5)
    assert losses[2] < losses[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": "frist"}, "matches no layer.*did you mean 'first'"),
        ({"lora": "first", "lora_options": {"rank": 0}}, "rank is 0"),
        ({"lora_options": {"rank": 2}}, "need --lora"),
        ({"head": {"clases": 3}}, "did you mean 'classes'"),
        ({"head": {"classes": 3}, "of": "c"}, "none to replace"),
        ({"optimizer_options": {"accumulate": 0}}, "accumulate is 0"),
        ({"optimizer_groups": {"nothing*": {"lr_scale": 2}}}, "matches no"),
        ({"optimizer_groups": {"*": {"lr": 2}}}, "lr_scale"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(onnx_prism.Error, match=message):
        onnx_prism.grad(MODEL, **TRAINING, **options)


def test_evaluate_has_no_dropout_and_changes_nothing():
    noisy = onnx.ModelProto.FromString(MODEL.SerializeToString())
    noisy.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.float32(0.5), "ratio"))
    trainer = trainer_of(noisy)
    for _ in range(2):
        before, results = dict(trainer.state), trainer.evaluate(BATCH)
        (y,) = run_onnxruntime(trainer.trained_model(), {"x": BATCH["x"]})
        assert_close(results["loss"], -np.log(y[np.arange(8), BATCH["labels"]]).mean(), rtol=1e-5)
        assert all(trainer.state[name] is x for name, x in before.items())
        assert trainer.step(BATCH)["loss"] != results["loss"]


def test_clipping_and_groups():
    gradients = run_named(onnx_prism.grad(MODEL, loss="cross-entropy"), **BATCH)
    share = 0.01 / np.sqrt(sum((gradients[f"{name}_grad"] ** 2).sum() for name in WEIGHTS))
    groups = {"*.bias": {"weight_decay": 0}, "middle": {"lr_scale": 3}, "last.*": {"lr_scale": 0.5}}
    trainer = trainer_of(
        learning_rate=1, optimizer_options={"max_grad_norm": 0.01, "weight_decay": 0.02}, optimizer_groups=groups
    )
    trainer.step(BATCH)
    for (name, weight), rate in zip(WEIGHTS.items(), [1, 1, 3, 0.5, 0.5], strict=True):
        change = rate * (share * gradients[f"{name}_grad"] + 0.02 * weight * (weight.ndim > 1))
        assert_close(trainer.state[name], weight - change, rtol=0, atol=1e-6)


def test_accumulating_halves_is_training_on_the_whole():
    whole, halves = (
        trainer_of(optimizer="adamw", optimizer_options={"accumulate": n, "max_grad_norm": 0.5}) for n in (1, 2)
    )
    for _ in range(3):
        before = halves.state["first.weight"]
        halves.step({name: x[:4] for name, x in BATCH.items()})
        assert (halves.state["first.weight"] == before).all()
        halves.step({name: x[4:] for name, x in BATCH.items()})
        whole.step(BATCH)
    for name in WEIGHTS:
        assert_close(halves.state[name], whole.state[name], rtol=0, atol=2e-4)


def test_the_runtimes_own_options_reach_it(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 4
    providers = [("CPUExecutionProvider", {})]
    onnx_prism.Trainer(MODEL, onnx_prism.grad(MODEL, **TRAINING), providers=providers, session_options=options)
    assert (tmp_path / "optimized.onnx").exists()


def test_the_command_writes_the_first_state(prism):
    onnx.save(MODEL, "m.onnx")
    options = "--loss cross-entropy --optimizer adamw --lora first --lora-option rank=3 --head classes=3"
    group = "--optimizer-group head.*:lr_scale=2,weight_decay=0"
    assert prism(*f"grad m.onnx -o step.onnx {options} {group} --initial-state state.onnx".split()).status == 0
    state, expected = run_named(onnx.load("state.onnx")), onnx_prism.Trainer("m.onnx", "step.onnx").state
    assert state.keys() == expected.keys() and state["first.lora_A.weight"].shape == (3, 4)
    for name, array in state.items():
        np.testing.assert_array_equal(array, expected[name], strict=True)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")
def test_training_under_node(prism, tmp_path):
    shutil.copytree(
        ROOT / "examples" / "node", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("node_modules")
    )
    model = ROOT / "examples" / "classifier.onnxtext"
    assert prism("grad", model, "-o", "step.onnx", "--optimizer", "adamw", "--initial-state", "state.onnx").status == 0
    subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit", "--no-package-lock"], check=True)
    losses = [json.loads(line) for line in subprocess.check_output(["node", "train.mjs"], text=True).splitlines()]
    trainer = onnx_prism.Trainer(model, "step.onnx", learning_rate=0.1)
    batch = {"features": np.eye(2, dtype="f4"), "labels": np.array([2, 0])}
    assert_close(losses, [trainer.step(batch)["loss"] for _ in range(20)], rtol=1e-4)
