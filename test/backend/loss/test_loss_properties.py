"""Random losses, over shapes, types and attributes, against the float64 formula."""

from dataclasses import dataclass

import numpy as np
import onnx
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import onnx_prism
from support import (
    BFLOAT16,
    FORMS,
    NLL,
    SCE,
    assert_close,
    loss_model,
    lowered_text,
    operators_in,
    run_route,
)
from support.loss_formula import RTOL, expected_loss

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
# Around the kernel's vector widths.
CLASS_COUNTS = st.sampled_from([1, 2, 5, 15, 16, 17, 33, 64, 65, 130])


@dataclass
class Loss:
    model: onnx.ModelProto
    shape: list
    dynamic: list
    dtype: np.dtype
    label_dtype: str
    options: dict

    def check(self, route, seed, *, resize=False):
        random, options = np.random.default_rng(seed), self.options
        shape = list(self.shape)
        for axis in np.flatnonzero(self.dynamic) if resize else ():
            shape[axis] = random.choice([1, 7, 70, 150] if axis == 1 or axis == len(shape) - 1 else [1, 2, 3])
        x = random.normal(0, random.choice([0.1, 3, 40]), shape).astype(self.dtype)
        x = x if options["kind"] == SCE else -abs(x)
        t = random.integers(0, shape[1], (shape[0], *shape[2:])).astype(self.label_dtype)
        if options["ignore_index"] is not None:
            t[random.random(t.shape) < 0.3] = options["ignore_index"]
        w = random.uniform(0.1, 2, shape[1]).astype(self.dtype) if options["weighted"] else None
        attributes = {name: options[name] for name in ("reduction", "ignore_index")}
        expected = expected_loss(x, t, w, normalize=options["kind"] == SCE, **attributes)
        outputs = run_route(route, self.model, {"x": x, "t": t} | ({} if w is None else {"w": w}))
        assert len(outputs) == 1 + options["log_prob"]
        # Other runtimes' LogSoftmax is exact only to the last place of 1; the kernel is held to relative error alone.
        precision = "f8" if self.dtype == np.float64 else "f4"
        atol = float(np.finfo(precision).tiny * 1e4 if route == "compiled" else np.finfo(precision).eps * 8)
        atol = max(atol, 6e-8) if self.dtype == np.float16 else atol  # the spacing of its smallest numbers
        # Subtracting two scores rounds, and exp turns that absolute error into a relative one.
        rtol = RTOL[self.dtype.name] + np.finfo(precision).eps * float(abs(x).max(initial=0))
        for actual, wanted in zip(outputs, expected, strict=False):
            assert actual.dtype == self.dtype
            with np.errstate(over="ignore", invalid="ignore"):
                overflowed = np.where(np.isinf(wanted.astype(self.dtype)), wanted * np.inf, wanted)
            assert_close(actual, overflowed, rtol=rtol, atol=atol)


@st.composite
def losses(draw, *, allow_empty=True):
    kind, opset = draw(st.sampled_from([SCE, SCE, NLL])), draw(st.integers(12, 28))
    has_bfloat16 = opset >= (13 if kind == SCE else 22)
    dtype = np.dtype(draw(st.sampled_from(["f4", "f2", "f8", *[BFLOAT16] * has_bfloat16])))
    sizes = st.integers(0 if allow_empty and dtype != BFLOAT16 else 1, 4)
    shape = [draw(sizes), draw(CLASS_COUNTS), *draw(st.lists(sizes, max_size=3))]
    dynamic = [draw(st.booleans()) for _ in shape]
    options = {
        "kind": kind,
        "weighted": draw(st.booleans()),
        "log_prob": kind == SCE and draw(st.booleans()),
        "reduction": draw(st.sampled_from(["none", "sum", "mean"])),
        "ignore_index": draw(st.sampled_from([None, -100, -1, 0, 1, 255])),
    }
    label_dtype = draw(st.sampled_from(["i8", "i4"]))
    declared = [
        f"d{axis}" if is_dynamic else size for axis, (size, is_dynamic) in enumerate(zip(shape, dynamic, strict=True))
    ]
    return Loss(
        loss_model(declared, dtype, label_dtype, opset=opset, **options), shape, dynamic, dtype, label_dtype, options
    )


@settings(SEEDED, max_examples=200)
@given(losses(), st.sampled_from(FORMS), st.integers(0, 2**32))
def test_decomposed(loss, form, seed):
    loss.check(form, seed)
    onnx.checker.check_model(onnx_prism.decompose(loss.model, loss_form=form), full_check=True)


@settings(SEEDED, max_examples=12, phases=[Phase.generate])
@given(losses(), st.integers(0, 2**32))
def test_compiled(loss, seed):
    loss.check("compiled", seed)
    for offset in range(1, 4):
        loss.check("compiled", seed + offset, resize=True)


@settings(SEEDED, max_examples=100)
@given(losses())
def test_each_form_keeps_to_its_operators(loss):
    onehot, gather = (operators_in(onnx_prism.decompose(loss.model, loss_form=form)) for form in FORMS)
    assert onehot == operators_in(onnx_prism.decompose(loss.model))
    assert {"OneHot", "Mul", "ReduceSum"} <= onehot
    assert ("Einsum" in onehot) == loss.options["weighted"]
    assert loss.dynamic[1] or not onehot & {"Gather", "GatherElements", "GatherND"}
    assert not gather & {"OneHot", "Einsum"}


@settings(SEEDED, max_examples=100)
@given(losses(), st.sampled_from(FORMS))
def test_a_decomposed_form_lowers_to_the_same_code_as_the_original(loss, form):
    assert lowered_text(onnx_prism.decompose(loss.model, loss_form=form)) == lowered_text(loss.model)
