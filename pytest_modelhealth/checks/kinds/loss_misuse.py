"""A loss function that is given the wrong thing."""

from __future__ import annotations

import math
from collections.abc import Iterator

from pytest_modelhealth.checks import relations
from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence, skip
from pytest_modelhealth.checks.relations import OF_TRAINING, Pair
from pytest_modelhealth.dump.facts import LossCall
from pytest_modelhealth.dump.finding import Finding

_SQUASHES = ("softmax", "sigmoid")
_TAKE_LOGITS = ("cross_entropy", "binary_cross_entropy_with_logits", "log_softmax", "logsumexp")
_TAKE_LOG_PROBABILITIES = ("nll_loss", "ctc_loss", "kl_div")


class LossMisuse(Check):
    kind, order, needs = "loss-misuse", 40, (LossCall,)
    summary = "A loss function is given the wrong thing, such as a softmax in place of logits."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        if not run.facts(LossCall):
            yield skip(self.kind, "the loss calls no function whose right use is known")
        seen = set()
        for call in run.facts(LossCall):
            if (problem := problem_of(call)) is None:
                continue
            location, squashes = call.location, call.squashes
            if squashes and not location:
                location = squashes[0].location or run.location_of(squashes[0].layer)
            if (key := squashes[-1].location if squashes else location) not in seen:
                seen.add(key)
                names = "min", "max", "sum_error", "classes"
                numbers = {one: value for one in names if (value := getattr(call, one)) is not None}
                yield run.finding(self.kind, "loss", *problem, location=location, **numbers)

    def explains(self, pair: Pair) -> bool:
        in_loss = pair.effect.layer == "loss"
        if pair.has_zero_gradient:  # unless a call in the model is known to pass back zeros
            return in_loss or pair.is_near or relations.STARVED not in pair.effect.evidence
        if pair.effect_is("no-gradient"):
            return in_loss and pair.effect.location == pair.cause.location
        breaks = pair.breaks_later or (pair.effect_is("nonfinite") and in_loss)
        return breaks or pair.effect_is(*OF_TRAINING)


def problem_of(call: LossCall) -> tuple[str, str] | None:
    function = call.function
    squashes = [squash.function for squash in call.squashes]
    if squashes[:1] in (["relu"], ["tanh"]) and function in _TAKE_LOGITS[:2]:
        return (
            f"{function} gets logits that {squashes[0]} has cut off",
            "an activation after the head.",
        )
    squashes = [name for name in squashes if name not in ("relu", "tanh")]
    if call.reshaped and _scrambles_classes(*call.reshaped):
        source, given = map(tuple, call.reshaped)
        return (
            f"{function} gets logits reshaped from {source} to {given}, which mixes the classes",
            "a view or reshape where the class axis needs a transpose.",
        )
    if call.targets and not -1e-3 <= call.targets[0] <= call.targets[1] <= 1.001:
        low, high = call.targets
        if not math.isnan(low) and call.reduced:
            return f"{function} gets targets from {low:g} to {high:g}", "it takes 0 to 1."
    if call.broadcast:
        given, target = map(tuple, call.broadcast)
        return (
            f"{function} broadcasts predictions {given} against targets {target}",
            "every prediction meets every target. Give both one shape, with squeeze or unsqueeze.",
        )
    if call.swapped:
        return f"{function} gets the model's output as its target", "its arguments are swapped."
    if call.classes == 1:
        return f"{function} over one class is always 0", "use a binary loss for a single logit."
    if call.target_sum_error > 0.01 > call.target_last_axis_error:
        return f"{function} takes classes on axis 1, but gets them last", "flatten the positions."
    if function in _TAKE_LOGITS:
        is_probability = (
            call.sum_error is not None and call.sum_error < 1e-3 and (call.min or 0) >= 0
        )
        is_squashed = any(name != "log_softmax" for name in squashes)
        if is_squashed or is_probability:
            return _squashed_twice(call)
    elif (
        len([name for name in squashes if name != "log_softmax"]) + ("log_softmax" in squashes) > 1
    ):
        return _squashed_twice(call)
    if function in _TAKE_LOG_PROBABILITIES:
        if (call.max or 0) > 1e-3 and (call.reduced or (call.min or 0) < 0):
            return (
                f"{function} takes log-probabilities, but gets values up to {call.max:.3g}",
                "log_softmax is missing, or is a plain softmax.",
            )
        if squashes[:1] == ["log_softmax"] and call.log_sum_error > 0.05:
            return (
                f"{function} gets a log_softmax over another axis than the classes",
                "a wrong dim.",
            )
    return None


def _scrambles_classes(source: list[int], given: list[int]) -> bool:
    """Whether the class axis stood in the source, but not where the reshape would find it."""
    classes, after = given[1], math.prod(given[2:])
    if classes not in source or (after == 1 and source[-1] % classes == 0):
        return False
    places = (index for index, size in enumerate(source) if size % classes == 0)
    return not any(math.prod(source[index + 1 :]) == after for index in places)


def _squashed_twice(call: LossCall) -> tuple[str, str]:
    squash = next((one for one in reversed(call.squashes) if one.function in _SQUASHES), None)
    source = f"the {squash.function} in {squash.layer or 'the model'}" if squash else "a softmax"
    return (
        f"{call.function} gets the output of {source}, which is then squashed again",
        "the model should return raw logits to this loss.",
    )
