"""How often `verify` is right: on the rewrites that the other suites hold to be right, and on mutants of them."""

import contextlib
import tempfile
import warnings
import zlib
from dataclasses import dataclass, replace

import numpy as np
import onnx

import onnx_prism
from onnx_prism.io.model import Model
from onnx_prism.io.model_files import Source
from onnx_prism.verification import verifier
from onnx_prism.verification.comparison import Tolerance
from prism_passes.rewrite.rule import all_rules
from samples import samples_of
from support import MODELS, mutants
from support.exports import NAMES, recorded_feeds
from support.opinions import as_exported

KINDS = sorted({rule.kind for rule in all_rules()})


@dataclass(frozen=True)
class Pair:
    name: str
    original: onnx.ModelProto
    rewritten: onnx.ModelProto
    feeds: dict
    """Valid inputs."""


def verdict_of(original, candidate, feeds=None):
    """And the reason."""
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, **feeds or {})
        after = verifier.Candidate(Model(candidate, "after"), "after")
        try:
            verifier.verify(Source.open(original), after, feeds and file.name, Tolerance()).raise_unless_passed()
        except onnx_prism.Error as error:
            return "inconclusive" if "is inconclusive" in str(error) else "differ", str(error)
    return "agree", ""


def verdict_on(pair, candidate):
    """With made inputs, unless none can be found that the original takes, as when it is fed its axes."""
    verdict, reason = verdict_of(pair.original, candidate)
    if verdict == "inconclusive" and "give valid inputs" in reason:
        return verdict_of(pair.original, candidate, pair.feeds)
    return "no oracle" if "no runtime here" in reason else verdict, reason


def _rewritten(name, model, feeds, **options):
    with contextlib.suppress(onnx_prism.Error), warnings.catch_warnings(action="ignore"):
        if (rewritten := onnx_prism.decompose(model, **options)).graph.node != model.graph.node:
            yield Pair(f"{name} {options}", model, rewritten, feeds)


def sample_pairs(kind, most=None):
    for sample in samples_of(kind)[:most]:
        exported = as_exported(sample)
        yield from _rewritten(str(exported), exported.model(), exported.feeds(), target="core")
        # As a layer: with weights, and a batch of any size if that is all that it is fed.
        weights = tuple(index for index, x in enumerate(sample.inputs) if index and x is not None)
        layer = replace(sample, constants=(*{*sample.constants, *weights},))
        model = layer.model()
        for info in model.graph.input if len(sample.inputs) == 1 else ():
            for size in info.type.tensor_type.shape.dim[:1]:
                size.dim_param = "batch"
        yield from _rewritten(str(layer), model, layer.feeds(), ops=[kind])


def model_pairs(names=NAMES):
    for name in names:
        model, feeds = onnx.load(MODELS / f"{name}.onnx"), recorded_feeds(name)
        for options in {}, {"target": "core"}, {"target": "tensorrt"}, {"opset": 11}:
            yield from _rewritten(name, model, feeds, **options)


def verdicts(pairs, tries):
    """Of each right rewrite and of its mutants: the kind of mutation or None, a description, and the verdict."""
    for pair in pairs:
        verdict, reason = verdict_on(pair, pair.rewritten)
        yield None, f"{pair.name} {reason}", verdict
        yield from _mutant_verdicts(pair, tries)


def _mutant_verdicts(pair, tries):
    """Of those that some input shows to differ."""
    random = np.random.default_rng(zlib.crc32(pair.name.encode()))
    try:
        known = mutants.witnesses(pair.original, pair.rewritten, pair.feeds, random)
    except Exception:  # onnxruntime, which is the judge here, lacks a kernel
        return
    for mutation in mutants.MUTATIONS * tries:
        model = mutants.pick(random, [pair.original, pair.rewritten])
        mutant, change = mutants.mutant_of(model, mutation, random) or (None, None)
        if mutant and mutants.shows(mutant, known):
            yield mutation.__name__, f"{pair.name}: {change}", verdict_on(pair, mutant)[0]
