"""One test at the merge gate: its baseline, the further runs that doubt calls for, the verdict."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_modelhealth.checks.waivers import describe_waivers
from pytest_modelhealth.dump.finding import GATE_KINDS, Finding, Verdict
from pytest_modelhealth.errors import ModelHealthError, add_note
from pytest_modelhealth.exam.examine import run
from pytest_modelhealth.exam.setting import Setting
from pytest_modelhealth.gate.baseline import read_baseline, write_baseline
from pytest_modelhealth.gate.caveats import caveats, fixed_weights_note
from pytest_modelhealth.gate.comparison import Comparison, obstacle
from pytest_modelhealth.gate.judgement import Judgement, judge_structure, judge_with_reruns, sample
from pytest_modelhealth.gate.profile import Profile
from pytest_modelhealth.gate.reading import profile_of
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.report.changes import findings_of, rows_of
from pytest_modelhealth.report.entries import ACCEPT
from pytest_modelhealth.report.result import NOT_GATED, GateResult
from pytest_modelhealth.report.words import counted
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
_NEEDED_TO_TRAIN = ("load_config", "model_options", "backend")


@dataclass(frozen=True)
class Baseline:
    path: Path
    test: str  # as the file names it
    shown: str  # the path in messages


class Gate:
    """Adds its findings and notes to the `Health` of the test's own run."""

    def __init__(
        self, baseline: Baseline, health: Health, options: Options, setting: Setting
    ) -> None:
        self._baseline, self._health, self._options = baseline, health, options
        self._setting = replace(setting, hook=_Unheard(setting.hook), dump_to=None)
        self._on_rerun: Callable[[int], None] = lambda seed: None
        self._runs = 1
        self.comparison: Comparison | None = None
        self.refusal: str | None = None  # why the test must fail, other than for a finding
        self.result = self._result("not updated", "The test did not pass.")

    def check(self, on_rerun: Callable[[int], None]) -> None:
        __tracebackhide__ = True
        self._on_rerun = on_rerun
        path, shown = self._baseline.path, self._baseline.shown
        if not path.parent.is_dir():
            self.result = self._result(NOT_GATED, f"To write a baseline, run {ACCEPT}")
        elif not path.exists():
            message = (
                f"This test has no baseline, and the tests beside it are gated: {shown} is "
                f"missing. If the test is new or renamed, run {ACCEPT} and commit the file."
            )
            self._refuse("no baseline", message)
        else:
            try:
                old = read_baseline(path)
            except ModelHealthError as error:
                self._refuse("damaged baseline", str(error).replace(str(path), shown))
            else:
                self._compare(old)

    def update(self, on_rerun: Callable[[int], None]) -> None:
        __tracebackhide__ = True
        self._on_rerun = on_rerun
        try:
            old = read_baseline(self._baseline.path)
        except ModelHealthError:
            old = None
        new = None
        if not (old and self._repeats(old)):
            new = sample(self._profile(self._options.seed), self._profile)
        if new and not (old and self._differs_only_by_luck(old, new)):
            write_baseline(self._baseline.path, self._baseline.test, new)
            status = "updated" if old else "written"
            self.result = self._result(f"baseline {status}", f"Commit {self._baseline.shown}")
        else:
            self.result = self._result("baseline unchanged", f"It took {self._effort()}.")
        if kept := new or old:
            self._add([], fixed_weights_note(kept))

    def _compare(self, old: Profile) -> None:
        __tracebackhide__ = True
        allows = [allow for allow in self._options.allow if allow.kind in GATE_KINDS]
        waivers = describe_waivers(allows, self._health._record.header)
        new = self._profile(self._options.seed)
        if any(finding.kind == "nonfinite" for finding in self._health.findings):
            judgement = judge_structure(Comparison(old, new), waivers)
            self.result = self._result("not compared", "The run is not finite.")
            if judgement.causes:
                self._conclude(judgement)
            return
        if old.seed != new.seed and not obstacle(old, new, shapes=False):
            new = self._profile(old.seed or 0)
        if reason := obstacle(old, new):
            message = (
                f"This run is not comparable with its baseline ({reason}). Go back to the "
                f"baseline's setting, or run {ACCEPT} to accept the new one."
            )
            self._refuse("not comparable", message)
            return
        self._conclude(judge_with_reruns(old, new, self._profile, self._options.tolerance, waivers))

    def _conclude(self, judgement: Judgement) -> None:
        self.comparison, causes = judgement.comparison, judgement.causes
        findings = findings_of(causes, self._health._record, self._health._context.style)
        self._add(findings, judgement.notes + caveats(self.comparison, self._options.tolerance))
        if causes:
            message = f"The model differs from its baseline ({self._effort()})."
        elif any(note.message.startswith("allowed") for note in judgement.notes):
            message = f"What differs from the baseline is allowed ({self._effort()})."
        else:
            message = f"The model matches its baseline ({self._effort()})."
        self.result = self._result("failed" if causes else "passed", message)
        rows = rows_of(causes)
        self.result["changes"] = [list(row) for row in rows[:_MOST_ROWS]]
        self.result["changes_left_out"] = len(rows[_MOST_ROWS:])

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
        is_own = seed == self._options.seed
        return replace(profile_of(self._health._record) if is_own else self._rerun(seed), seed=seed)

    def _rerun(self, seed: int) -> Profile:
        __tracebackhide__ = True
        self._runs += 1
        self._on_rerun(seed)
        options = replace(self._options, seed=seed, checks=(), watch=(), keep=None)
        try:
            return profile_of(run(options, self._setting)._record)
        except Exception as error:
            note = f"Raised in the gate's run under seed {seed}. Try --modelhealth-seed={seed}."
            add_note(error, note)
            raise

    def _add(self, findings: list[Finding], notes: list[Finding]) -> None:
        def rank(finding: Finding) -> int:
            ranks = {"structure": 0, "drift": 2}
            return ranks.get(finding.kind, 3 if finding.kind in _SYMPTOMS_OF_DRIFT else 1)

        context = self._health._context
        verdict = context.verdict
        together = (*verdict.findings, *findings)
        ordered = tuple(sorted(together, key=rank)) if findings else together
        context.verdict = Verdict(ordered, (*notes, *verdict.notes), verdict.skipped)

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
        )


class _Unheard:
    """The hooks of a rerun. Users' checks and callbacks hear only of the test's own run."""

    def __init__(self, hook: Any) -> None:
        self._hook = hook

    def __getattr__(self, name: str) -> Any:
        is_needed = name.removeprefix("pytest_modelhealth_") in _NEEDED_TO_TRAIN
        return getattr(self._hook, name) if is_needed else _NoListener()


class _NoListener:
    def __call__(self, **arguments: Any) -> list[Any]:
        return []

    def get_hookimpls(self) -> list[Any]:
        return []
