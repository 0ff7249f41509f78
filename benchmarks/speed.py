"""Time and peak memory of three Adam steps under each tool, as ratios over the bare steps.

The peers are optional: benchmarks/requirements.txt says how to install them.
"""

import argparse
from statistics import median

from timing import interleave, print_table, setting
from tools import TOOLS
from workloads import WORKLOADS

HEADER = ["tool", "best ms", "time", "time (medians)", "peak MB", "memory", "remark"]


def row(name, result, bare):
    if not (result.seconds and bare.seconds):
        return [name, *"-----", result.remark]
    return [
        name,
        f"{min(result.seconds) * 1e3:.1f}",
        f"{min(result.seconds) / min(bare.seconds):.2f}x",
        f"{median(result.seconds) / median(bare.seconds):.2f}x",
        f"{result.peak_mb:.0f}",
        f"{result.peak_mb / bare.peak_mb:.2f}x",
        result.remark,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds (default: 5)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    tools = {name: TOOLS[name] for name in ["bare", *arguments.tools]}

    print(setting(), f"Process CPU time of {arguments.rounds} interleaved rounds.\n")
    print_table(["tool", "what it records"], [[name, tool.__doc__] for name, tool in tools.items()])
    for workload in arguments.workloads:
        make = WORKLOADS[workload]
        print(f"\n{workload}: {make.__doc__}\n", flush=True)
        results = interleave({name: (tool, make) for name, tool in tools.items()}, arguments.rounds)
        print_table(HEADER, [row(name, results[name], results["bare"]) for name in tools])


if __name__ == "__main__":
    main()
