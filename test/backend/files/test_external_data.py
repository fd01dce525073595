"""Weights in data files: finding them, copying them, and replacing a model and its data together."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnx_prism
from onnx_prism.io import saving
from support import SCE, declare, model_of, operators_in, run_onnxruntime

COMMANDS = {"decompose": ["decompose"], "target": ["decompose", "--target", "core"], "grad": ["grad"]}
every_command = pytest.mark.parametrize("command", COMMANDS.values(), ids=list(COMMANDS))
FEEDS = {"x": np.ones((2, 40), "f4"), "t": np.array([0, 3])}


def classifier(seed=0, hidden=50):
    random = np.random.default_rng(seed)
    weights = {"w": (40, hidden), "v": (hidden, 300), "b": (300,)}
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"]),
        helper.make_node("Gemm", ["h", "v", "b"], ["scores"]),
        helper.make_node(SCE, ["scores", "t"], ["loss"]),
    ]
    inputs = [declare("x", "f4", ["N", 40]), declare("t", "i8", ["N"])]
    arrays = {name: random.normal(size=shape).astype("f4") / 8 for name, shape in weights.items()}
    return model_of(nodes, inputs, [declare("loss", "f4", [])], constants=arrays)


def store(model, path, location="weights.bin", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location, **options)


def weights_of(model):
    return {x.name: numpy_helper.to_array(x).tobytes() for x in model.graph.initializer if x.name in ("w", "v", "b")}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@every_command
@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_follows_the_model(prism, command, one_file):
    store(classifier(), "in/m.onnx", all_tensors_to_one_file=one_file)
    assert prism(*command, "in/m.onnx", "-o", "out.onnx")[0] == 0
    shutil.rmtree("in")
    assert sorted(contents(".")) == ["out.onnx", "out.onnx.data"]
    result = onnx.load("out.onnx")
    assert weights_of(result) == weights_of(classifier())
    np.testing.assert_allclose(run_onnxruntime(result, FEEDS)[0], run_onnxruntime(classifier(), FEEDS)[0], rtol=1e-5)


def test_a_model_with_external_data_is_verified_and_compiled(prism):
    store(classifier(), "in/m.onnx", size_threshold=0)
    assert prism("decompose", "in/m.onnx", "-o", "out.onnx", "--verify")[0] == 0
    assert prism("compile", "in/m.onnx", "-o", "m.vmfb", "--verify")[0] == 0
    assert weights_of(onnx_prism.decompose("in/m.onnx")) == weights_of(classifier())


def test_a_proto_without_its_data_keeps_its_references(tmp_path):
    store(classifier(), tmp_path / "m.onnx")
    bare = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    result = onnx_prism.decompose(bare)
    assert SCE not in operators_in(result) and result.graph.initializer == bare.graph.initializer
    with pytest.raises(onnx_prism.Error, match="pass the model's path"):
        onnx_prism.compile(bare)


@pytest.mark.parametrize("location", ["m.onnx.data", "weights.bin"])
def test_saving_again_or_over_the_input_changes_nothing(prism, location):
    store(classifier(), "m.onnx", location)
    size = os.path.getsize(location)
    assert prism("decompose", "m.onnx", "-o", "m.onnx")[0] == 0
    first = contents(".")
    for source, output in ("m.onnx", "m.onnx"), ("m.onnx", "other/m.onnx"), ("other/m.onnx", "m.onnx"):
        os.makedirs("other", exist_ok=True)
        assert prism("decompose", source, "-o", output)[0] == 0
        assert contents(".") == first
    assert len(first["m.onnx.data"]) == size and weights_of(onnx.load("m.onnx")) == weights_of(classifier())


def test_only_the_weights_that_the_output_needs_are_copied(prism):
    store(classifier(), "m.onnx")
    assert prism("grad", "m.onnx", "-o", "step.onnx", "--wrt", "v", "--optimizer", "sgd")[0] == 0
    kept = weights_of(onnx.load("step.onnx"))
    assert kept == {name: weights_of(classifier())[name] for name in ("w", "b")}
    assert os.path.getsize("step.onnx.data") < sum(map(len, kept.values())) + 64


def test_an_output_never_replaces_the_weights_of_its_input(prism, monkeypatch):
    store(classifier(), "m.onnx", "out.onnx.data", size_threshold=2000)
    before = contents(".")
    assert "holds the weights of m.onnx" in prism("decompose", "m.onnx", "-o", "out.onnx.data")[2]
    monkeypatch.setattr(saving, "LARGEST_EMBEDDED_BYTES", 0)
    assert "belongs to m.onnx" in prism("decompose", "m.onnx", "-o", "out.onnx")[2]
    assert contents(".") == before


@every_command
def test_an_output_that_is_too_large_gets_a_data_file(prism, monkeypatch, command):
    model = classifier()
    model.graph.initializer[0].CopyFrom(helper.make_tensor("w", TensorProto.FLOAT, (40, 50), np.arange(2000) / 2000))
    onnx.save(model, "m.onnx")
    monkeypatch.setattr(saving, "LARGEST_EMBEDDED_BYTES", 50_000)
    assert prism(*command, "m.onnx", "-o", "out.onnx")[0] == 0
    onnx.checker.check_model("out.onnx")
    assert os.path.getsize("out.onnx") < 50_000 and weights_of(onnx.load("out.onnx")) == weights_of(model)


def test_tensors_in_subgraphs_functions_and_attributes_follow_too(prism):
    def constant(name, value):
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.full(2000, value, "f4")))

    y = declare("y", "f4", [2000])
    first = helper.make_graph([constant("a", 1)], "first", [], [declare("a", "f4", [2000])])
    second = helper.make_graph(
        [helper.make_node("Two", [], ["b"], domain="local")], "second", [], [declare("b", "f4", [2000])]
    )
    choice = helper.make_node("If", ["c"], ["y"], then_branch=first, else_branch=second)
    model = model_of([choice], [declare("c", bool, [])], [y])
    model.functions.append(helper.make_function("local", "Two", [], ["t"], [constant("t", 2)], model.opset_import))
    model.opset_import.add(domain="local", version=1)
    store(model, "in/m.onnx", convert_attribute=True)
    assert prism("decompose", "in/m.onnx", "-o", "out.onnx")[0] == 0
    assert os.path.getsize("out.onnx.data") == 16000 and onnx.load("out.onnx") == onnx.load("in/m.onnx")


@pytest.mark.parametrize("shared_store", [False, True])
def test_a_hugging_face_cache_opens(prism, shared_store):
    snapshot, blobs = Path("hub/models--a--b/snapshots/f00/onnx"), Path("hub/models--a--b/blobs")
    store(classifier(), snapshot / "model.onnx", "model.onnx.data")
    blobs.mkdir()
    for path, blob in zip(sorted(snapshot.iterdir()), ("1a", "2b"), strict=True):
        path.rename(blobs / blob)
        path.symlink_to(f"../../../blobs/{blob}")
    if shared_store:
        os.renames(blobs / "2b", "hub/blobs/2b/2b2b")
        (blobs / "2b").symlink_to("../../blobs/2b/2b2b")
    before = contents(blobs)
    assert weights_of(onnx_prism.decompose(snapshot / "model.onnx")) == weights_of(classifier())
    for output in "out.onnx", snapshot / "model.onnx":
        assert prism("decompose", snapshot / "model.onnx", "-o", output, "--verify")[0] == 0
        assert weights_of(onnx.load(output)) == weights_of(classifier())
    assert contents(blobs) == before


@pytest.mark.parametrize("command", [["decompose", "-o", "out.onnx"], ["check", "--opset", "13"]], ids=lambda c: c[0])
@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("location", "gone.bin", "missing"),
        ("location", "x" * 300, "missing"),
        ("location", "a\0b", "not the name of a file"),
        ("location", "short.bin", "too short at 4 bytes"),
        ("location", "pointer.bin", "Git LFS"),
        ("location", "../elsewhere.bin", "outside"),
        ("location", "{folder}/elsewhere.bin", "outside"),
        ("location", "link.bin", "outside"),
        ("location", "up/elsewhere.bin", "outside"),
        ("offset", "-8", "not a number"),
        ("offset", "99999999", "too short"),
        ("length", "8", "need 8000"),
    ],
    ids=lambda text: text[:20].replace("\0", " "),
)
def test_bad_external_data(prism, tmp_path, command, key, value, cause):
    store(model := classifier(), "in/m.onnx")
    shutil.copy("in/weights.bin", "elsewhere.bin")
    Path("in/short.bin").write_bytes(b"1234")
    Path("in/pointer.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("in/link.bin").symlink_to("../elsewhere.bin")
    Path("in/up").symlink_to("..")
    (entry,) = (entry for entry in model.graph.initializer[0].external_data if entry.key == key)
    entry.value = value.format(folder=tmp_path)
    Path("in/m.onnx").write_bytes(model.SerializeToString())
    os.chdir("in")  # a bare file name must be checked like any other
    status, _, message = prism(*command, "m.onnx")
    assert (status, message.count("\n")) == (1, 1) and "tensor 'w'" in message and cause in message
    assert not Path("out.onnx").exists()


@every_command
def test_at_every_moment_the_output_and_its_data_belong_together(prism, monkeypatch, command):
    """A copy of the folder after each change to it is what a kill at that moment would leave."""
    old, new = classifier(1, hidden=60), classifier(2)
    store(classifier(1, hidden=60), "out/m.onnx", "m.onnx.data")
    store(classifier(2), "new.onnx")
    moments = []

    def then_copy(change):
        def changed(*arguments, **options):
            change(*arguments, **options)
            moments.append(shutil.copytree("out", f"moment{len(moments)}"))

        return changed

    with monkeypatch.context() as patch:
        for name in "replace", "unlink", "fsync":
            patch.setattr(os, name, then_copy(getattr(os, name)))
        assert prism(*command, "new.onnx", "-o", "out/m.onnx")[0] == 0
    found = [weights_of(onnx.load(f"{moment}/m.onnx")) for moment in moments]
    assert [each for each, _ in itertools.groupby(found)] == [weights_of(old), weights_of(new)]
    assert sorted(contents("out")) == ["m.onnx", "m.onnx.data"]
    for moment in moments if command == ["decompose"] else ():  # the next run clears up
        assert prism(*command, "new.onnx", "-o", f"{moment}/m.onnx")[0] == 0
        assert contents(moment) == contents("out")


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("failing_call", range(3))
def test_a_failure_while_writing_leaves_the_folder_as_it_was(prism, monkeypatch, failure, failing_call):
    store(classifier(1), "m.onnx", "m.onnx.data")
    store(classifier(2), "new.onnx")
    before, calls = contents("."), itertools.count()

    def flush(_):
        if next(calls) == failing_call:
            raise failure

    monkeypatch.setattr(os, "fsync", flush)
    status, _, message = prism("decompose", "new.onnx", "-o", "m.onnx")
    assert (status, "No space left" in message) == ((2, True) if isinstance(failure, OSError) else (130, False))
    assert contents(".") == before


def test_an_output_keeps_its_mode_and_a_pipe_stays_a_pipe(prism):
    onnx.save(classifier(hidden=1), "m.onnx")
    os.chmod("m.onnx", 0o600)
    assert prism("decompose", "m.onnx", "-o", "m.onnx")[0] == 0
    assert os.stat("m.onnx").st_mode & 0o777 == 0o600
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert prism("decompose", "m.onnx", "-o", "pipe")[0] == 0
        assert reader.read() == Path("m.onnx").read_bytes()


def huge_model(folder, count=12, side=8192):
    """Square weights of 256 MiB in a sparse file, each with a number of its own at both ends."""
    size, nodes, tensors = side * side * 4, [], []
    with (folder / "weights.bin").open("wb") as file:
        for index in range(count):
            for offset in 0, size - 4:
                file.seek(index * size + offset)
                file.write(np.float32(index % 11 + 1).tobytes())  # the first and the last look tied
            tensor = TensorProto(name=f"w{index}", data_type=1, dims=[side] * 2, data_location=TensorProto.EXTERNAL)
            for key, value in ("location", "weights.bin"), ("offset", index * size), ("length", size):
                tensor.external_data.add(key=key, value=str(value))
            tensors.append(tensor)
            nodes.append(helper.make_node("Gemm", [f"x{index}", f"w{index}"], [f"x{index + 1}"], transB=1))
    nodes.append(helper.make_node(SCE, [f"x{count}", "t"], ["loss"]))
    model = model_of(nodes, [declare("x0", "f4", ["N", side]), declare("t", "i8", ["N"])], [declare("loss", "f4", [])])
    model.graph.initializer.extend(tensors)
    (folder / "huge.onnx").write_bytes(model.SerializeToString())
    return folder / "huge.onnx"


@pytest.fixture
def scratch(tmp_path):
    """pytest keeps the folders of its last runs, and these hold gigabytes."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.slow
@every_command
def test_3_gib_of_weights_pass_in_under_500_mb(scratch, command):
    program = "from onnx_prism.cli.main import main; assert main() == 0; print(open('/proc/self/status').read())"
    arguments = [*command, huge_model(scratch), "-o", scratch / "out.onnx"]
    status = subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)
    assert int(status.partition("VmHWM:")[2].split()[0]) * 1024 < 500e6
    result = onnx.load(scratch / "out.onnx", load_external_data=False)
    for index, tensor in enumerate(result.graph.initializer[:12]):
        place = onnx.external_data_helper.ExternalDataInfo(tensor)
        array = np.memmap(scratch / place.location, "f4", "r", place.offset, place.length // 4)
        assert (array[0], array[1], array[-1]) == (index % 11 + 1, 0, index % 11 + 1)


@pytest.mark.slow
def test_a_proto_of_over_2_gb_is_saved_with_a_data_file(scratch):
    model = onnx_prism.decompose(huge_model(scratch, count=8))
    onnx_prism.save(model, scratch / "out.onnx")
    onnx.checker.check_model(scratch / "out.onnx")
    assert (scratch / "out.onnx.data").stat().st_size == 2**31 and model.graph.initializer[0].HasField("raw_data")
