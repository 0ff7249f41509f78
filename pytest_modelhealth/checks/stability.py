"""An update so large that it throws the loss up."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import median

from pytest_modelhealth.backends.probing import chance_level
from pytest_modelhealth.checks.evidence import Evidence, skip, times
from pytest_modelhealth.dump.finding import Finding

KIND = "unstable-step"
JUMP = 10.0  # a later loss over the first
# The default optimizer is ours, not the user's, and adversarial losses rise by design.
LENIENT_JUMP = 1000.0
OVERWRITING = 3.0  # the median matrix's update over its weights
RISE = 1.5


def check(evidence: Evidence) -> Iterator[Finding]:
    by_optimizer: dict[int, list[tuple[int, float]]] = {}
    for position, step in enumerate(evidence.early):
        for optimizer, loss in step.losses.items():
            by_optimizer.setdefault(optimizer, []).append((position, loss))
    if all(len(losses) < 2 for losses in by_optimizer.values()):
        yield skip(KIND, "it takes the losses of two steps")
    is_lenient = evidence.run.default_optimizer or len(evidence.run.models) > 1
    for losses in by_optimizer.values():
        if finding := _jump(evidence, losses, LENIENT_JUMP if is_lenient else JUMP):
            yield finding


def _jump(evidence: Evidence, losses: list[tuple[int, float]], limit: float) -> Finding | None:
    (_, first), *later = losses
    later = [(position, loss) for position, loss in later if not math.isnan(loss)]
    if not math.isfinite(first) or not losses[1:]:
        return None
    position, peak = max(later, key=lambda pair: pair[1], default=(1, first))
    scale = _scale(evidence, first)
    jump, overwrite = 1 + (peak - first) / scale, _update_ratio(evidence)
    broke = len(later) < len(losses) - 1
    overwrites = limit == JUMP and OVERWRITING < overwrite < math.inf and (jump > RISE or broke)
    course = f"the loss goes from {first:.3g} to {peak:.3g}"
    if not overwrites and not (jump > limit and _model_moved(evidence, position)):
        return evidence.note(KIND, "optimizer", course, jump=jump) if jump > 1.1 else None
    return evidence.finding(
        KIND,
        "optimizer",
        f"{course}, {times(jump)} as much"
        if jump > RISE
        else f"the first update is {times(overwrite)} the size of the weights",
        "the learning rate is far too high for this optimizer, or for a loss that is summed.",
        step=evidence.early[position].index,
        jump=jump,
        limit=limit,
        update_ratio=overwrite,
    )


def _scale(evidence: Evidence, first: float) -> float:
    """A first loss near 0, by luck, training or its sign, is no yardstick."""
    calls = [call for call in evidence.probes("losses") if chance_level(call)]
    if not calls:
        return max(abs(first), 1.0 if first <= 0 else 0.1)
    call = max(calls, key=lambda one: one["value"])
    blind = call.get("chance", call.get("target_square", 0.0))
    return max(abs(first) * max(1.0, blind / max(call["value"], 1e-30)), 1e-30)


def _update_ratio(evidence: Evidence) -> float:
    pairs = (
        (evidence.first("norm", one.name, "update"), evidence.first("norm", one.name, "weight"))
        for one in evidence.trainable
        if len(one.shape) > 1
    )
    return median([update / weight for update, weight in pairs if weight > 0 < update] or [0.0])


def _model_moved(evidence: Evidence, position: int) -> bool:
    """With a new batch each step, the loss may jump only because of the targets."""
    if evidence.run.same_batch:
        return True
    sizes = (
        evidence.series("rms", node.name, "output")
        for node in evidence.running_order
        if node.is_leaf
    )
    last = next((series for series in reversed(list(sizes)) if series[0] >= 0), None)
    return last is None or not last[position] < 2 * last[0]
