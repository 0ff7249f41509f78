"""Measures process CPU time and peak memory, with a process for each contender.

Separate processes keep the peaks apart, and keep a tool that patches torch from slowing the rest.
Each is a program of its own, since torchlens does not support multiprocessing.
"""

import ctypes
import gc
import os
import pickle
import platform
import resource
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from pytest_modelhealth.adapters.kernel import describe


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)
    peak_mb: float = 0.0
    remark: str = ""


def setting():
    return (
        f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}, "
        f"one thread, statistics by {describe()}."
    )


def _peak_mb():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # Linux hands ru_maxrss down from the parent process.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10


def _timed(function, *arguments):
    torch.manual_seed(0)
    gc.collect()
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def _run_once(tool, make_workload):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    work = make_workload()
    seconds, remark = _timed(tool, work)
    peak = _peak_mb()
    return seconds, _timed(work.build)[0], peak, remark or ""


def _why(error):
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed"
    return f"failed with {type(error).__name__}: {str(error).partition(chr(10))[0][:80]}"


def _steady_allocator(*, keep_freed):
    """Stop glibc from tuning itself, which moves the time of one process by tens of percent.

    The warm-up gives freed tensors back, so its peak is live memory. Timed rounds keep them.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
        settings = {trim_threshold: -1, mmap_max: 0} if keep_freed else {mmap_threshold: 1 << 16}
        for name, value in settings.items():
            ctypes.CDLL(None).mallopt(name, value)


def _serve():
    """The worker: run each contender that arrives, and answer with its figures or its failure."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a tool prints is no answer
    _steady_allocator(keep_freed=False)
    with suppress(EOFError):
        while True:
            contender = pickle.load(sys.stdin.buffer)
            try:
                answer = _run_once(*contender)
            except Exception as error:
                answer = None, 0, 0, _why(error)
            _steady_allocator(keep_freed=True)
            pickle.dump(answer, answers)


def _ask(worker, contender):
    try:
        pickle.dump(contender, worker.stdin)
        worker.stdin.flush()
        return pickle.load(worker.stdout)
    except EOFError:
        return None, 0, 0, f"its process ended with status {worker.wait()}"


def interleave(contenders, rounds):
    """Run each `(tool, make_workload)` in turn, `rounds` times after one warm-up round.

    A contender that cannot run has no `seconds`, and its remark says why.
    """
    results = {name: Result() for name in contenders}
    builds = defaultdict(list)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(subprocess.Popen([sys.executable, __file__], **pipes))
            for name in contenders
        }
        for turn in range(rounds + 1):
            for name, worker in list(workers.items()):
                seconds, building, peak, results[name].remark = _ask(worker, contenders[name])
                if seconds is None:
                    results[name].seconds.clear()
                    del workers[name]
                elif turn:
                    results[name].seconds.append(seconds)
                    builds[contenders[name][1]].append(building)
                else:
                    results[name].peak_mb = peak
    # A plain build is no part of the steps. What a tool adds to the build is the tool's own cost.
    for name, result in results.items():
        result.seconds = [total - min(builds[contenders[name][1]]) for total in result.seconds]
    return results


def print_table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    _serve()
