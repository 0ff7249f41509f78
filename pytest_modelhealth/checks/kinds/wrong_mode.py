"""A loop that trains in eval mode, or evaluates in training mode."""

from __future__ import annotations

from pytest_modelhealth.checks.mistakes import MistakeCheck
from pytest_modelhealth.checks.relations import OF_TRAINING, OF_UNITS, Pair

KIND = "wrong-mode"
TOO_SHORT = (
    "the run was stopped before a validation or the end of an epoch. Raise steps= to get there"
)
_CALL_EVAL = "call model.eval() before the evaluation, and model.train() after it."
_WORDING = {
    "left in eval": (
        "training goes on in eval mode after a validation, so dropout and batch statistics are off",
        "call model.train() after each validation.",
    ),
    "trains in eval": ("it trains in eval mode, so dropout and batch statistics are off", None),
    "evaluates with dropout": ("it is evaluated in training mode, with dropout on", _CALL_EVAL),
    "evaluates with statistics": (
        "it is evaluated in training mode, which moves its running statistics",
        _CALL_EVAL,
    ),
    "predicts in training": ("it runs with no gradients, but in training mode", None),
    "still statistics": (
        "it trains on batch statistics, but its running statistics stay at 0 and 1",
        "its momentum is 0, or its buffers are reset. Eval mode will not normalise at all.",
    ),
    "unestimated": (
        "it is first used in eval mode, before its buffers were ever estimated, and its output "
        "is {ratio:,.0f} times that in training mode",
        "call it once in training mode first, or leave it in training mode.",
    ),
}


class WrongMode(MistakeCheck):
    kind, order, wording = KIND, 42, _WORDING
    summary = "Your loop trains in eval mode, or evaluates in training mode."

    def explains(self, pair: Pair) -> bool:
        is_large = "unestimated" in pair.cause.evidence
        return is_large and pair.effect_is("exploding", *OF_UNITS, *OF_TRAINING)
