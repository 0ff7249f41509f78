"""How time and memory grow with ten times the modules, and with ten times the steps.

Linear growth shows as a factor of 10 or less. Memory is the peak over that of a one-block model,
which leaves out the imports.
"""

import argparse
from functools import partial

from timing import interleave, print_table, setting
from tools import TOOLS
from workloads import residual

MEASURED = ("bare", "recording", "checking")
HEADER = ["tool", "modules", "steps", "best ms", "time growth", "MB", "memory growth", "remark"]


def rows(name, sizes, rounds):
    tiny = (4, 3)
    contenders = {size: (TOOLS[name], partial(residual, *size)) for size in [tiny, *sizes]}
    results = interleave(contenders, rounds)
    floor, base = results[tiny], results[sizes[0]]
    for size in sizes:
        result, label = results[size], [name, *map(str, size)]
        if not (result.seconds and base.seconds and floor.seconds):
            yield [*label, *"----", result.remark or floor.remark]
            continue
        added, base_added = result.peak_mb - floor.peak_mb, base.peak_mb - floor.peak_mb
        yield [
            *label,
            f"{min(result.seconds) * 1e3:.0f}",
            f"{min(result.seconds) / min(base.seconds):.1f}x",
            f"{added:.1f}",
            f"{added / base_added:.1f}x" if base_added >= 1 else "-",  # less is noise
            result.remark,
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modules", type=int, default=500, help="the smaller size (default: 500)")
    parser.add_argument("--steps", type=int, default=3, help="the shorter run (default: 3)")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=MEASURED)
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds (default: 3)")
    arguments = parser.parse_args()
    modules, steps, rounds = arguments.modules, arguments.steps, arguments.rounds
    if min(modules, steps, rounds) < 1:
        parser.error("--modules, --steps and --rounds must be at least 1")
    sizes = [(modules, steps), (10 * modules, steps), (modules, 10 * steps)]

    print(setting(), f"Process CPU time, best of {rounds} interleaved rounds.\n")
    print_table(HEADER, [row for name in arguments.tools for row in rows(name, sizes, rounds)])


if __name__ == "__main__":
    main()
