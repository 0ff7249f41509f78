"""How often the gate fails a harmless change, and how often it blocks and names a harmful one.

    python -m benchmarks.gate_accuracy [--trials 200] [--pool 48]

Each model is really run under a pool of seeds. A trial draws 16 of them for the baseline and 16
others for the changed code, so no trial gains from a seed in common, and trials share runs.
"""

import argparse
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from benchmarks.gate_changes import FAMILIES, HARMS, REFACTORS, Change, profile
from pytest_modelhealth.gate.comparison import Comparison
from pytest_modelhealth.gate.judgement import judge, judge_structure
from pytest_modelhealth.gate.profile import SEEDS, Band

HARM_TRIALS = 10


class Pool:
    """Gives what `Profile.include` would for any of its seeds, in a small part of the time."""

    def __init__(self, family, edits, size):
        self.runs = [profile(family, edits, seed) for seed in range(size)]
        cells = [
            {
                (owner, key): band.mean
                for owner, one in run._all_bands()
                for key, band in one.items()
            }
            for run in self.runs
        ]
        self._columns = list(dict.fromkeys(column for run in cells for column in run))
        self._values = np.array([[run.get(key, np.nan) for key in self._columns] for run in cells])

    def merged(self, seeds):
        values = np.ma.masked_invalid(self._values[seeds])
        numbers = values.mean(0), values.std(0, ddof=1).filled(0), values.count(0), values[0]
        bands = {owner: {} for owner, _ in self._columns}
        for (owner, key), *band in zip(self._columns, *(x.tolist() for x in numbers), strict=True):
            if band[2]:
                bands[owner][key] = Band(*band)
        first, second = (self.runs[seed] for seed in seeds[:2])
        layers = [
            replace(
                layer,
                weights=[replace(x, bands=bands["weight", x.name]) for x in layer.weights],
                bands=bands.get(("layer", layer.name), {}),
            )
            for layer in first.layers
        ]
        return replace(
            first,
            seeds=len(seeds),
            weights=first.weights.including(second.weights),
            batch=first.batch.including(second.batch),
            layers=layers,
            bands=bands["run", ""],
        )


def verdicts(change, trials, pool_size):
    """The causes that the gate finds in each trial."""
    before = pool_of(change.family, change.common, pool_size)
    after = Pool(change.family, change.common + change.edits, pool_size) if change.edits else before
    random = np.random.default_rng(0)
    for _ in range(trials):
        seeds = random.permutation(pool_size)
        old, others = before.merged(seeds[:SEEDS]), seeds[SEEDS : 2 * SEEDS]
        at_once = judge_structure(Comparison(old, after.runs[others[0]])).causes
        yield at_once or judge(Comparison(old, after.merged(others))).causes


pool_of = cache(Pool)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=200, help="for each harmless change")
    parser.add_argument("--pool", type=int, default=48, help=f"seeds, {2 * SEEDS} or more")
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    harmless, failures = [*(Change(family, ()) for family in FAMILIES), *REFACTORS], 0
    for change in harmless:
        failed = [one for one in verdicts(change, arguments.trials, arguments.pool) if one]
        example = f" (such as {failed[0][0].layer}: {failed[0][0].message})" if failed else ""
        print(f"{change}: {len(failed)} of {arguments.trials} failed{example}", flush=True)
        failures += len(failed)
    print(f"False failures: {failures} in {len(harmless) * arguments.trials:,} trials.\n")

    blocked = named = 0
    for change in HARMS:
        culprits = [one[0].layer for one in verdicts(change, HARM_TRIALS, 2 * SEEDS) if one]
        right = sum(map(change.blames, culprits))
        print(f"{change}: {len(culprits)} blocked and {right} named of {HARM_TRIALS}", flush=True)
        blocked, named = blocked + len(culprits), named + right
    print(f"Harm: {blocked} blocked and {named} named in {len(HARMS) * HARM_TRIALS} trials.")


if __name__ == "__main__":
    main()
