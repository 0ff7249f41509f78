"""What the plugin adds to a pytest run that uses no model, in CPU time of the whole process.

    python benchmarks/startup.py [--rounds 100] [--python PATH]

Each side has a venv of its own. `-p no:` would hide part of the cost, since pytest lists the files
of every installed plugin, blocked or not. Hypothesis, a dependency, is a plugin too. The sides run
at once on one core, so that a change in the machine's speed falls on all alike. The control is a
twin of the baseline: what it seems to add is the method's error.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

PYTEST, HYPOTHESIS = (f"{name}=={version(name)}" for name in ("pytest", "hypothesis"))
# The arguments of each `pip install`. A run with no model never imports the other dependencies.
SIDES = {
    "baseline": [[PYTEST, HYPOTHESIS]],
    "no hypothesis": [[PYTEST]],
    "control": [[PYTEST, HYPOTHESIS]],
    "modelhealth": [[PYTEST, HYPOTHESIS], ["--no-deps", Path(__file__).resolve().parents[1]]],
}
# In this order: pytest caches bytecode of its own for plugins, and a fresh install has none yet.
INSTALLS = {"First run of an install": {"PYTHONDONTWRITEBYTECODE": "1"}, "Later runs": {}}


def make_python(base, folder, installs):
    subprocess.run([base, "-m", "venv", "--without-pip", folder], check=True)
    python = folder / "bin/python"
    for arguments in installs:
        pip = [sys.executable, "-m", "pip", "--python", python]
        subprocess.run([*pip, "install", "-qq", *arguments], check=True)
    return python


def time_together(pythons, project, variables):
    # No PYTHON* or PYTEST* setting of the caller may switch off cached bytecode or plugins.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PY")}
    setting = {"cwd": project, "env": environment | variables, "stdout": subprocess.DEVNULL}
    runs = [subprocess.Popen([python, "-m", "pytest"], **setting) for python in pythons]
    for run in runs:
        _, run.returncode, usage = os.wait4(run.pid, 0)
        if run.returncode:
            raise subprocess.CalledProcessError(run.returncode, run.args)
        yield (usage.ru_utime + usage.ru_stime) * 1000


def interleave(pythons, project, variables, rounds):
    """The times of each side, after a warm-up. Each round starts them in another order."""
    times, shuffler = {side: [] for side in SIDES}, random.Random(0)
    for _ in range(rounds + 1):
        order = shuffler.sample(list(SIDES), len(SIDES))
        measured = time_together(map(pythons.get, order), project, variables)
        for side, ms in zip(order, measured, strict=True):
            times[side].append(ms)
    return {side: values[1:] for side, values in times.items()}


def show(title, times):
    """Print each side's difference from the baseline."""
    baseline = times.pop("baseline")
    print(f"{title}: the baseline takes {statistics.median(baseline):.0f} ms")
    for side, values in times.items():
        differences = (ours - base for ours, base in zip(values, baseline, strict=True))
        low, median, high = statistics.quantiles(differences)
        print(f"  {side:14}{median:+6.1f} ms (quartiles {low:+.1f} to {high:+.1f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=100, help="runs of each side, at least 2")
    parser.add_argument("--python", default=sys.executable, help="the interpreter to measure")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    name = subprocess.check_output([options.python, "--version"], text=True).strip()
    print(f"{name}, {PYTEST}, {HYPOTHESIS}, {options.rounds} rounds")
    with tempfile.TemporaryDirectory() as folder:
        pythons = {
            side: make_python(options.python, Path(folder, str(i)), SIDES[side])
            for i, side in enumerate(SIDES)
        }
        (project := Path(folder, "project")).mkdir()
        (project / "test_plain.py").write_text("def test_plain():\n    assert 1 + 1 == 2\n")
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        for title, variables in INSTALLS.items():
            show(title, interleave(pythons, project, variables, options.rounds))


if __name__ == "__main__":
    main()
