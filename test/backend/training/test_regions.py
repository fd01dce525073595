"""The vector-Jacobian product of a region other than the main graph."""

import numpy as np

from onnx_prism.io.model_files import Source
from prism_passes.autodiff.backward import vjp
from prism_passes.autodiff.emission import Emitter
from support import parse, run_onnxruntime


def test_a_loops_body_by_its_argument_and_by_a_value_from_outside():
    source = Source.open(
        parse("""g (int64 turns, float[3] x, float[3] w, float[3] seed) => (y, dx, dw) {
            y, dx, dw = Loop(turns, "", x) <body = b (int64 i, bool on, float[3] h) => (bool more, float[3] after,
                    float[3] first, float[3] second) {
                more = Identity(on)  scaled = Mul(h, w)  after = Tanh(scaled)
                first = Identity(seed)  second = Identity(seed)
            }>
        }""")
    )
    program = source.program()
    body, (*_, w, seed) = program.main.body.nodes()[-1].regions["body"], program.main.body.arguments
    parameters = [body.arguments[2], w]
    gradients = vjp(body, parameters, {body.results[1]: seed}, Emitter(program, body.terminator))
    for index, parameter in enumerate(parameters, 2):
        program.producer(body.results[index]).replace_with([gradients[parameter]])

    feeds = dict(zip(("x", "w", "seed"), np.random.default_rng(0).normal(size=(3, 3)).astype("f4"), strict=True))
    y, dx, dw = run_onnxruntime(source.export(program).proto, feeds | {"turns": np.array(1)})
    slope = feeds["seed"] * (1 - y**2)
    np.testing.assert_allclose([dx[0], dw[0]], [slope * feeds["w"], slope * feeds["x"]], rtol=1e-5)
