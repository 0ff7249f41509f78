"""NaN or Inf that reaches the loss, the prediction, a gradient or a weight."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.records import Step
from pytest_modelhealth.dump.statistics import NAN, POSINF, nonfinite_rows

KIND = "nonfinite"
_HINTS = {
    "sqrt": "the slope of a square root is infinite at 0; add a small epsilon under it.",
    "log": "the logarithm of 0 or of a negative number; clamp its input, or use log_softmax.",
    "exp": "an overflow; subtract the maximum first, or use logsumexp.",
    "div": "a division by zero; add a small epsilon to the divisor.",
    "pow": "an overflow, or a fractional power of 0 or of a negative number.",
}
_GENERAL_HINT = "an overflow, or a value outside the operation's domain."


def check(evidence: Evidence) -> Iterator[Finding]:
    """Only the first step with the fault counts: everything after it follows from it."""
    tensors = evidence.header.tensors
    for step in evidence.steps():
        bad = [tensors[index] for index in np.flatnonzero(nonfinite_rows(step.rows))]
        roles = {tensor.role for tensor in bad}
        arrived = [
            *(["the loss"] if not all(map(math.isfinite, step.losses.values())) else []),
            *(["the gradients"] if "grad" in roles else []),
            *(["the model's output"] if bad and _output_has_nan(evidence, step) else []),
        ]
        # A frozen table may hold -inf as a mask. NaN in a trained weight is never meant.
        weight = next(
            (t.owner for t in bad if t.role == "weight" and _is_broken(evidence, step, t.owner)),
            None,
        )
        if arrived or weight:
            origin = next((p for p in evidence.probes(KIND) if p["step"] == step.index), None)
            reached = " and ".join(arrived[:2]) or "its update"
            yield _from_origin(evidence, step, origin or _guess(evidence, step, weight), reached)
            return
        updated = [tensor.owner for tensor in bad if tensor.role == "update"]
        if broken := [name for name in updated if _update_broke(evidence, step, name)]:
            yield _from_optimizer(evidence, step, broken)
            return


def _row(evidence: Evidence, step: Step, owner: str, role: str, slot: int = 0) -> Any:
    tensor = evidence.record.tensor_id(owner, role, slot)
    return np.zeros_like(step.rows[0]) if tensor is None else step.rows[tensor]


def _is_broken(evidence: Evidence, step: Step, name: str) -> bool:
    row = _row(evidence, step, name, "weight")
    return evidence.header.parameters[name].trainable and bool(row[NAN] or row[POSINF])


def _update_broke(evidence: Evidence, step: Step, name: str) -> bool:
    return not nonfinite_rows(_row(evidence, step, name, "weight"))


def _output_has_nan(evidence: Evidence, step: Step) -> bool:
    """A loss that masks NaN, as with `nan_to_num`, would hide a prediction that is all NaN."""
    return any(_row(evidence, step, root, "output")[NAN] for root in evidence.run.models)


def _guess(evidence: Evidence, step: Step, weight: str | None) -> dict[str, Any]:
    """With no replay, the statistics still show the layer."""
    if weight:
        return {"layer": weight, "phase": "weight"}
    order = evidence.running_order
    if not all(map(math.isfinite, step.losses.values())) or _output_has_nan(evidence, step):
        for node in order:
            output = _row(evidence, step, node.name, "output")
            if output[NAN] or output[POSINF]:
                return {"layer": node.name, "phase": "forward"}
        return {"layer": "loss", "phase": "forward"}
    last_clean = "loss"
    for node in reversed(order):
        if nonfinite_rows(_row(evidence, step, node.name, "output_grad")):
            break
        last_clean = node.name
        if any(nonfinite_rows(_row(evidence, step, name, "grad")) for name in node.parameters):
            break
    return {"layer": last_clean, "phase": "backward"}


def _from_origin(evidence: Evidence, step: Step, origin: dict[str, Any], reached: str) -> Finding:
    value = {"nan": "NaN", "inf": "Inf", "-inf": "-Inf"}.get(origin.get("value", ""), "NaN or Inf")
    phase, operation = origin["phase"], origin.get("operation", "")
    if phase == "weight":
        what, hint = f"it already holds {value}", "it was never initialised, or was loaded broken."
    elif phase == "input":
        what, hint = f"its input already holds {value}", "missing values in the batch."
    else:
        what = f"{operation or 'it'} gives {value} in the {phase} pass"
        hint = next((text for name, text in _HINTS.items() if name in operation), _GENERAL_HINT)
        if "softmax" in operation and origin.get("after_mask"):
            hint = "a row is masked whole with -inf, so softmax divides 0 by 0."
    return evidence.finding(
        KIND,
        origin["layer"],
        f"{what}, which reaches {reached}",
        hint,
        step=step.index,
        location=origin.get("location"),
        tensors=nonfinite_rows(step.rows).sum(),
    )


def _from_optimizer(evidence: Evidence, step: Step, names: list[str]) -> Finding:
    is_half = evidence.header.parameters[names[0]].dtype == "float16"
    return evidence.finding(
        KIND,
        "optimizer",
        f"finite gradients give a non-finite update of {len(names)} parameters, {names[0]} first",
        "its epsilon rounds to 0 in float16; keep the weights in float32 and use autocast."
        if is_half
        else "a learning rate or an epsilon that makes the update overflow.",
        step=step.index,
        tensors=len(names),
    )
