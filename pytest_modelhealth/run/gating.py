"""One test at the merge gate: its baseline, the further runs that doubt calls for, the verdict."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pytest_modelhealth.adapters.job import Callbacks
from pytest_modelhealth.checks import GATE_KINDS
from pytest_modelhealth.checks.verdict import describe_waivers
from pytest_modelhealth.dump.finding import Finding, Verdict
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.errors import ModelHealthError, add_note
from pytest_modelhealth.gate.baseline import read_baseline, write_baseline
from pytest_modelhealth.gate.causes import Cause, Change, values_of
from pytest_modelhealth.gate.comparison import Comparison, obstacle
from pytest_modelhealth.gate.judgement import (
    Judgement,
    caveats,
    fixed_weights_note,
    judge,
    judge_structure,
    judge_with_reruns,
    sample,
    unjudged,
    waiver_notes,
)
from pytest_modelhealth.gate.profile import Profile
from pytest_modelhealth.gate.reading import profile_of
from pytest_modelhealth.gate.shifts import Shift
from pytest_modelhealth.report.changes import findings_of, rows_of
from pytest_modelhealth.report.entries import (
    ACCEPT,
    NOT_COMPARED,
    NOT_GATED,
    PARTLY_COMPARED,
    GateResult,
)
from pytest_modelhealth.report.findings import headline
from pytest_modelhealth.report.text import Style, counted
from pytest_modelhealth.run.context import RunContext
from pytest_modelhealth.run.examine import repeat
from pytest_modelhealth.spec.options import Options

_MOST_ROWS = 25
# These checks say that a scale is off. The gate knows what changed, so its finding goes first.
_SYMPTOMS_OF_DRIFT = (
    "vanishing-gradient",
    "exploding",
    "dead-units",
    "saturated-units",
    "collapsed-output",
    "unstable-step",
    "initial-loss",
    "watchpoint",
)
# Over seeds, ln(RMS) of n random values around zero spreads by more than this over the root of n.
_SPREAD_OF_NOISE = 0.2


@dataclass(frozen=True)
class Baseline:
    path: Path
    test: str  # as the file names it
    shown: str  # the path in messages
    orphans: Sequence[str]  # where it is missing: the project's baselines whose test is gone
    accepted: str = ""  # why any drift and change of structure is to pass, as a note


class Gate:
    """`record` is of the test's own run."""

    def __init__(
        self,
        baseline: Baseline,
        record: Record,
        options: Options,
        context: RunContext,
        style: Style,
    ) -> None:
        self._baseline, self._record, self._options = baseline, record, options
        self._run_context, self._style = context, style
        allows = [allow for allow in options.allow if allow.kind in GATE_KINDS]
        self._waivers = describe_waivers(allows, record.header)
        self._on_rerun: Callable[[int], None] = lambda seed: None
        self._runs = 1
        self._old: Profile | None = None
        self._new: Profile | None = None  # what an update will write
        self.comparison: Comparison | None = None
        self.refusal: str | None = None  # why the test must fail, other than for a finding
        self.result = self._result("not updated", "The test did not pass.")

    def check(self, verdict: Verdict, on_rerun: Callable[[int], None]) -> Verdict:
        """The checks' verdict, with what the gate finds."""
        __tracebackhide__ = True
        self._on_rerun = on_rerun
        path, shown, orphans = self._baseline.path, self._baseline.shown, self._baseline.orphans
        if path.exists():
            try:
                old = read_baseline(path)
            except ModelHealthError as error:
                self._refuse("damaged baseline", str(error).replace(str(path), shown))
            else:
                return self._compare(old, verdict)
        elif orphans:
            message = (
                f"This test has no baseline, and {orphans[0]} has no test. If the test was moved, "
                f"move its baseline along. Else run {ACCEPT} and commit the result."
            )
            self._refuse("no baseline", message)
        elif path.parent.is_dir():
            message = (
                f"This test has no baseline, and the tests beside it are gated: {shown} is "
                f"missing. If the test is new or renamed, run {ACCEPT} and commit the file."
            )
            self._refuse("no baseline", message)
        else:
            self.result = self._result(NOT_GATED, f"To write a baseline, run {ACCEPT}")
        return verdict

    def measure(self, on_rerun: Callable[[int], None]) -> None:
        """Make the runs that `update` needs."""
        __tracebackhide__ = True
        self._on_rerun = on_rerun
        try:
            self._old = old = read_baseline(self._baseline.path)
        except ModelHealthError:
            old = None
        if not (old and self._repeats(old)):
            new = sample(self._profile(self._options.seed), self._profile)
            self._new = None if old and self._differs_only_by_luck(old, new) else new

    def update(self, verdict: Verdict) -> Verdict:
        """Write what `measure` found, if it is not the old baseline again."""
        __tracebackhide__ = True
        old, new = self._old, self._new
        if new:
            write_baseline(self._baseline.path, self._baseline.test, new)
            status = "baseline updated" if old else "baseline written"
            self.result = self._result(status, f"Commit {self._baseline.shown}")
            self.result["accepted"] = _changes(old, new) if old else []
        elif old:
            self.result = self._result("baseline unchanged", f"It took {self._effort()}.")
        notes = fixed_weights_note(kept) if (kept := new or old) else []
        return replace(verdict, notes=(*notes, *verdict.notes))

    def _compare(self, old: Profile, verdict: Verdict) -> Verdict:
        __tracebackhide__ = True
        new = self._profile(self._options.seed)
        if any(finding.kind == "nonfinite" for finding in verdict.findings):
            judgement = judge_structure(Comparison(old, new), self._waivers)
            self.result = self._result(NOT_COMPARED, "The run is not finite.")
            return self._conclude(judgement, verdict) if judgement.causes else verdict
        if old.seed != new.seed and not obstacle(old, new, shapes=False):
            new = self._profile(old.seed or 0)
        if reason := obstacle(old, new):
            message = (
                f"This run is not comparable with its baseline ({reason}). Go back to the "
                f"baseline's setting, or run {ACCEPT} to accept the new one."
            )
            self._refuse("not comparable", message)
            return verdict
        judgement = self._judge(old, new, self._profile)
        if judgement.causes or not (undone := self._undoable(judgement)):
            return self._conclude(judgement, verdict)
        # A new initialisation moves all behind it. With the old one back, the rest is seen again.
        rerun = partial(self._rerun, callbacks=_OldInitialisation(undone, old.same_start(new)))
        return self._conclude(self._judge(old, rerun(old.seed or 0), rerun), verdict, undone)

    def _judge(self, old: Profile, new: Profile, run: Callable[[int], Profile]) -> Judgement:
        __tracebackhide__ = True
        flow = self._record.nodes_with_flow
        return judge_with_reruns(old, new, run, self._options.tolerance, self._waivers, flow)

    def _undoable(self, judgement: Judgement) -> list[Cause]:
        run = self._record.header.run
        is_ours = run.backend == "torch" and run.reinitialised and self._options.train is None
        return [cause for cause in judgement.allowed if is_ours and cause.change is Change.INIT]

    def _conclude(
        self, judgement: Judgement, verdict: Verdict, undone: Sequence[Cause] = ()
    ) -> Verdict:
        self.comparison, causes = judgement.comparison, judgement.causes
        again = {cause.shift.subject for cause in undone if cause.shift}
        allowed = [*undone]
        allowed += (
            cause
            for cause in judgement.allowed
            if not (cause.change is Change.INIT and cause.shift and cause.shift.subject in again)
        )
        unseen = "" if causes else unjudged(self.comparison, judgement.allowed)
        if causes:
            status, message = "failed", "The model differs from its baseline"
        elif self.comparison.unseeded:
            status, message = PARTLY_COMPARED, f"The structure is the baseline's, but {unseen}"
        elif allowed:
            status, message = "passed", "What differs from the baseline is allowed"
        else:
            status, message = "passed", "The model matches its baseline"
        self.result = self._result(status, f"{message} ({self._effort()}).")
        rows = rows_of(causes)
        self.result["changes"] = [list(row) for row in rows[:_MOST_ROWS]]
        self.result["changes_left_out"] = len(rows[_MOST_ROWS:])
        self.result["method"] = "bands"
        self.result["outcome"] = "changed" if causes or allowed else "unchanged"
        self.result["layer"] = next((cause.layer for cause in (*causes, *allowed)), None)
        found = findings_of(causes, self._record, self._style)
        notes = waiver_notes(allowed, self._waivers)
        if found and self._baseline.accepted:
            self.result["status"], self.result["message"] = "accepted", self._baseline.accepted
            self.result["accepted"] = list(map(headline, found))
            notes, found = [*(replace(one, level="note") for one in found), *notes], []
        findings = (*verdict.findings, *found)
        return replace(
            verdict,
            findings=tuple(sorted(findings, key=_rank)) if causes else findings,
            notes=(*notes, *caveats(self.comparison, self._options.tolerance), *verdict.notes),
            skipped={**verdict.skipped, "drift": unseen} if unseen else verdict.skipped,
        )

    def _repeats(self, old: Profile) -> bool:
        __tracebackhide__ = True
        new = self._profile(old.seed or 0)
        if obstacle(old, new) or old.outline() != new.outline():
            return False
        return Comparison(old, new).repeats()

    def _differs_only_by_luck(self, old: Profile, new: Profile) -> bool:
        """No file could be repeated by a model with randomness that the seed does not reach."""
        __tracebackhide__ = True
        if obstacle(old, new) or sorted(map(str, old.outline())) != sorted(map(str, new.outline())):
            return False
        comparison = Comparison(old, new)
        if comparison.moved:
            return False
        if comparison.unseeded:
            return True
        return not Comparison(new, self._rerun(self._options.seed)).repeats()

    def _profile(self, seed: int) -> Profile:
        __tracebackhide__ = True
        if seed != self._options.seed:
            return self._rerun(seed)
        return replace(profile_of(self._record), seed=seed)

    def _rerun(self, seed: int, callbacks: Callbacks | None = None) -> Profile:
        __tracebackhide__ = True
        self._runs += 1
        self._on_rerun(seed)
        options = replace(self._options, seed=seed)
        try:
            record = repeat(options, self._run_context, callbacks or Callbacks())
            return replace(profile_of(record), seed=seed)
        except Exception as error:
            note = f"Raised in the gate's run under seed {seed}. Try --modelhealth-seed={seed}."
            add_note(error, note)
            raise

    def _refuse(self, status: str, message: str) -> None:
        self.refusal, self.result = message, self._result(status, message)

    def _effort(self) -> str:
        return counted(self._runs, "run")

    def _result(self, status: str, message: str) -> GateResult:
        return GateResult(
            status=status,
            message=message,
            baseline=self._baseline.shown,
            runs=self._runs,
            changes=[],
            changes_left_out=0,
            accepted=[],
            method="",
            outcome="",
            layer=None,
            distance=None,
            renamed=0,
        )


