"""A loss function that is given the wrong thing, and a first loss far above chance."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from pytest_modelhealth.checks.evidence import Evidence, skip, times
from pytest_modelhealth.checks.scales import signal_levels, steepest
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.records import Node

Call = dict[str, Any]
OVER_CHANCE = 3.0  # cross-entropy over ln(classes)
OVER_TARGETS = 25.0  # squared error over the targets' mean square, or over 1 if that is more
ALIGNED = 2.5  # a head's output over what unrelated weights of its size would give
FEWEST_ROWS = 4
MARGIN, LARGEST_MARGIN = 1.5, 200.0  # in standard deviations of the logits, and in their units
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


def chance_level(call: Call) -> float | None:
    """What a model that knows nothing would score on this call."""
    if "value" not in call:
        return None
    return float(call["chance"]) if "chance" in call else max(float(call["target_square"]), 1.0)


def initial(evidence: Evidence) -> Iterator[Finding]:
    kind = "initial-loss"
    calls = [call for call in evidence.probes("losses") if chance_level(call) and call["sources"]]
    if evidence.indices[0] != 0:
        yield skip(kind, "the first step was not recorded")
    elif not calls:
        yield skip(kind, "the loss is of no form whose chance level is known")
    for call in calls if evidence.indices[0] == 0 else ():
        chance = chance_level(call) or 1.0
        ratio, limit = call["value"] / chance, OVER_CHANCE if "chance" in call else OVER_TARGETS
        if not limit < ratio < math.inf:
            continue
        message = (
            f"the first loss is {call['value']:.3g}, {times(ratio)} a blind guess's {chance:.3g}"
        )
        head = _head(evidence, call)
        if call["rows"] < FEWEST_ROWS and ratio < 3 * limit:
            yield skip(kind, f"{call['rows']} targets are too few")
        elif head and _is_trained(evidence, head):
            yield evidence.note(
                kind, head.name, f"{message}, as from a trained head on new targets"
            )
        elif (
            call.get("handicap", 0) > MARGIN and call["min"] > -LARGEST_MARGIN and call["rows"] > 7
        ):
            yield evidence.note(kind, "loss", f"{message}, as a margin holds the right class back")
        elif "chance" not in call and "targets" in evidence.run.inferred:
            yield evidence.note(kind, "loss", f"{message}, but the targets are made up")
        else:
            hint = "the output starts too large: scale down the last layer's weights, or its input."
            layer = _culprit(evidence, head) if head else "loss"
            yield evidence.finding(kind, layer, message, hint, ratio=ratio, limit=limit)
            return


def _head(evidence: Evidence, call: Call) -> Node | None:
    """The last layer with a matrix on the way to this loss."""
    sources = [evidence.nodes[name] for name in call["sources"] if name in evidence.nodes]
    last = max((node.left or 0 for node in sources), default=-1)
    before = (node for node in reversed(evidence.running_order) if (node.left or 0) <= last)
    parameters = evidence.header.parameters
    return next(
        (n for n in before if any(len(parameters[p].shape) > 1 for p in n.parameters)), None
    )


def _is_trained(evidence: Evidence, head: Node) -> bool:
    """Trained weights line up with their input, so small ones give a large, confident output."""
    parameters = [evidence.header.parameters[name] for name in head.parameters]
    matrix = next(one for one in parameters if len(one.shape) > 1)
    weights, mean = (evidence.first(name, matrix.name, "weight") for name in ("rms", "mean"))
    gain = weights * math.sqrt(math.prod(matrix.shape[1:]))
    biases = [
        evidence.first("rms", one.name, "weight") for one in parameters if len(one.shape) == 1
    ]
    by_chance = math.hypot(gain * evidence.first("rms", head.name, "input"), *biases)
    return (
        abs(mean) < weights / 2 and evidence.first("rms", head.name, "output") > ALIGNED * by_chance
    )


def _culprit(evidence: Evidence, head: Node) -> str:
    """The head, unless the signal is made large before it or after it."""
    given, output = (evidence.first("rms", head.name, role) for role in ("input", "output"))
    chain = [node for node in evidence.depth_order if node.model == head.model]
    learned, levels, data = signal_levels(evidence, chain)
    if output > 2.5 * given or not learned or levels[-1] < 2.5 * data:
        return head.name
    return steepest(evidence, learned, levels, start=data)[0].name or head.name
