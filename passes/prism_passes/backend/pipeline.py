"""The passes of `compile`, after which only emitting is left."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import prism_passes.backend.kernels  # registers them
import prism_passes.backend.linalg  # noqa: F401
from prism_passes.analysis.propagation import analyze
from prism_passes.autodiff.blocked_loss import BlockLogits
from prism_passes.backend.checks import CheckCompilable, InsertChecks, ReinferShapes
from prism_passes.backend.dequantizing import KeepWeightsQuantized
from prism_passes.backend.kernels.epilogue import EPILOGUE
from prism_passes.backend.kernels.products import MOST_ROWS_PER_WORKGROUP
from prism_passes.backend.layouts import AssignLayouts
from prism_passes.backend.packing import PackWeights
from prism_passes.backend.selection import KERNEL_RULES, Compilable, DevicePass
from prism_passes.backend.simplifying import Simplify
from prism_passes.dialect.builder import with_outputs
from prism_passes.dialect.caching import Memo
from prism_passes.dialect.operators import CROSS_ENTROPY, KERNELS, LOSSES, NEWEST_OPSET
from prism_passes.dialect.program import Program
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.fusion import FUSIONS
from prism_passes.rewrite.planner import Planner
from prism_passes.rewrite.target import EVERYTHING
from prism_passes.transforms.canonicalize import Canonicalize
from prism_passes.transforms.flex_attention import OpenFlexAttention
from prism_passes.transforms.fuse import fuse_all, onnx_fusions
from prism_passes.transforms.legalize import Legalizer, replace_node
from prism_passes.transforms.local_functions import InlineFunctions
from prism_passes.transforms.outcome import Outcome
from prism_passes.transforms.passes import Pass, Pipeline
from prism_passes.transforms.ports import DropZipMaps
from prism_passes.transforms.recompose import Recompose
from prism_passes.transforms.sequences import ResolveSequences
from prism_passes.transforms.shapes import FoldConstants, TakeKnownBranches


@dataclass(frozen=True)
class ConvertToNewestOpset(Pass[None], name="convert-to-newest-opset"):
    """Write each operator as the newest opset does, which is the only one that the kernels know."""

    def apply(self, program: Program) -> None:
        legalizer = Legalizer(Planner(EVERYTHING, NEWEST_OPSET), analyze(program))
        findings = legalizer.survey()
        Outcome(NEWEST_OPSET, NEWEST_OPSET, findings).raise_if_blocked("compiled")
        legalizer.apply(findings)


@dataclass(frozen=True)
class LegalizeForDevice(DevicePass, name="legalize-for-device"):
    """Replace each node that has no kernel and no lowering by the planner's route."""

    def apply(self, program: Program) -> None:
        _legalize(program, Planner(Compilable(self.hardware), NEWEST_OPSET))


def _legalize(program: Program, planner: Planner) -> None:
    """In rounds: a route may show sizes that the nodes after it need."""
    program.is_compiled = True
    if program.opsets.get("") != NEWEST_OPSET:
        ConvertToNewestOpset().run(program)
    for node in list(program.walk()):
        has_extras = node.is_a(CROSS_ENTROPY, "LayerNormalization", "MaxPool") and len(node.outputs) > 1
        if has_extras and not any(map(program.is_used, node.results[1:])):
            with_outputs(node, [program.spelling(node.results[0])])
    while findings := (legalizer := Legalizer(planner, analyze(program))).survey():
        if not (routed := [finding for finding in findings if not finding.blocker]):
            Outcome(NEWEST_OPSET, NEWEST_OPSET, findings).raise_if_blocked("compiled")
        legalizer.apply(routed)


@dataclass(frozen=True)
class SelectKernels(DevicePass, name="select-kernels"):
    """Put the cheapest kernel that takes a node in its place."""

    copies: bool = False
    """Those that only move elements, which are chosen once the layouts are settled."""

    def apply(self, program: Program) -> None:
        planner = Planner(target := Compilable(self.hardware), NEWEST_OPSET)
        plans = Memo(planner.route)
        fusions = [each for each in FUSIONS if each.domain == KERNELS and each.kind != EPILOGUE and not self.copies]
        fuse_all(program, [each for each in fusions if self.hardware.processor or each.kind == "scatter_rows"])
        is_done = False
        while not is_done:  # a kernel's rule may write operators that have kernels
            _legalize(program, planner)
            is_done, analysis = True, analyze(program)
            for node in [node for node in program.walk() if str(node.operator) in KERNEL_RULES]:
                found = None if node.erased else target.kernel_for(Call.of_node(node))
                if isinstance(found, tuple) and found[0].is_copy <= self.copies:
                    replace_node(node, plans[found[1]], analysis=analysis)
                    is_done = False


@dataclass(frozen=True)
class FuseEpilogues(Pass[None], name="fuse-epilogues"):
    """Have a kernel apply the elementwise operators after it as it stores its result."""

    def apply(self, program: Program) -> None:
        fuse_all(program, [each for each in FUSIONS if each.kind == EPILOGUE])


_FEWEST_CLASSES_WORTH_BLOCKS = 8192


@dataclass(frozen=True)
class CompilePipeline(Pipeline[None], DevicePass, name="compile-pipeline"):
    """Run the passes of `onnx-prism compile`, down to kernels and operators that have a lowering."""

    block_logits: bool = True

    def passes(self, program: Program) -> Iterator[Pass[Any]]:
        device = self.device, self.arch
        yield from (InlineFunctions(), DropZipMaps(), ReinferShapes(), OpenFlexAttention(), ResolveSequences())
        yield from (TakeKnownBranches(), Recompose(LOSSES), Canonicalize(), CheckCompilable(*device))
        yield from (InsertChecks(), ConvertToNewestOpset())
        yield Recompose([fusion.kind for fusion in onnx_fusions() if not fusion.domain and not fusion.is_literal])
        yield KeepWeightsQuantized(*device)
        if self.block_logits and self.hardware.processor:
            yield BlockLogits(MOST_ROWS_PER_WORKGROUP, _FEWEST_CLASSES_WORTH_BLOCKS)
        yield from (LegalizeForDevice(*device), FoldConstants(), Simplify(), SelectKernels(*device))
        yield from (AssignLayouts(), FuseEpilogues(), PackWeights(), FoldConstants())
        yield from (SelectKernels(*device, copies=True), FuseEpilogues())
