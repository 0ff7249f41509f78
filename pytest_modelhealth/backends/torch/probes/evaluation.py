"""The passes in eval mode after the last step: the prediction, and what it depends on."""

from __future__ import annotations

from typing import Any

import torch

from pytest_modelhealth.backends.probing import ROUNDING, CannotProbe
from pytest_modelhealth.backends.seeding import RandomState
from pytest_modelhealth.backends.tensors.differences import relative_change
from pytest_modelhealth.backends.torch.capture.recorder import ModelCall
from pytest_modelhealth.backends.torch.layout import Weight
from pytest_modelhealth.backends.torch.probes import leaks
from pytest_modelhealth.backends.torch.probes.collapse import measure_collapse, seems_collapsed
from pytest_modelhealth.backends.torch.probes.predicting import Predictor
from pytest_modelhealth.backends.torch.probes.randomness import explain_draws, explain_state
from pytest_modelhealth.backends.torch.probes.subject import Promises, Subject
from pytest_modelhealth.backends.torch.probes.variants import fresh_sample

KINDS = (*leaks.KINDS, "eval-nondeterminism", "collapsed-output")


def evaluate(
    subject: Subject, call: ModelCall, promises: Promises, dormant: list[Weight]
) -> list[Any]:
    """Probe one call. Returns its output in a list, which is empty if the call failed."""
    outputs: list[Any] = []
    axis, collapsed = promises.batch_dim or 0, False
    with subject.measuring(*KINDS), subject.trial("eval") as trial:
        predict = Predictor(trial, promises.output)
        try:
            prediction = predict(call).clone()
        finally:
            outputs += [] if predict.output is None else [predict.output]
        if prediction.isnan().all():
            raise CannotProbe("the prediction in eval mode is NaN")
        _probe_dependence(predict, call, prediction, promises)
        if subject.wants("collapsed-output"):
            with subject.measuring("collapsed-output"):
                collapsed = seems_collapsed(call, prediction, axis)
    if collapsed:
        with subject.measuring("collapsed-output"):
            measure_collapse(subject, call, dormant, axis)
    return outputs


def _probe_dependence(
    predict: Predictor, call: ModelCall, prediction: torch.Tensor, promises: Promises
) -> None:
    """On a healthy model the leak passes also show that a call repeats, which saves a pass."""
    trial, subject = predict.trial, predict.trial.subject
    before, after = trial.seeded, RandomState()
    keeps_state = trial.state.has_changed()
    from_host = after.host_differs(before)
    draws = from_host or after.torch_differs(before)
    probe = leaks.Leaks(predict, call, prediction, promises, draws=draws)
    probe.look()
    with subject.measuring("eval-nondeterminism"):
        if keeps_state or probe.doubts or not probe.passes:
            change = relative_change(prediction, predict(call))
            if change is None or change > ROUNDING:
                other = ModelCall(call.layer, *fresh_sample((call.args, call.kwargs)))
                explain_state(predict, call, other, change or 1.0)
                subject.skip("two calls on one batch already differ", *probe.doubts)
                return
        if draws and subject.wants("eval-nondeterminism"):
            explain_draws(predict, call, from_host=from_host)
    probe.locate()
