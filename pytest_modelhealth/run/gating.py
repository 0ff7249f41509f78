"""One test at the merge gate: its baseline, the further runs that doubt calls for, the verdict."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pytest_modelhealth.adapters.job import Callbacks
from pytest_modelhealth.checks import GATE_KINDS
from pytest_modelhealth.checks.verdict import Waiver, describe_waivers
from pytest_modelhealth.compare.values import Plan, Values
from pytest_modelhealth.dump.finding import Finding, Verdict
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.errors import ModelHealthError, add_note
from pytest_modelhealth.gate.baseline import read_baseline, write_baseline
from pytest_modelhealth.gate.comparison import Comparison, obstacle
from pytest_modelhealth.gate.exact import ByValue, complete
from pytest_modelhealth.gate.judgement import (
    Judgement,
    caveats,
    fixed_weights_note,
    judge,
    judge_structure,
    judge_with_reruns,
    sample,
    waiver_notes,
)
from pytest_modelhealth.gate.profile import Profile
from pytest_modelhealth.gate.reading import profile_of, values_of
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
        self._runs, self._outside = 1, _drawn_outside()
        self._accepted: list[str] = []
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
        self._on_rerun, seed = on_rerun, self._options.seed
        try:
            self._old = old = read_baseline(self._baseline.path)
        except ModelHealthError:
            old = None
        if old and self._repeats(old):
            return
        new = self._profile(seed)
        new.values = complete(new.values or Values(), partial(self._values, seed))
        if not new.has_values:
            new = sample(new, self._banded)
        if old and not new.has_values and self._differs_only_by_luck(old, new):
            return
        if old and not self._accepted:
            comparison, reason = Comparison(old, new), obstacle(old, new)
            is_exact = old.has_values and not reason
            causes = [] if is_exact else (judge_structure if reason else judge)(comparison).causes
            self._accepted = [*filter(None, [reason]), *(headline(x.finding()) for x in causes)]
        self._new = new

    def update(self, verdict: Verdict) -> Verdict:
        """Write what `measure` found, if it is not the old baseline again."""
        __tracebackhide__ = True
        old, new = self._old, self._new
        if new:
            write_baseline(self._baseline.path, self._baseline.test, new)
            status = "baseline updated" if old else "baseline written"
            self.result = self._result(status, f"Commit {self._baseline.shown}")
            self.result["accepted"] = self._accepted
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
            message = f"This run is not comparable with its baseline ({reason})."
            if self._baseline.accepted:
                self.result = self._result("accepted", self._baseline.accepted)
                self.result["outcome"], self.result["accepted"] = "changed", [reason]
            else:
                advice = (
                    f"Go back to the baseline's setting, or run {ACCEPT} to accept the new one."
                )
                self._refuse("not comparable", f"{message} {advice}")
            return verdict
        flow, tolerance = self._record.nodes_with_flow, self._options.tolerance
        if old.has_values:
            return self._conclude(self._by_value(old, new, self._waivers).judge(flow), verdict)
        judgement = judge_with_reruns(old, new, self._banded, tolerance, self._waivers, flow)
        return self._conclude(judgement, verdict)

    def _by_value(self, old: Profile, new: Profile, waivers: Sequence[Waiver]) -> ByValue:
        options, run = self._options, self._record.header.run
        outside = {values.outside for values in (old.values, new.values) if values}
        # A command is seeded from its first line. A function may use data drawn before the run.
        is_command = options.train is not None and not callable(options.train)
        is_seeded = is_command or (not run.same_batch and len(outside) == 1)
        return ByValue(
            old,
            new,
            partial(self._values, old.seed or 0),
            options.tolerance,
            waivers,
            batch_is_seeded=is_seeded and old.framework == new.framework,
            loss_is_ours=options.train is None,
        )

    def _conclude(self, judgement: Judgement, verdict: Verdict) -> Verdict:
        self.comparison, causes, allowed = judgement.comparison, judgement.causes, judgement.allowed
        near, unseen = judgement.approximations, "" if causes else judgement.unjudged
        status, message = self._summary(judgement)
        self.result = result = self._result(status, message)
        rows, first = rows_of(causes), next(iter((*causes, *allowed, *near)), None)
        result["changes"] = [list(row) for row in rows[:_MOST_ROWS]]
        result["changes_left_out"] = len(rows[_MOST_ROWS:])
        result["method"] = judgement.method
        result["outcome"] = (
            "changed" if causes or allowed else "approximated" if near else "unchanged"
        )
        if first:
            result["layer"], result["distance"] = first.layer, first.evidence.get("distance")
        result["renamed"] = sum(
            layer.name not in {one.name for one in olds}
            for olds, news in self.comparison.alignment.layers
            for layer in news
        )
        found = findings_of(causes, self._record, self._style)
        notes = waiver_notes(allowed, self._waivers)
        notes += (
            replace(one.finding(), level="note", message=f"approximated: {one.message}")
            for one in near
        )
        if found and self._baseline.accepted:
            result["status"], result["message"] = "accepted", self._baseline.accepted
            result["accepted"] = list(map(headline, found))
            notes, found = [*(replace(one, level="note") for one in found), *notes], []
        findings = (*verdict.findings, *found)
        return replace(
            verdict,
            findings=tuple(sorted(findings, key=_rank)) if causes else findings,
            notes=(*notes, *caveats(self.comparison, self._options.tolerance), *verdict.notes),
            skipped={**verdict.skipped, "drift": unseen} if unseen else verdict.skipped,
        )

    def _summary(self, judgement: Judgement) -> tuple[str, str]:
        status, old, advice = "passed", judgement.comparison.old, ""
        if old.values is None and judgement.comparison.new.has_values:
            advice = f" The baseline has version 1. To compare by value, run {ACCEPT}"
        elif old.values and not old.has_values:
            advice = f" It is not compared by value, as {old.values.missing}."
        if judgement.causes:
            status, message = "failed", "The model differs from its baseline"
        elif judgement.allowed:
            message = "What differs from the baseline is allowed"
        elif judgement.unjudged and judgement.method == "bands":
            status, message = (
                PARTLY_COMPARED,
                f"The structure is the baseline's, but {judgement.unjudged}",
            )
        elif judgement.unjudged:
            status, message = (
                PARTLY_COMPARED,
                f"No value differs. Not checked: {judgement.unjudged}",
            )
        elif judgement.approximations:
            layer = judgement.approximations[0].layer or "its own forward"
            message = f"The model approximates its baseline, in {layer}"
        elif judgement.method == "values":
            message = "The model matches its baseline"
        else:
            message = "The model is within the bands of its baseline"
        return status, f"{message} ({self._effort()}).{advice}"

    def _repeats(self, old: Profile) -> bool:
        """Whether the file can stay. If not, this also finds what an update accepts."""
        __tracebackhide__ = True
        new = self._profile(old.seed or 0)
        if obstacle(old, new):
            return False
        if not old.has_values:
            is_upgrade = old.values is None and new.has_values
            return (
                not is_upgrade and old.outline() == new.outline() and Comparison(old, new).repeats()
            )
        by_value = self._by_value(old, new, ())
        judgement = by_value.judge()
        causes = (*judgement.causes, *judgement.approximations)
        self._accepted = [headline(cause.finding()) for cause in causes]
        # No file could repeat weights or data that were drawn outside the run.
        is_by_luck = not self._record.header.run.reinitialised or (
            judgement.method == "bands"
            and old.values
            and new.values
            and old.values.outside != new.values.outside
        )
        is_whole = by_value.has_same_start and judgement.method == "values"
        return not causes and old.outline() == new.outline() and bool(is_whole or is_by_luck)

    def _differs_only_by_luck(self, old: Profile, new: Profile) -> bool:
        """No file could be repeated by a model with randomness that the seed does not reach."""
        __tracebackhide__ = True
        if obstacle(old, new) or sorted(map(str, old.outline())) != sorted(map(str, new.outline())):
            return False
        comparison = Comparison(old, new)
        if comparison.moved or old.has_values:
            return False
        if comparison.unseeded:
            return True
        return not Comparison(new, self._banded(self._options.seed)).repeats()

    def _profile(self, seed: int) -> Profile:
        __tracebackhide__ = True
        record = self._record if seed == self._options.seed else self._rerun(seed, Plan())
        profile, run = replace(profile_of(record), seed=seed), record.header.run
        if self._options.train is not None and not run.reinitialised:
            profile.values = Values(missing="each run trains the same instance further")
        elif profile.values is None:
            is_torch = run.backend == "torch"
            profile.values = Values(
                missing="no call of it was seen" if is_torch else f"it is a {run.backend} model"
            )
        profile.values.outside = self._outside
        return profile

    def _banded(self, seed: int) -> Profile:
        __tracebackhide__ = True
        return replace(profile_of(self._rerun(seed, None)), seed=seed)

    def _values(self, seed: int, plan: Plan) -> Values:
        __tracebackhide__ = True
        return values_of(self._rerun(seed, plan)) or Values()

    def _rerun(self, seed: int, plan: Plan | None) -> Record:
        __tracebackhide__ = True
        self._runs += 1
        self._on_rerun(seed)
        options = replace(self._options, seed=seed, sketching=plan)
        try:
            return repeat(options, self._run_context, Callbacks())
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


def sketching(options: Options) -> Options:
    """The options of a gated test's own run."""
    return replace(options, sketching=Plan())


def _drawn_outside() -> int:
    """A checksum of the global generators, if anything outside a run has drawn from them."""
    fresh = torch.Generator().manual_seed(torch.initial_seed()).get_state()
    state: Any = np.random.get_state()
    is_untouched = torch.equal(fresh, torch.get_rng_state()), state[2] >= len(state[1]) - 1
    words = torch.get_rng_state().numpy(), np.append(state[1], state[2])
    used = (one.tobytes() for one, unused in zip(words, is_untouched, strict=True) if not unused)
    return zlib.crc32(b"".join(used))
