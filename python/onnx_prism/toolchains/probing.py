"""Learning a toolchain from samples. Many calls share a model, which is split only if it fails."""

import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnx import ModelProto, compose

from onnx_prism.io.model import Model
from onnx_prism.progress import progress
from onnx_prism.toolchains.cases import OLDEST_OPSET_TRIED, Case, cases_by_operator, sampled_operators, trivial
from onnx_prism.toolchains.judging import Judge, Verdict
from prism_passes.dialect.operators import NEWEST_OPSET, ROOMY_OPSET
from prism_passes.errors import ModelError, UsageError, first_line, suggestion
from prism_passes.targets.learning import Entry, as_tables, simplest
from prism_passes.targets.writing import target_text

MOST_RUNS = 720
"""With the time between the runs, that is under 15 minutes if each takes a second."""
_MOST_CALLS_IN_A_MODEL = 48
_FAILURES_THAT_MAKE_A_RULE = 12
_REASONS = {
    Verdict.REFUSED: "a sample does not build or run",
    Verdict.WRONG: "a sample gives other results",
    Verdict.FALLBACK: "a sample runs on the CPU",
}

Outcome = tuple[Verdict, str]


class Journal:
    """Each outcome, in a file as well, so that a probe that was interrupted goes on where it stopped."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self.entries: dict[str, list[str]] = {}
        for line in path.read_bytes().splitlines() if path and path.is_file() else ():
            with suppress(TypeError, ValueError):  # the interruption cut it short
                self.entries |= json.loads(line)

    def discard(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)

    def add(self, entries: dict[str, list[str]]) -> None:
        self.entries |= entries
        if self._path:
            with self._path.open("a") as file:
                file.write(f"\n{json.dumps(entries)}")


class Prober:
    def __init__(self, judge: Judge, journal: Journal | None = None, most_runs: int = MOST_RUNS) -> None:
        self._judge, self._journal, self._runs_left = judge, journal or Journal(), most_runs
        self.outcomes: dict[Case, Outcome] = {}
        self._asked: dict[Case, None] = {}
        """In an order that the journal does not change, since ties between entries go to the first."""
        self.precision = "float32"
        self._unsettled, self._quotes = 0, True
        self._show: Callable[[int], object] = lambda _: None

    def takes_opset(self, opset: int, *, is_dynamic: bool = False) -> bool:
        enough = [Verdict.RIGHT] if is_dynamic else [Verdict.RIGHT, Verdict.FALLBACK]
        return any(self._alone(case)[0] in enough for case in trivial(opset, is_dynamic=is_dynamic))

    def _alone(self, case: Case) -> Outcome:
        if not (outcome := self._recalled(case)):
            self._remember([case], outcome := self._run([case])[0])
        return outcome

    def _key(self, case: Case) -> str:
        return hashlib.sha256(repr(self._judge.runner.command).encode() + case.serialized).hexdigest()[:24]

    def _recalled(self, case: Case) -> Outcome | None:
        if (entry := self._journal.entries.get(self._key(case))) is None:
            return None
        self.precision = min(self.precision, entry[2])
        return Verdict(entry[0]), entry[1]

    def _remember(self, cases: Iterable[Case], outcome: Outcome) -> None:
        self._journal.add({self._key(case): [outcome[0].value, outcome[1], self.precision] for case in cases})

    def opsets(self) -> range:
        usual = next(filter(self.takes_opset, (ROOMY_OPSET, 13, OLDEST_OPSET_TRIED, 21)), None)
        if usual is None:
            verdict, evidence = self._alone(next(trivial(13)))
            problem = f"even a lone Relu {verdict.phrase} there ({evidence})"
            self._journal.discard()  # the command will be mended
            raise ModelError.about(self._judge.runner.name, f"{problem}; check the runner's command")
        return range(self._last_taken(usual, 7), self._last_taken(usual, NEWEST_OPSET) + 1)

    def _last_taken(self, taken: int, furthest: int) -> int:
        if self.takes_opset(furthest):
            return furthest
        while abs(furthest - taken) > 1:
            middle = (taken + furthest) // 2
            taken, furthest = (middle, furthest) if self.takes_opset(middle) else (taken, middle)
        return taken

    def target(self, ops: Collection[str] | None, *, quotes: bool = True) -> str:
        """The text of a target file. Without `quotes` it has none of the toolchain's messages, which vary."""
        self._quotes = quotes
        if unknown := sorted(set(ops or ()) - set(kinds := sampled_operators())):
            raise UsageError(f"there is no sample of '{unknown[0]}'{suggestion(unknown[0], kinds) or '; leave it out'}")
        opsets = self.opsets()
        is_dynamic = self.takes_opset(min(max(ROOMY_OPSET, opsets[0]), opsets[-1]), is_dynamic=True)
        by_operator = cases_by_operator(opsets, ops, is_dynamic=is_dynamic)
        self._unsettled = sum(map(len, by_operator.values()))
        with progress("probing", self._unsettled, "calls") as self._show:
            self._probe(list(by_operator.values()))
        return self._text(opsets, is_dynamic, ops is not None)

    def _probe(self, by_operator: Sequence[Sequence[Case]]) -> None:
        def verdicts(cases: Iterable[Case]) -> set[Verdict]:
            return {self.outcomes[case][0] for case in cases if case in self.outcomes}

        self._settle(cases[0] for cases in by_operator)
        doubted = [(cases, _rivals(cases)) for cases in by_operator if verdicts(cases) <= {Verdict.REFUSED}]
        self._settle(case for _, rivals in doubted for case in rivals)
        lacking = [cases for cases, rivals in doubted if verdicts(rivals) <= {Verdict.REFUSED}]
        self._advance(sum(case not in self.outcomes for cases in lacking for case in cases))
        # What leaves the chip even at its plainest is worth the fewest runs.
        wordy = [cases for cases, rivals in doubted if _needs_defaults(cases, rivals, self.outcomes)]
        taken = [
            [case.with_defaults() for case in cases[1:]] if cases in wordy else cases
            for cases in by_operator
            if cases not in lacking
        ]
        for group in ([x for x in taken if (Verdict.FALLBACK in verdicts(x)) == flag] for flag in (False, True)):
            by_change: dict[str, list[Case]] = {}
            for case in itertools.chain.from_iterable(group):
                by_change.setdefault(case.change, []).append(case)
            for change, cases in by_change.items():
                self._settle(cases, is_one_change=bool(change))
        # Whether an attribute's absence is the cause shows only if the same call states it.
        failed = [
            x for cases in taken for x in cases if not x.change and verdicts([x]) & {Verdict.WRONG, Verdict.REFUSED}
        ]
        known = {case.call for case in self.outcomes}
        self._settle(twin for case in failed if (twin := case.with_defaults()).call not in known)

    def _settle(self, cases: Iterable[Case], *, is_one_change: bool = False) -> None:
        """A model holds more calls after each success, and fewer after each failure."""
        pending, new = [], dict.fromkeys(case for case in cases if case not in self.outcomes)
        self._asked |= new
        for case in new:
            if outcome := self._recalled(case):
                self.outcomes[case] = outcome
            elif case.expected is not None:
                pending.append(case)
                continue
            self._advance(1)
        size, recent = _MOST_CALLS_IN_A_MODEL // 4, list[Verdict]()
        while pending:
            last = recent[-_FAILURES_THAT_MAKE_A_RULE:]
            is_rule = len(last) == _FAILURES_THAT_MAKE_A_RULE and set(last) in ({Verdict.REFUSED}, {Verdict.FALLBACK})
            if is_one_change and is_rule and self._runs_left < self._unsettled:
                self._note(pending, (last[0], f"assumed, since {len(last)} operators in a row failed alike"))
                return
            size = size if self._runs_left > 0 else _MOST_CALLS_IN_A_MODEL
            batch = [case for case in pending if case.call.operator.opset == pending[0].call.operator.opset][:size]
            size = min(2 * size, _MOST_CALLS_IN_A_MODEL) if self._split(batch) else max(size // 2, 1)
            recent += [self.outcomes[case][0] for case in batch if case in self.outcomes]
            pending = [case for case in pending if case not in self.outcomes]

    def _split(self, batch: Sequence[Case], failure: Verdict | None = None) -> bool:
        """Settles the cases up to the first that is refused or leaves the chip. True if none did."""
        if failure is None or len(batch) == 1:
            outcomes = self._run(batch)
            failure = next((x for x, _ in outcomes if x in (Verdict.REFUSED, Verdict.FALLBACK)), None)
            if failure is None or len(batch) == 1:
                for case, outcome in zip(batch, outcomes, strict=True):
                    is_doubtful = outcome[0] == Verdict.WRONG and len(batch) > 1 and self._runs_left > 0
                    self._note([case], self._run([case])[0] if is_doubtful else outcome)
                return failure is None
        if self._runs_left <= 0:
            self._note(batch, (Verdict.REFUSED, "assumed, since it failed among others and the runs were used up"))
        elif self._split(batch[: len(batch) // 2]):
            self._split(batch[len(batch) // 2 :], failure)
        return False

    def _note(self, cases: Collection[Case], outcome: Outcome) -> None:
        self.outcomes |= dict.fromkeys(cases, outcome)
        if not outcome[1].startswith("assumed"):
            self._remember(cases, outcome)
        self._advance(len(cases))

    def _advance(self, count: int) -> None:
        self._unsettled -= count
        self._show(count)

    def _run(self, batch: Sequence[Case]) -> list[Outcome]:
        self._runs_left -= 1
        proto, feeds, expected = ModelProto(), dict[str, Any](), dict[str, Any]()
        for number, case in enumerate(batch):
            expected |= {f"c{number}_{name}": array for name, array in (case.expected or {}).items()}
            feeds |= {f"c{number}_{name}": array for name, array in case.feeds.items()}
            proto.MergeFrom(compose.add_prefix(case.proto, f"c{number}_"))
        del proto.opset_import[:-1]
        judgement, outcomes = self._judge(Model(proto, "probe"), feeds, expected), []
        self.precision = min(self.precision, judgement.precision.name)
        for number in range(len(batch)):
            problems = (each.problem for name, each in judgement.differences.items() if name.startswith(f"c{number}_"))
            problem = next(filter(None, problems), None)
            outcomes.append((Verdict.WRONG, problem) if problem else (judgement.verdict_on_the_rest, judgement.message))
        return outcomes

    def _text(self, opsets: range, is_dynamic: bool, is_partial: bool) -> str:
        by_kind: dict[str, list[Case]] = {}
        for case in filter(self.outcomes.__contains__, self._asked):
            by_kind.setdefault(case.kind, []).append(case)
        entries = [entry for cases in by_kind.values() for entry in self._entries(cases)]
        lacking = {entry.operator for entry in entries if entry.key == "refuse" and not entry.traits}
        counts = Counter(verdict for verdict, _ in self.outcomes.values())
        tally = ", ".join(f"{counts[verdict]} {verdict.name.lower()}" for verdict in Verdict)
        fields: dict[str, Any] = {"format": 1, "checked": "run", "opsets": f"{opsets[0]}..{opsets[-1]}"}
        fields |= {"static_shapes": True} if not is_dynamic else {}
        fields |= {"precision": self.precision} if self.precision != "float32" else {}
        # What was not asked about is not held against the toolchain.
        fields["operators"] = "*" if is_partial else sorted({"Constant", *by_kind.keys() - lacking})
        tables = as_tables([entry for entry in entries if is_partial or entry.operator not in lacking])
        return target_text(f"Written by `onnx-prism probe` from {len(self.outcomes)} calls: {tally}.", fields, tables)

    def _entries(self, cases: Sequence[Case]) -> list[Entry]:
        entries: list[Entry] = []
        calls = {verdict: [x.call for x in cases if self.outcomes[x][0] == verdict] for verdict in Verdict}
        for verdict in Verdict.WRONG, Verdict.REFUSED, Verdict.FALLBACK:
            passed = calls[Verdict.RIGHT] + calls[Verdict.FALLBACK] * (verdict != Verdict.FALLBACK)
            for case in (case for case in cases if self.outcomes[case][0] == verdict):
                left = [call for call in calls[verdict] if not any(entry.covers(call) for entry in entries)]
                if case.call in left:
                    traits = simplest(case.call, left, passed, is_silent=verdict == Verdict.WRONG)
                    entries.append(Entry(verdict.value, case.kind, traits, self._reason(*self.outcomes[case])))
        return entries

    def _reason(self, verdict: Verdict, evidence: str) -> str:
        if evidence and (self._quotes or evidence.startswith(("assumed", "it crashed"))):
            return first_line(re.sub(r"(\.\d{4})\d+", r"\1", evidence), 80)
        return _REASONS[verdict]


def _needs_defaults(cases: Sequence[Case], rivals: Sequence[Case], outcomes: Mapping[Case, Outcome]) -> bool:
    """Whether the plainest call runs once it states every attribute."""
    stated = cases[0].with_defaults().call
    return any(case.call == stated and outcomes[case][0] != Verdict.REFUSED for case in rivals if case in outcomes)


def _rivals(cases: Sequence[Case]) -> list[Case]:
    """Other samples, and the plainest in another rank and type, as a target that lacks floats or images may take."""
    samples = [case for case in cases[1:] if not case.change and case.call.operator == cases[0].call.operator]
    stated = [twin] if (twin := cases[0].with_defaults()).call != cases[0].call else []
    return [
        *stated,
        *samples[:: max(len(samples) // 2, 1)][:2],
        *(case for case in cases if case.change in ("rank 2", "int32")),
    ]
