"""Counts the right rewrites that `verify` rejects, and the mutants of them that it catches."""

import functools
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from support import census

SAMPLES_OF_A_KIND, TRIES_ON_A_SAMPLE, TRIES_ON_A_MODEL = 2, 1, 2


def verdicts(subject):
    is_model = subject in census.NAMES
    pairs = census.model_pairs([subject]) if is_model else census.sample_pairs(subject, SAMPLES_OF_A_KIND)
    return list(census.verdicts(pairs, TRIES_ON_A_MODEL if is_model else TRIES_ON_A_SAMPLE))


def main():
    counts, show = Counter(), functools.partial(print, flush=True)
    with ProcessPoolExecutor() as pool:
        for found in pool.map(verdicts, sys.argv[1:] or [*census.KINDS, *census.NAMES]):
            for mutation, description, verdict in found:
                counts[mutation, verdict] += 1
                if verdict != ("differ" if mutation else "agree"):
                    show(f"{verdict}: {description}")
    for mutation in dict.fromkeys(mutation for mutation, _ in counts):
        listed = ", ".join(f"{count} {verdict}" for (kind, verdict), count in counts.items() if kind == mutation)
        show(f"{mutation or 'right rewrites'}: {listed}")
    mutants = Counter(verdict for mutation, verdict in counts.elements() if mutation)
    share = mutants["differ"] / max(mutants.total(), 1)
    show(f"{mutants['differ']} of {mutants.total()} mutants caught ({share:.1%}), {mutants['agree']} passed")
    return 1 if share < 0.99 or counts[None, "differ"] else 0


if __name__ == "__main__":
    sys.exit(main())
