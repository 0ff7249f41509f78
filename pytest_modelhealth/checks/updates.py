"""Parameters that the optimizer does not move."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.subtrees import Subtrees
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
        "a parameter group's rate, or a factor on it, comes out as 0.",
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
    "rounded vector": "its update is below the spacing of its dtype, so it has not moved",
    "faint": "its gradient is still too small to move it",
}
# Of the largest gradient: under this, a layer is starting quietly, or its gradient vanishes.
FAINT = 1e-3
VISIBLE = 1e-4  # an update of this share of the weights must show in their statistics


def not_updated(evidence: Evidence) -> Iterator[Finding]:
    learning = [one for one in evidence.trainable if evidence.ever_nonzero(one.name, "grad")]
    still = [one for one in learning if _stands_still(evidence, one)]
    if not still:
        return
    causes, subtrees = _Causes(evidence, learning, still), Subtrees(evidence)
    by_cause = defaultdict(list)
    for one in still:
        by_cause[causes.of(one)].append(one.name)
    for cause, names in by_cause.items():
        paths = subtrees.covering(names)
        if cause in _EXCUSES:
            yield evidence.note(
                KIND, common_ancestor(paths), _EXCUSES[cause], parameters=len(names)
            )
            continue
        # One mistake in the optimizer's set-up, however many layers it leaves out.
        layer = paths[0] if len(paths) == 1 else "optimizer"
        each = [evidence.finding(KIND, path, _FAULTS[cause][0]) for path in paths]
        message, hint = _FAULTS[cause]
        if len(paths) > 1:
            message = f"{paths[0]} and {len(paths) - 1} more stand still: {message}"
        yield evidence.finding(
            KIND,
            layer,
            message,
            hint,
            location=evidence.location_of(layer) or each[0].location,
            symptoms=each if len(paths) > 1 else (),
            parameters=len(names),
            rounded=cause == "rounded",
        )


def _stands_still(evidence: Evidence, one: Parameter) -> bool:
    """The weights count too, as code outside the optimizer may move them, or move them back."""
    norms = evidence.series("norm", one.name, "weight")
    if len({norm for norm in norms if norm == norm}) > 1:
        return False
    if not evidence.ever_nonzero(one.name, "update"):
        return True
    means, updates = (
        evidence.series("mean", one.name, "weight"),
        evidence.series("norm", one.name, "update"),
    )
    return len(set(means)) == 1 and any(update > VISIBLE * norms[0] for update in updates[:-1])


class _Causes:
    def __init__(
        self, evidence: Evidence, learning: list[Parameter], still: list[Parameter]
    ) -> None:
        self._evidence = evidence
        self._largest = max(evidence.largest("rms", one.name, "grad") for one in learning)
        strong = [one for one in learning if len(one.shape) > 1 and not self._is_faint(one)]
        names = {one.name for one in still}
        self._most_matrices_still = 2 * sum(one.name in names for one in strong) > len(strong)

    def of(self, one: Parameter) -> str:
        if one.optimizer is None or one.group is None:
            return "not held"
        if self._evidence.ever_nonzero(one.name, "update"):
            return "overwritten"
        steps = [
            step.rates[one.optimizer]
            for step in self._evidence.early
            if one.optimizer in step.rates
        ]
        rates = [groups[one.group] for groups in steps if one.group < len(groups)] or [0.0]
        if rates[-1] > rates[0]:
            return "warm-up"
        if not any(rates):
            could_rise = len(rates) == 1 or self._evidence.run.scheduled
            return "warm-up" if could_rise and not any(map(any, steps)) else "zero rate"
        if self._is_faint(one):
            return "faint"
        if len(rates) == 1 and self._evidence.run.scheduled:
            return "warm-up"
        is_half = one.dtype in ("float16", "bfloat16")
        if self._most_matrices_still or (
            len(one.shape) > 1 and not is_half and self._is_random(one)
        ):
            return "rounded"
        return "rounded vector"

    def _is_faint(self, one: Parameter) -> bool:
        return self._evidence.largest("rms", one.name, "grad") < FAINT * self._largest

    def _is_random(self, one: Parameter) -> bool:
        """A drawn matrix has values near 0, which any real step would move."""
        mean, spread = (self._evidence.first(name, one.name, "weight") for name in ("mean", "std"))
        return spread > abs(mean) and self._evidence.first("count", one.name, "weight") >= 64
