"""A loss function that is given the wrong thing."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.dump.finding import Finding

Call = dict[str, Any]
_SQUASHES = ("softmax", "sigmoid")
_TAKE_LOGITS = ("cross_entropy", "binary_cross_entropy_with_logits", "log_softmax")
_TAKE_LOG_PROBABILITIES = ("nll_loss", "ctc_loss", "kl_div")


def misuse(evidence: Evidence) -> Iterator[Finding]:
    seen = set()
    for call in evidence.probes("losses"):
        if (problem := _problem(call)) is None:
            continue
        squash: Call = next(iter(call["squashes"]), {})
        location = call["location"] or squash.get("location")
        location = location or (evidence.location_of(squash["layer"]) if squash else None)
        if (key := call["squashes"][-1]["location"] if squash else location) not in seen:
            seen.add(key)
            yield evidence.finding(
                "loss-misuse", "loss", *problem, location=location, **_numbers(call)
            )


def _numbers(call: Call) -> dict[str, Any]:
    return {name: call[name] for name in ("min", "max", "sum_error", "classes") if name in call}


def _problem(call: Call) -> tuple[str, str] | None:
    function = call["function"]
    squashes = [squash["function"] for squash in call["squashes"]]
    if squashes[:1] in (["relu"], ["tanh"]) and function in _TAKE_LOGITS[:2]:
        return (
            f"{function} gets logits that {squashes[0]} has cut off",
            "an activation after the head.",
        )
    squashes = [name for name in squashes if name not in ("relu", "tanh")]
    if "reshaped" in call and _scrambles_classes(*call["reshaped"]):
        source, given = map(tuple, call["reshaped"])
        return (
            f"{function} gets logits reshaped from {source} to {given}, which mixes the classes",
            "a view or reshape where the class axis needs a transpose.",
        )
    if "targets" in call and not -1e-3 <= call["targets"][0] <= call["targets"][1] <= 1.001:
        low, high = call["targets"]
        if not math.isnan(low) and call.get("reduced", True):
            return f"{function} gets targets from {low:g} to {high:g}", "it takes 0 to 1."
    if "broadcast" in call:
        given, target = map(tuple, call["broadcast"])
        return (
            f"{function} broadcasts predictions {given} against targets {target}",
            "every prediction meets every target. Give both one shape, with squeeze or unsqueeze.",
        )
    if call.get("swapped"):
        return f"{function} gets the model's output as its target", "its arguments are swapped."
    if call.get("classes") == 1:
        return f"{function} over one class is always 0", "use a binary loss for a single logit."
    if call.get("target_sum_error", 0) > 0.01 > call.get("target_last_axis_error", 1):
        return f"{function} takes classes on axis 1, but gets them last", "flatten the positions."
    if function in _TAKE_LOGITS:
        is_probability = call.get("min", -1) >= 0 and call.get("sum_error", 1) < 1e-3
        is_squashed = any(name != "log_softmax" for name in squashes)
        if is_squashed or is_probability:
            return _squashed_twice(call)
    elif (
        len([name for name in squashes if name != "log_softmax"]) + ("log_softmax" in squashes) > 1
    ):
        return _squashed_twice(call)
    if function in _TAKE_LOG_PROBABILITIES:
        if call["max"] > 1e-3 and (call.get("reduced", True) or call["min"] < 0):
            return (
                f"{function} takes log-probabilities, but gets values up to {call['max']:.3g}",
                "log_softmax is missing, or is a plain softmax.",
            )
        if squashes[:1] == ["log_softmax"] and call.get("log_sum_error", 0) > 0.05:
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


def _squashed_twice(call: Call) -> tuple[str, str]:
    squash = next((one for one in reversed(call["squashes"]) if one["function"] in _SQUASHES), None)
    source = (
        f"the {squash['function']} in {squash['layer'] or 'the model'}" if squash else "a softmax"
    )
    return (
        f"{call['function']} gets the output of {source}, which is then squashed again",
        "the model should return raw logits to this loss.",
    )
