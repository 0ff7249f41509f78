"""What the plugin adds to a pytest run that uses no model, in CPU time of the whole process.

    python benchmarks/startup.py [--rounds 100]

Each side has a venv of its own. `-p no:` would hide part of the cost, since pytest lists the files
of every installed plugin, blocked or not. Hypothesis, a dependency, is a plugin too. The sides run
at once on one core, so that a change in the machine's speed falls on all alike.
"""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import venv
from importlib.metadata import version
from pathlib import Path

LIMIT_MS = 15
PYTEST, HYPOTHESIS = (f"{name}=={version(name)}" for name in ("pytest", "hypothesis"))
# The arguments of each `pip install`. A run with no model never imports the other dependencies.
SIDES = {
    "pytest": [[PYTEST]],
    "+ hypothesis": [[PYTEST, HYPOTHESIS]],
    "+ modelhealth": [[PYTEST, HYPOTHESIS], ["--no-deps", Path(__file__).resolve().parents[1]]],
}


def make_python(folder, installs):
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    for arguments in installs:
        pip = [sys.executable, "-m", "pip", "--python", python]
        subprocess.run([*pip, "install", "-qq", *arguments], check=True)
    return python


def time_together(pythons, project):
    # No PYTHON* or PYTEST* setting may switch off cached bytecode or plugins.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PY")}
    setting = {"cwd": project, "env": environment, "stdout": subprocess.DEVNULL}
    runs = [subprocess.Popen([python, "-m", "pytest"], **setting) for python in pythons]
    for run in runs:
        _, run.returncode, usage = os.wait4(run.pid, 0)
        if run.returncode:
            raise subprocess.CalledProcessError(run.returncode, run.args)
        yield (usage.ru_utime + usage.ru_stime) * 1000


def interleave(folder, rounds):
    """The times of each side, after a warm-up. The order flips with each round."""
    pythons = {side: make_python(folder / str(i), SIDES[side]) for i, side in enumerate(SIDES)}
    (project := folder / "project").mkdir()
    (project / "test_plain.py").write_text("def test_plain():\n    assert 1 + 1 == 2\n")
    times = {side: [] for side in SIDES}
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for turn in range(rounds + 1):
        order = sorted(SIDES, reverse=bool(turn % 2))
        for side, ms in zip(order, time_together(map(pythons.get, order), project), strict=True):
            times[side].append(ms)
    return {side: values[1:] for side, values in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=100, help="runs of each side, at least 2")
    rounds = parser.parse_args().rounds
    if rounds < 2:
        parser.error("--rounds must be at least 2")
    with tempfile.TemporaryDirectory() as folder:
        times = interleave(Path(folder), rounds)
    print(f"Python {platform.python_version()}, {PYTEST}, {HYPOTHESIS}, {rounds} rounds")
    for side, values in times.items():
        print(f"{side:14} median {statistics.median(values):.1f} ms, least {min(values):.1f} ms")
    pairs = zip(times["+ modelhealth"], times["+ hypothesis"], strict=True)
    low, median, high = statistics.quantiles(ours - without for ours, without in pairs)
    print(f"The plugin adds {median:.1f} ms (quartiles {low:.1f} to {high:.1f}; limit {LIMIT_MS}).")
    return median > LIMIT_MS


if __name__ == "__main__":
    sys.exit(main())
