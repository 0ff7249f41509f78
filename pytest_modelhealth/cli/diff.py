"""`modelhealth diff A B`."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_modelhealth.errors import ModelHealthError

if TYPE_CHECKING:
    from pytest_modelhealth.dump.records import Record
    from pytest_modelhealth.gate.profile import Profile

HELP = "Show what changed between two dumps or baselines. It needs no torch."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A", help="a dump's folder, or a baseline's JSON file")
    parser.add_argument("after", metavar="B", help="the same, after the change")
    parser.add_argument("--tolerance", metavar="FACTOR", help="widen the band by this factor")
    parser.add_argument("--all", action="store_true", help="show every row that changed")


def run(arguments: argparse.Namespace) -> int:
    from pytest_modelhealth.dump.finding import Verdict
    from pytest_modelhealth.gate.comparison import Comparison, obstacle
    from pytest_modelhealth.gate.exact import ByValue
    from pytest_modelhealth.gate.judgement import judge
    from pytest_modelhealth.report.changes import findings_of
    from pytest_modelhealth.report.findings import verdict_text
    from pytest_modelhealth.report.text import Style, counted
    from pytest_modelhealth.spec.options import validated

    tolerance = validated({"tolerance": arguments.tolerance})["tolerance"]
    (old, _), (new, record) = _read(Path(arguments.before)), _read(Path(arguments.after))
    if reason := obstacle(old, new):
        raise ModelHealthError(f"A and B are not comparable ({reason}). Record them the same way.")
    style = Style.of(sys.stdout, complete=arguments.all)
    sides = [_describe("A", arguments.before, old), _describe("B", arguments.after, new)]
    if old.has_values and new.has_values and not Path(arguments.before).is_dir():  # it has rounding
        judgement = ByValue(old, new, None, tolerance).judge()
        sides += [f"Not compared: {judgement.unjudged}."] * bool(judgement.unjudged)
    else:
        old, new = replace(old, values=None), replace(new, values=None)
        if min(old.seeds, new.seeds) == 1 and old.same_start(new):
            old, new = old.own_run(), new.own_run()
        judgement = judge(Comparison(old, new, tolerance))
        if unseeded := judgement.comparison.unseeded:
            sides.append(f"They differ in the {unseeded}, so only a large change shows.")
    findings = findings_of(judgement.causes, record, style)
    conclusion = f"{counted(len(findings), 'finding')}." if findings else "No change beyond noise."
    blocks = [
        style.plain("\n".join(sides)),
        verdict_text(Verdict(tuple(findings)), {}, style),
        style.paint(conclusion, "red" if findings else "green"),
    ]
    print("\n\n".join(filter(None, blocks)))
    return 1 if findings else 0


def _read(path: Path) -> tuple[Profile, Record | None]:
    from pytest_modelhealth.dump.analyzer import DumpAnalyzer
    from pytest_modelhealth.dump.ranks import whole
    from pytest_modelhealth.gate.baseline import read_baseline
    from pytest_modelhealth.gate.reading import profile_of

    if not path.exists():
        raise ModelHealthError(f"{path} does not exist. Pass a dump's folder or a baseline file.")
    if not path.is_dir():
        return read_baseline(path), None
    record = whole(DumpAnalyzer(path))
    return profile_of(record), record


def _describe(side: str, path: str, profile: Profile) -> str:
    from pytest_modelhealth.report.text import counted

    counts = counted(len(profile.layers), "layer"), counted(profile.seeds, "seed")
    return f"{side}: {path} ({', '.join(counts)}, {profile.framework} on {profile.device})"