def _rank(finding: Finding) -> int:
    ranks = {"structure": 0, "drift": 2}
    return ranks.get(finding.kind, 3 if finding.kind in _SYMPTOMS_OF_DRIFT else 1)


def _changes(old: Profile, new: Profile) -> list[str]:
    """All that the gate would have failed or allowed."""
    comparison, reason = Comparison(old, new), obstacle(old, new)
    causes = (judge_structure if reason else judge)(comparison).causes
    return [*filter(None, [reason]), *(headline(cause.finding()) for cause in causes)]


class _OldInitialisation(Callbacks):
    """Gives parameters the size that they had in the baseline, where that size says enough."""

    def __init__(self, causes: Sequence[Cause], differs_only_in_scale: bool) -> None:
        self._shifts = [cause.shift for cause in causes if cause.shift]
        self._differs_only_in_scale = differs_only_in_scale

    def run_start(self, model: Any, options: Options) -> None:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for shift in self._shifts:
            tensor = parameters.get(shift.subject)
            if not (tensor is None or torch.nn.parameter.is_lazy(tensor)):
                self._restore(tensor.data, shift)

    def _restore(self, tensor: torch.Tensor, shift: Shift) -> None:
        before, after = values_of(shift)
        if tensor.numel() != shift.size:  # it was split or fused
            return
        if not before:
            tensor.zero_()
        elif after and (self._differs_only_in_scale or tensor.squeeze().ndim > 1):
            tensor.mul_(before / after)
        elif shift.before.spread * math.sqrt(shift.size) > _SPREAD_OF_NOISE:
            tensor.normal_(std=before)
