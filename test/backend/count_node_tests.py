"""Counts the numeric node tests of ONNX that reach the target `core`, or that pass compiled."""

import argparse
import sys
from collections import Counter

from support import compiled_coverage, core_coverage


def verdicts(route):
    cases = core_coverage.maths_cases().values()
    if route == "compiled":
        return compiled_coverage.verdicts(cases)
    return ((case.name, *core_coverage.verdict(case)) for case in cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("route", choices=["core", "compiled"])
    counts = Counter()
    for name, outcome, reason in verdicts(parser.parse_args().route):
        counts[outcome] += 1
        if outcome != "right":
            print(f"{name}: {outcome}: {' '.join(reason.split())}", flush=True)
    right, total = counts["right"], counts.total()
    print(f"{right} of {total} right ({right / total:.1%}), {counts['refused']} refused, {counts['wrong']} wrong")
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
