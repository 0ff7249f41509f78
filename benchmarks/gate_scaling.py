"""The gate's own cost by the size of the model, without the runs: python -m benchmarks.gate_scaling

Every layer is renamed and each block's projections are fused, so no path helps the alignment.
"""

import tempfile
import time
from pathlib import Path

import torch

from benchmarks.gate_changes import TEXT
from benchmarks.gate_models import Decoder
from pytest_modelhealth import examine
from pytest_modelhealth.dump.ranks import whole
from pytest_modelhealth.gate.baseline import read_baseline, write_baseline
from pytest_modelhealth.gate.comparison import Comparison
from pytest_modelhealth.gate.judgement import judge
from pytest_modelhealth.gate.reading import profile_of
from pytest_modelhealth.report.changes import findings_of
from pytest_modelhealth.report.entries import Entry
from pytest_modelhealth.report.html import html_report
from pytest_modelhealth.report.plot_data import plot_data
from pytest_modelhealth.report.text import Style


def record(edits, depth):
    return whole(examine(lambda: Decoder(edits, depth), checks=(), **TEXT).dump)


def measure(depth, path):
    before, after = record(set(), depth), record({"renamed", "fused", "no residual"}, depth)
    times = [time.process_time()]
    write_baseline(path, "test", profile_of(before))
    old = read_baseline(path)
    times.append(time.process_time())
    comparison = Comparison(old, profile_of(after))
    findings = findings_of(judge(comparison).causes, after, Style())
    assert findings and {finding.kind for finding in findings} == {"drift"}
    times.append(time.process_time())
    plots = plot_data(after, comparison, [findings[0].layer])
    page = html_report([Entry("test", "failed", plots=plots)])
    times.append(time.process_time())
    seconds = [f"{times[i + 1] - times[i]:.2f} s" for i in range(3)]
    sizes = [f"{size / 1000:,.0f} kB" for size in (path.stat().st_size, len(page))]
    return [f"{len(before.header.nodes):,}", *seconds, *sizes]


def main():
    torch.set_num_threads(1)
    print("| modules | write and read | align and judge | report | baseline | HTML |")
    print("| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for depth in (38, 96, 192, 385):
            print(f"| {' | '.join(measure(depth, Path(folder, 'baseline.json')))} |", flush=True)


if __name__ == "__main__":
    main()
