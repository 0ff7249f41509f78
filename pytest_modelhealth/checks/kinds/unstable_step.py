"""An update so large that it throws the loss up."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import median

from pytest_modelhealth.checks.check import ScaleCheck
from pytest_modelhealth.checks.evidence import Evidence, skip, times
from pytest_modelhealth.checks.relations import Pair
from pytest_modelhealth.dump.facts import LossCall
from pytest_modelhealth.dump.finding import Finding

KIND = "unstable-step"
JUMP = 10.0  # a later loss over the first
# The default optimizer is ours, not the user's, and adversarial losses rise by design.
LENIENT_JUMP = 1000.0
LATE_JUMP = 100.0  # past the early steps, as a long run also meets harder batches
OVERWRITING = 3.0  # the median matrix's update over its weights
RISE = 1.5


class UnstableStep(ScaleCheck):
    kind, order = KIND, 140
    summary = "An update throws the loss up."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        by_optimizer: dict[int, list[tuple[int, float]]] = {}
        for position, step in enumerate(run.steps()):
            for optimizer, loss in step.losses.items():
                by_optimizer.setdefault(optimizer, []).append((position, loss))
        if all(len(losses) < 2 for losses in by_optimizer.values()):
            yield skip(KIND, "it takes the losses of two steps")
        limit = LENIENT_JUMP if run.info.default_optimizer or len(run.info.models) > 1 else JUMP
        for losses in by_optimizer.values():
            early = _jump(run, [one for one in losses if one[0] < len(run.early)] or losses, limit)
            late = (
                _jump(run, losses, max(limit, LATE_JUMP)) if run.indices[len(run.early) :] else None
            )
            findings = (one for one in (early, late) if one and one.level == "finding")
            yield from filter(None, [next(findings, early)])

    def explains(self, pair: Pair) -> bool:
        kills = pair.effect_is("nonfinite", "dead-units") and bool(pair.effect.step)
        return kills or pair.effect_is("collapsed-output")


def _jump(run: Evidence, losses: list[tuple[int, float]], limit: float) -> Finding | None:
    (_, first), *later = losses
    later = [(position, loss) for position, loss in later if not math.isnan(loss)]
    if not math.isfinite(first) or not losses[1:]:
        return None
    position, peak = max(later, key=lambda pair: pair[1], default=(1, first))
    scale = _scale(run, first)
    jump, overwrite = 1 + (peak - first) / scale, _update_ratio(run)
    broke = len(later) < len(losses) - 1
    overwrites = limit == JUMP and OVERWRITING < overwrite < math.inf and (jump > RISE or broke)
    course = f"the loss goes from {first:.3g} to {peak:.3g}"
    if not overwrites and not (jump > limit and _model_moved(run, position)):
        return run.note(KIND, "optimizer", course, jump=jump) if jump > 1.1 else None
    return run.finding(
        KIND,
        "optimizer",
        f"{course}, {times(jump)} as much"
        if jump > RISE
        else f"the first update is {times(overwrite)} the size of the weights",
        "the learning rate is far too high for this optimizer, or for a loss that is summed.",
        step=run.indices[position],
        jump=jump,
        limit=limit,
        update_ratio=overwrite,
    )


def _scale(run: Evidence, first: float) -> float:
    """A first loss near 0, by luck, training or its sign, is no yardstick."""
    calls = [call for call in run.facts(LossCall) if call.over_chance is not None]
    if not calls:
        return max(abs(first), 1.0 if first <= 0 else 0.1)
    call = max(calls, key=lambda one: one.value or 0.0)
    blind = call.chance or call.target_square or 0.0
    return max(abs(first) * max(1.0, blind / max(call.value or 0.0, 1e-30)), 1e-30)


def _update_ratio(run: Evidence) -> float:
    pairs = (
        (run.first("norm", one.name, "update"), run.first("norm", one.name, "weight"))
        for one in run.trainable
        if len(one.shape) > 1
    )
    return median([update / weight for update, weight in pairs if weight > 0 < update] or [0.0])


def _model_moved(run: Evidence, position: int) -> bool:
    """With a new batch each step, the loss may jump only because of the targets."""
    if run.info.same_batch or position >= len(run.early):
        return True
    sizes = (run.series("rms", node.name, "output") for node in run.running_order if node.is_leaf)
    last = next((series for series in reversed(list(sizes)) if series[0] >= 0), None)
    return last is None or not last[position] < 2 * last[0]
