"""How often the gate fails an exact refactor, and how often it blocks and names a harmful change.

    python -m benchmarks.gate_accuracy [--trials 140] [--match TEXT]

A trial writes a baseline and gates the changed model against it, under a seed of its own. That
seed draws the batch and the real weights. The canonical weights are the same in all trials.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import torch

from benchmarks.gate_changes import HARMS, REFACTORS, judged

HARM_TRIALS = 3


def count_refactors(changes, trials, folder):
    totals = Counter()
    for change in changes:
        counts, example = Counter(), ""
        for seed in range(trials):
            result, findings = judged(change, seed, folder)
            is_whole = result["status"] in ("passed", "failed")
            counts[result["outcome"] if is_whole else result["status"]] += 1
            if findings:
                example = f" (seed {seed}, {findings[0].layer}: {findings[0].message:.120})"
        print(f"{change}: {dict(counts)}{example}", flush=True)
        totals += counts
    print(f"False failures: {totals['changed']} in {totals.total():,} trials. {dict(totals)}\n")


def count_harms(changes, trials, folder):
    blocked = named = 0
    for change in changes:
        found = (judged(change, seed, folder)[1] for seed in range(trials))
        culprits = [findings[0].layer for findings in found if findings]
        right = sum(map(change.blames, culprits))
        print(f"{change}: {right} of {trials} named, in {sorted(set(culprits))}", flush=True)
        blocked, named = blocked + len(culprits), named + right
    print(f"Harm: {blocked} blocked and {named} named in {len(changes) * trials} trials.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=140, help="for each refactor")
    parser.add_argument("--match", default="", help="only changes with this in their name")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    refactors, harms = ([x for x in one if arguments.match in str(x)] for one in (REFACTORS, HARMS))
    with tempfile.TemporaryDirectory() as folder:
        count_refactors(refactors, arguments.trials, Path(folder))
        count_harms(harms, min(HARM_TRIALS, arguments.trials), Path(folder))


if __name__ == "__main__":
    main()
