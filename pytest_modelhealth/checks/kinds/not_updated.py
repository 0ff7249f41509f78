"""Parameters that the optimizer does not move."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pytest_modelhealth.checks import relations
from pytest_modelhealth.checks.check import NumericCheck
from pytest_modelhealth.checks.evidence import Evidence, skip
from pytest_modelhealth.dump.facts import EmptyStep, Fact, Unstepped
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import common_ancestor
from pytest_modelhealth.dump.records import Parameter

KIND = "not-updated"
_FAULTS = {
    "not held": (
        "it has a gradient, but no optimizer holds it",
        "the optimizer was built before this layer was added or replaced, or its groups leave it "
        "out. To freeze it, use requires_grad_(False).",
    ),
    "zero rate": (
        "it has a gradient, but its learning rate is 0 in every step",
        "a parameter group's rate, or its schedule, comes out as 0.",
    ),
    "overwritten": (
        "its update is undone before the next step",
        "it is initialised, loaded or copied over on every forward pass.",
    ),
    "rounded": (
        "it has a gradient, but each update rounds away",
        "the step is below the spacing of its dtype. Raise the rate, or keep float32 weights.",
    ),
}
_EXCUSES = {
    "warm-up": "it has not moved yet, while the learning rate warms up",
    "unknown schedule": "it has not moved, as the learning rate is 0 so far",
    "rounded vector": "its update is below the spacing of its dtype, so it has not moved",
    "remainder": "it has not moved yet, while the optimizer adds up what rounding takes off",
    "faint": "its gradient is still too small to move it",
}
# Of the largest gradient: under this, a layer is starting quietly, or its gradient vanishes.
FAINT = 1e-3
VISIBLE = 1e-4  # an update of this share of the weights must show in their statistics


@dataclass(frozen=True, kw_only=True)
class ZeroRate(Fact):
    """A schedule that gave a rate of 0 in every step, stepped further on a copy."""

    table = "zero_rate"
    rises: bool


@dataclass(frozen=True, kw_only=True)
class KeptRemainder(Fact):
    """An optimizer with master copies or Kahan sums, so that small updates are not lost."""

    table = "remainders"
    optimizer: int


@dataclass(frozen=True, kw_only=True)
class UnoptimizedModule(Fact):
    """One outside the recorded models that gets gradients, and that no optimizer holds."""

    table = "unheld"
    name: str
    is_training: bool
    location: str | None


class NotUpdated(NumericCheck):
    kind, order = KIND, 150
    summary = "A parameter has a gradient, but the optimizer does not move it."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        cleared = list(_cleared(run))
        yield from cleared
        for found in _standing_still(run):
            if not (cleared and found.evidence.get(relations.ROUNDED)):
                yield found
        yield from _unstepped(run)
        yield from _unheld(run)


def _standing_still(run: Evidence) -> Iterator[Finding]:
    learning = [one for one in run.trainable if run.ever_nonzero(one.name, "grad")]
    still = [one for one in learning if _stands_still(run, one)]
    if not still:
        return
    causes = _Causes(run, learning, still)
    by_cause = defaultdict(list)
    for one in still:
        by_cause[causes.of(one)].append(one.name)
    for cause, names in by_cause.items():
        paths = run.covering(names)
        numbers: dict[str, Any] = {"parameters": len(names), cause.replace(" ", "_"): 1}
        if cause == "unknown schedule":
            yield skip(KIND, "the learning rate was 0 in every recorded step")
        if cause in _EXCUSES:
            yield run.note(KIND, common_ancestor(paths), _EXCUSES[cause], **numbers)
            continue
        # One mistake in the optimizer's set-up, however many layers it leaves out.
        layer = paths[0] if len(paths) == 1 else "optimizer"
        each = [run.finding(KIND, path, _FAULTS[cause][0]) for path in paths]
        message, hint = _FAULTS[cause]
        if len(paths) > 1:
            message = f"{paths[0]} and {len(paths) - 1} more stand still: {message}"
        yield run.finding(
            KIND,
            layer,
            message,
            hint,
            location=run.location_of(layer) or each[0].location,
            symptoms=each if len(paths) > 1 else (),
            **numbers,
        )


def _stands_still(run: Evidence, one: Parameter) -> bool:
    """The weights count too, as code outside the optimizer may move them, or move them back."""
    norms = run.series("norm", one.name, "weight")
    if len({norm for norm in norms if norm == norm}) > 1:
        return False
    if not run.ever_nonzero(one.name, "update"):
        return True
    means, updates = (
        run.series("mean", one.name, "weight"),
        run.series("norm", one.name, "update"),
    )
    return len(set(means)) == 1 and any(update > VISIBLE * norms[0] for update in updates[:-1])


class _Causes:
    def __init__(self, run: Evidence, learning: list[Parameter], still: list[Parameter]) -> None:
        self._run = run
        self._largest = max(run.largest("rms", one.name, "grad") for one in learning)
        strong = [one for one in learning if len(one.shape) > 1 and not self._is_faint(one)]
        names = {one.name for one in still}
        self._most_matrices_still = 2 * sum(one.name in names for one in strong) > len(strong)

    def of(self, one: Parameter) -> str:
        if one.optimizer is None or one.group is None:
            return "not held"
        if self._run.ever_nonzero(one.name, "update"):
            return "overwritten"
        steps = [
            step.rates[one.optimizer] for step in self._run.early if one.optimizer in step.rates
        ]
        rates = [groups[one.group] for groups in steps if one.group < len(groups)] or [0.0]
        if rates[-1] > rates[0]:
            return "warm-up"
        if not any(rates):
            could_rise = len(rates) == 1 or self._run.info.scheduled
            if not could_rise or any(map(any, steps)):
                return "zero rate"
            if not (schedules := self._run.facts(ZeroRate)):
                return "unknown schedule"
            return "warm-up" if any(one.rises for one in schedules) else "zero rate"
        if self._is_faint(one):
            return "faint"
        if len(rates) == 1 and self._run.info.scheduled:
            return "warm-up"
        if one.dtype in ("float16", "bfloat16"):
            if KeptRemainder(optimizer=one.optimizer) in self._run.facts(KeptRemainder):
                return "remainder"
            is_stuck = not self._run.info.default_optimizer  # our rate proves nothing of theirs
        else:
            is_stuck = len(one.shape) > 1 and self._is_random(one)
        return "rounded" if is_stuck or self._most_matrices_still else "rounded vector"

    def _is_faint(self, one: Parameter) -> bool:
        return self._run.largest("rms", one.name, "grad") < FAINT * self._largest

    def _is_random(self, one: Parameter) -> bool:
        """A drawn matrix has values near 0, which any real step would move."""
        mean, spread = (self._run.first(name, one.name, "weight") for name in ("mean", "std"))
        return spread > abs(mean) and self._run.first("count", one.name, "weight") >= 64


def _cleared(run: Evidence) -> Iterator[Finding]:
    for fact in run.facts(EmptyStep):
        held = [one for one in run.trainable if one.optimizer == fact.optimizer]
        if any(run.ever_nonzero(one.name, "grad") for one in held):
            yield run.finding(
                KIND,
                "optimizer",
                "backward() leaves gradients, but they are gone by the time of each step",
                "zero_grad() comes between backward() and step().",
                location=fact.location,
                parameters=len(held),
            )


def _unstepped(run: Evidence) -> Iterator[Finding]:
    for fact in run.facts(Unstepped):
        names = fact.parameters
        layer = common_ancestor(names)
        if fact.has_gradient:
            yield run.finding(
                KIND,
                layer or "optimizer",
                f"{len(names)} parameters have gradients, but their optimizer never steps, "
                f"while another makes {fact.other_steps} steps",
                "the loop does not call that optimizer's step().",
                parameters=len(names),
            )
        else:
            yield skip(KIND, f"no recorded step trains {layer or names[0]}")


def _unheld(run: Evidence) -> Iterator[Finding]:
    """A fixed feature extractor that nobody froze is healthy, and is run in eval mode."""
    for fact in run.facts(UnoptimizedModule):
        yield Finding(
            KIND,
            fact.name,
            run.indices[0],
            "this module, outside the recorded models, has gradients but no optimizer holds it",
            "it was left out of the optimizer. To freeze it, use requires_grad_(False).",
            fact.location,
            level="finding" if fact.is_training else "note",
        )
