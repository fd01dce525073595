"""The loop of `decompose --on`: run, find the calls at fault, rule them out, and plan again."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnx_prism.io.model import Model
from onnx_prism.io.model_files import Source
from onnx_prism.toolchains.faults import Dissection, Fault
from onnx_prism.toolchains.judging import Judge, Verdict
from onnx_prism.toolchains.probing import Prober
from onnx_prism.toolchains.verifying import Bench, Trial, blame, opset_of
from onnx_prism.verification.oracles.evaluators import EvaluationError
from prism_passes.dialect.program import Node
from prism_passes.errors import Diagnostic, ModelError, Place, Refusal, first_line
from prism_passes.rewrite.call import Call
from prism_passes.targets.files import load_target, read_target, shipped_names
from prism_passes.targets.learning import Entry, as_tables, narrowest
from prism_passes.targets.target import TargetFile
from prism_passes.targets.writing import target_text

_MOST_ROUNDS = 40
_FAILURES_THAT_MAKE_A_KIND = 3
_MOST_SUSPECTS = 24


@dataclass(frozen=True)
class Lesson:
    verdict: Verdict
    operator: str
    call: Call | None
    """None for a node with subgraphs, which is ruled out whole."""
    why: str


@dataclass(frozen=True)
class Lessons:
    """What the runs have shown, beyond a target."""

    name: str
    base: TargetFile | None
    fields: dict[str, Any] = field(default_factory=dict)
    failed: tuple[Lesson, ...] = ()
    passed: frozenset[Call] = frozenset()

    def plus(self, *lessons: Lesson) -> "Lessons":
        return replace(self, failed=(*self.failed, *lessons))

    def target(self) -> TargetFile:
        return replace(read_target(self.text(path := Path(os.devnull)), path), name=self.name)

    def text(self, path: Path) -> str:
        """Of a target file at that path."""
        fields: dict[str, Any] = {"format": 1, "checked": self.base.checked if self.base else "run"}
        if self.base is None:
            fields["operators"] = "*"
        elif (stem := self.base.files[0].stem) in shipped_names() and self.base is load_target(stem):
            fields["extends"] = stem
        else:
            fields["extends"] = os.path.join(".", os.path.relpath(self.base.files[0].resolve(), path.parent.resolve()))
        return target_text("Written by `onnx-prism decompose --on`.", fields | self.fields, self.tables())

    def tables(self) -> list[tuple[str, dict[str, Any]]]:
        groups: dict[tuple[Verdict, str], list[Lesson]] = {}
        for lesson in self.failed:
            groups.setdefault((lesson.verdict, lesson.operator), []).append(lesson)
        return as_tables([entry for group in groups.values() for entry in self._entries(group)])

    def _entries(self, group: Sequence[Lesson]) -> Iterator[Entry]:
        """One for each call, until so many have failed that what they share is the likelier cause."""
        first, failed = group[0], {lesson.call for lesson in self.failed}
        passed = [call for call in self.passed - failed if str(call.operator) == first.operator]
        calls = [lesson.call for lesson in group if lesson.call]
        if len(calls) < len(group):
            yield Entry(first.verdict.value, first.operator, (), first.why)
        elif len(calls) >= _FAILURES_THAT_MAKE_A_KIND and (traits := narrowest(calls, passed)) is not None:
            yield Entry(first.verdict.value, first.operator, traits, first.why)
        else:
            for lesson, call in zip(group, calls, strict=True):
                traits = narrowest([call], passed) or narrowest([call], ()) or ()
                yield Entry(first.verdict.value, first.operator, traits, lesson.why)


Rewrite = Callable[[Source, TargetFile], Model]
"""Raises if the model cannot reach the target."""


class Repair:
    def __init__(self, source: Source, rewrite: Rewrite, bench: Bench) -> None:
        self._source, self._rewrite, self._bench = source, rewrite, bench
        self._obstacle: ModelError | None = None

    def run(self, lessons: Lessons) -> tuple[Lessons, Trial]:
        """The lessons under which the model is right. Raises if there are none."""
        model, best = self._rewrite(self._source, lessons.target()), None
        for _ in range(_MOST_ROUNDS):
            trial = self._bench.trial(model)
            if trial.judgement.verdict == Verdict.RIGHT:
                return lessons, trial
            best = (lessons, trial) if trial.judgement.is_usable else best
            self._obstacle = None
            lessons = self._learn(lessons, model, trial)
            if (next_model := self._rewrite(self._source, lessons.target())).proto == model.proto:
                best = (lessons, trial) if trial.judgement.is_usable else best
                break
            model = next_model
        if best is None:
            raise self._refusal(trial)
        return best

    def _refusal(self, trial: Trial) -> ModelError:
        try:
            trial.report.raise_unless_passed()
        except ModelError as error:
            causes = self._obstacle.diagnostics if self._obstacle else ()
            last = "no rewrite avoids it; `verify --on` with --reproducer writes a model for a bug report"
            return ModelError(*error.diagnostics[:4], *causes[:4], Diagnostic(Place(self._source.file), last, "note"))
        raise AssertionError("a trial that failed has a report that passes")

    def _learn(self, lessons: Lessons, model: Model, trial: Trial) -> Lessons:
        if fields := self._of_the_whole(model, trial):
            return replace(lessons, fields=lessons.fields | fields)
        try:
            dissection = self._bench.dissection(model, trial)
        except EvaluationError:
            return lessons
        faults = list(dissection.faults(trial.judgement.verdict))
        if not faults:  # the nodes run, so the fault is in what the file says around them
            untried = [key for key in ("value_info", "constant_outputs") if key not in lessons.fields]
            tries = (replace(lessons, fields=lessons.fields | {key: False}) for key in untried)
            return next((x for x in tries if self._rewrite(self._source, x.target()).proto != model.proto), lessons)
        blame(trial.report, faults[0])
        passed = filter(None, (dissection.call(dissection.nodes[index]) for index in dissection.sound))
        lessons = replace(lessons, passed=lessons.passed.union(passed))
        new = dict.fromkeys(filter(None, (self._lesson(fault, dissection, lessons) for fault in faults)))
        if self._reaches(lessons.plus(*new)):
            return lessons.plus(*new)
        # A part may fail only for where it was cut, so a lesson without a route does not end the search.
        for lesson in new:
            lessons = lessons.plus(lesson) if len(new) > 1 and self._reaches(lessons.plus(lesson)) else lessons
        return lessons

    def _of_the_whole(self, model: Model, trial: Trial) -> dict[str, Any]:
        prober = Prober(Judge(self._bench.judge.runner))
        if self._bench.lacks_opset(model, trial):
            opsets = prober.opsets()
            return {"opsets": f"{opsets[0]}..{opsets[-1]}"}
        is_dynamic = not all(tensor.is_static for tensor in model.input_types().values())
        if is_dynamic and not trial.judgement.is_usable and not prober.takes_opset(opset_of(model), is_dynamic=True):
            return {"static_shapes": True}
        return {}

    def _reaches(self, lessons: Lessons) -> bool:
        try:
            self._rewrite(self._source, lessons.target())
        except ModelError as error:
            self._obstacle = self._obstacle or error
            return False
        return True

    def _lesson(self, fault: Fault, dissection: Dissection, lessons: Lessons) -> Lesson | None:
        """Where it takes several nodes, the one is ruled out without which they run."""
        nodes = list(filter(None, map(dissection.node_in_ir, reversed(fault.nodes))))
        inner = [each for node in nodes for region in node.regions.values() for each in region.walk() if each.operands]
        suspects = list(dict.fromkeys(_lesson_about(node, fault) for node in (*inner, *nodes)))
        if len(suspects) < 2:
            return next(iter(suspects), None)
        piece, routable = fault.piece, []
        for lesson in suspects[-_MOST_SUSPECTS:]:
            with suppress(ModelError):
                model = self._rewrite(Source(piece.model.file, piece.model), lessons.plus(lesson).target())
                if model.proto.graph.node != piece.model.proto.graph.node:
                    if self._bench.judge(model, piece.feeds, piece.expected, piece.model).verdict == Verdict.RIGHT:
                        return lesson
                    routable.append(lesson)
        outermost = [_lesson_about(node, fault) for node in nodes]
        return next((lesson for lesson in outermost if lesson in routable), next(iter(routable), outermost[0]))


def _lesson_about(node: Node, fault: Fault) -> Lesson:
    call = None
    with suppress(Refusal):
        call = Call.of_node(node)
    kinds = ", ".join(dict.fromkeys(each.op_type for each in fault.nodes))
    why = first_line(fault.judgement.evidence, 100) if fault.judgement.evidence else "its status says so"
    return Lesson(
        fault.judgement.verdict, str(node.operator), call, f"in {kinds}: {why}" if len(fault.nodes) > 1 else why
    )
