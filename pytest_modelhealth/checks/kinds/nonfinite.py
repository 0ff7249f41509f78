"""NaN or Inf that reaches the loss, the prediction, a gradient or a weight."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.kinds.eval_error import EvalFault, EvalPass
from pytest_modelhealth.checks.relations import Pair
from pytest_modelhealth.dump.facts import Fact, Site, read_facts
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import rank_names
from pytest_modelhealth.dump.records import Record, Step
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
_REACHED = {"loss": "the loss", "grad": "the gradients", "output": "the model's output"}
_SPELLED = {"nan": "NaN", "inf": "Inf", "-inf": "-Inf"}
_NAMED_RANKS = 4


@dataclass(frozen=True, kw_only=True)
class Origin(Site, Fact):
    """The call whose NaN or Inf arrived, found by replaying the step."""

    table = "nonfinite"
    step: int
    phase: str  # "weight", "input", "forward" or "backward"
    value: str = ""  # "nan", "inf" or "-inf"
    after_mask: bool = False


class Nonfinite(Check):
    kind, order, probe = KIND, 30, EvalPass
    summary = "NaN or Inf reaches the loss, a gradient, a weight or the prediction."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        if finding := _first_fault(run):
            yield finding if len(run.ranks) < 2 else _at_its_rank(run, finding)
        for fault in run.facts(EvalFault):
            if fault.value:
                value = _SPELLED[fault.value]
                message = f"{fault.operation} gives {value} in eval mode, which reaches the output"
                hint = "the code or the statistics that only eval mode uses are broken."
                step, location = run.indices[-1], fault.location
                yield run.finding(KIND, fault.layer, message, hint, step=step, location=location)

    def explains(self, pair: Pair) -> bool:
        in_training = "tensors" in pair.cause.evidence
        follows = pair.has_zero_gradient or pair.rounds_away or pair.effect_is("rank-divergence")
        return in_training and follows


def _first_fault(run: Evidence) -> Finding | None:
    """Only the first step with the fault counts: everything after it follows from it."""
    tensors = run.header.tensors
    for step in run.steps():
        if parts := run.nonfinite_parts(step):
            traced = next((one for one in run.facts(Origin) if one.step == step.index), None)
            reached = " and ".join([_REACHED[one] for one in parts if one in _REACHED][:2])
            return _from_origin(run, step, traced or _guess(run, step), reached or "its update")
        bad = [tensors[index] for index in np.flatnonzero(nonfinite_rows(step.rows))]
        updated = [tensor.owner for tensor in bad if tensor.role == "update"]
        if broken := [one for one in updated if not nonfinite_rows(run.row(step, one, "weight"))]:
            return _from_optimizer(run, step, broken)
    return None


def _guess(run: Evidence, step: Step) -> Origin:
    """With no replay, the statistics still show the layer."""
    if weight := run.broken_weight(step):
        return Origin(step=step.index, layer=weight, phase="weight")
    order = run.running_order
    if {"loss", "output"}.intersection(run.nonfinite_parts(step)):
        outputs = ((node.name, run.row(step, node.name, "output")) for node in order)
        layer = next((name for name, row in outputs if row[NAN] or row[POSINF]), "loss")
        return Origin(step=step.index, layer=layer, phase="forward")
    last_clean = "loss"
    for node in reversed(order):
        if nonfinite_rows(run.row(step, node.name, "output_grad")):
            break
        last_clean = node.name
        if any(nonfinite_rows(run.row(step, name, "grad")) for name in node.parameters):
            break
    return Origin(step=step.index, layer=last_clean, phase="backward")


def _from_origin(run: Evidence, step: Step, origin: Origin, reached: str) -> Finding:
    value = _SPELLED.get(origin.value, "NaN or Inf")
    phase, operation = origin.phase, origin.operation or ""
    if phase == "weight":
        what, hint = f"it already holds {value}", "it was never initialised, or was loaded broken."
    elif phase == "input":
        what, hint = f"its input already holds {value}", "missing values in the batch."
    else:
        what = f"{operation or 'it'} gives {value} in the {phase} pass"
        hint = next((text for name, text in _HINTS.items() if name in operation), _GENERAL_HINT)
        if "softmax" in operation and origin.after_mask:
            hint = "a row is masked whole with -inf, so softmax divides 0 by 0."
    return run.finding(
        KIND,
        origin.layer,
        f"{what}, which reaches {reached}",
        hint,
        step=step.index,
        location=origin.location,
        tensors=nonfinite_rows(step.rows).sum(),
    )


def _from_optimizer(run: Evidence, step: Step, names: list[str]) -> Finding:
    is_half = run.header.parameters[names[0]].dtype == "float16"
    return run.finding(
        KIND,
        "optimizer",
        f"finite gradients give a non-finite update of {len(names)} parameters, {names[0]} first",
        "its epsilon rounds to 0 in float16; keep the weights in float32 and use autocast."
        if is_half
        else "a learning rate or an epsilon that makes the update overflow.",
        step=step.index,
        tensors=len(names),
    )


def _at_its_rank(run: Evidence, merged: Finding) -> Finding:
    """Averaging spreads a NaN to every rank's gradients, so look for where it was born."""
    step = merged.step or 0

    def earliness(record: Record) -> tuple[bool, bool, int]:
        """Its earliest sign of it: a loss, a traced origin, or any tensor."""
        own = record.step(step)
        traced = any(one.step == step for one in read_facts(record.header, Origin))
        in_loss = not np.isfinite(list(own.losses.values())).all()
        return in_loss, traced, 0 if in_loss or traced else int(nonfinite_rows(own.rows).sum())

    signs = list(map(earliness, run.ranks))
    earliest = max(signs)
    sources = [one for one, sign in zip(run.ranks, signs, strict=True) if sign == earliest]
    own = _first_fault(Evidence(sources[0])) or merged
    numbers = [record.header.run.rank for record in sources]
    where = rank_names(numbers[:_NAMED_RANKS], len(numbers))
    facts = {**own.evidence, "rank": float(numbers[0]), "ranks": float(len(numbers))}
    return replace(own, message=f"on {where}, {own.message}", evidence=facts)
