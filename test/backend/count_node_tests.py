"""Counts the numeric node tests of ONNX that reach the target `core`, or that pass compiled."""

import argparse
import sys
from collections import Counter

from support import compiled_coverage, core_coverage
from support.node_tests import maths_cases

ROUTES = {"core": core_coverage.verdicts, "compiled": compiled_coverage.verdicts}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("route", choices=ROUTES)
    verdicts, counts = ROUTES[parser.parse_args().route], Counter()
    for name, outcome, reason in verdicts(maths_cases().values()):
        counts[outcome] += 1
        if outcome != "right":
            print(f"{name}: {outcome}: {' '.join(reason.split())}", flush=True)
    right, total = counts["right"], counts.total()
    print(f"{right} of {total} right ({right / total:.1%}), {counts['refused']} refused, {counts['wrong']} wrong")
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
