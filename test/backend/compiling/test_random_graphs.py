"""Random graphs with dynamic sizes, compiled and compared with onnxruntime. These find what IREE fuses wrongly."""

import pytest

import onnx_prism
from support import assert_same_outputs, run_onnxruntime, slow_unless
from support.random_chains import IDIOMS, chain_feeds, chain_of, random_chain
from support.random_graphs import INPUTS, RandomGraph


@pytest.mark.parametrize("seed", slow_unless((0, 3), range(120)))
def test_random_graph(seed):
    graph = RandomGraph(seed)
    compiled = onnx_prism.compile(graph.model())
    for sample in graph.samples:
        outputs = compiled.run({name: sample[name] for name in INPUTS})
        assert_same_outputs(outputs, [sample[name] for name in compiled.output_names], rtol=1e-4, atol=1e-4)


def check_chain(model):
    compiled = onnx_prism.compile(model)
    for feeds in chain_feeds():
        assert_same_outputs(compiled.run(feeds), run_onnxruntime(model, feeds), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("seed", slow_unless((0,), range(100)))
def test_random_chain(seed):
    check_chain(random_chain(seed))


def idiom(words):
    return next(text for text in IDIOMS if words in text)


def test_the_sum_of_a_tensor_that_folds_to_one_number():
    makers, readers = ("ConstantOfShape", "Pow", "Where(yes"), ("ReduceMean", "ReduceSum($, rows)", "ReduceSum($)")
    links = [(idiom(maker), "x", "x") for maker in makers]
    check_chain(chain_of(links + [(idiom(reader), f"v{index}", "w") for index, reader in enumerate(readers)]))


def test_buffers_whose_size_a_loop_carries():
    links = [("Slice($, last", "x", "x"), ("Scan", "v0", "x"), ("Where(@u", "x", "v1"), ("@head", "w", "w")]
    check_chain(chain_of([(idiom(words), *operands) for words, *operands in links]))
