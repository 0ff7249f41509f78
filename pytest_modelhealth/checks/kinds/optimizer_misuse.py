"""What a loop does round `optimizer.step()`: clearing, clipping, schedules, restarts, averages."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.kinds.exploding import StaleGradient
from pytest_modelhealth.checks.mistakes import MistakeCheck
from pytest_modelhealth.dump.finding import Finding

KIND = "optimizer-misuse"
_LEFT_OVER = "this backward() adds to gradients that are left over from another optimizer's loss"
_RESTART = "a new optimizer takes over these weights, and the moments of the last one are lost"
_WORDING = {
    "left over": (_LEFT_OVER, "call zero_grad() for this model after the other model's step."),
    "shared gradient": (f"{_LEFT_OVER}, which is right if both losses train these layers", None),
    "lost batches": (
        "this backward() runs several times for each step, but only the last one's gradients stay",
        "zero_grad() is called for each micro-batch. Call it once a step.",
    ),
    "scaled step": (
        "the optimizer steps on gradients that still carry a loss scale of {scale:,g}",
        "call scaler.step(optimizer) and scaler.update() in place of optimizer.step().",
    ),
    "late clip": (
        "no backward() comes between the last step and this clip, so it changes no update",
        "clip after backward() and before step().",
    ),
    "empty clip": (
        "this clip is given no parameters",
        "parameters() is a generator, and was used up earlier. Call it again, or make it a list.",
    ),
    "scaled clip": (
        "gradients are clipped to {limit:g} while they still carry a loss scale of {scale:,g}",
        "call scaler.unscale_(optimizer) before the clip.",
    ),
    "partial clip": ("gradients are clipped before all of the step's have been added up", None),
    "fast schedule": (
        "the schedule is laid out for {epochs:,g} epochs, but is stepped after every batch",
        "step it once an epoch, or give its length in steps.",
    ),
    "spent schedule": (
        "stepped after every batch, the schedule leaves no rate for most of the {epochs:,g} epochs",
        "step it once an epoch, or give its length in steps.",
    ),
    "slow schedule": (
        "the schedule is laid out for {steps:,g} steps, but is not stepped after every batch",
        "call its step() after each step of the optimizer.",
    ),
    "idle schedule": ("this schedule is never stepped", "the loop does not call its step()."),
    "repeated schedule": (
        "the schedule is stepped {times:g} times for each step of its optimizer",
        None,
    ),
    "stray schedule": (
        "this schedule drives an optimizer that does not step, so the rate in use never changes",
        "the optimizer was replaced after the scheduler was built. Build the scheduler on it.",
    ),
    "double schedule": (
        "two schedules of one class drive the same optimizer, while another optimizer has none",
        "this scheduler was built on the wrong optimizer.",
    ),
    "restarted schedule": (
        "the optimizer is rebuilt, and its schedule goes back from step {before:,g} to {now:,g}",
        "save the scheduler's state_dict() with the optimizer's, and load both.",
    ),
    "lost moments": (_RESTART, "build the optimizer once. On resume, load its state_dict()."),
    "new phase": (f"{_RESTART}, which is right for a new phase of training", None),
    "average leaves": (
        "the average of the weights moves away from them, by {share:.2g} of the gap in each step",
        "a sign is wrong. The update is average += (1 - decay) * (weight - average).",
    ),
    "average forgets": (
        "the average of the weights takes {share:.4g} of the new ones in each step",
        "decay and 1 - decay are swapped.",
    ),
    "average stuck": (
        "the average of the weights is updated, but does not move",
        "its decay is 1, it reads its own weights, or the update rounds away. Keep it in float32.",
    ),
    "average shared": (
        "the weights are averaged with themselves",
        "the average shares the model's tensors. Make it with copy.deepcopy() or clone().",
    ),
    "still copy": (
        "a copy of the model has not moved, which is right unless it is meant as an average",
        None,
    ),
}


class OptimizerMisuse(MistakeCheck):
    kind, order, wording = KIND, 45, _WORDING
    summary = "Your loop clears, clips, schedules, restarts or averages in a way that cannot work."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        never_clears = run.facts(StaleGradient)  # which says more than what is left over
        found = super().judge(run)
        return (one for one in found if not (never_clears and one.message.startswith(_LEFT_OVER)))
