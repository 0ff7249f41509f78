"""Units that are copies of each other, and that no target could tell apart."""

from __future__ import annotations

import numpy as np

from pytest_modelhealth.backends.tensors.twins import Twins
from pytest_modelhealth.backends.thinc.layout import Weight
from pytest_modelhealth.backends.thinc.probes.gradients import traced_backward
from pytest_modelhealth.backends.thinc.probes.subject import Subject
from pytest_modelhealth.backends.thinc.values import as_tensor


def measure_symmetry(subject: Subject, candidates: list[Weight]) -> list[Weight]:
    """Push on the output at random. Returns the candidates that this did not settle."""
    matrices = (weight for weight in candidates if len(weight.info.shape) > 1)
    alike = {w: twins for w in matrices if (twins := Twins.of(as_tensor(w.value()), 0))}
    if not alike:
        return []
    generator, unsettled = np.random.default_rng(subject.seed), []
    with subject.trial():
        seen = traced_backward(
            subject, lambda dY: dY * 0 + generator.normal(size=dY.shape).astype("f")
        )
        for weight, twins in alike.items():
            if weight.owner not in seen.read_floats:
                continue  # a lookup table's rows are entries, not units
            if (gradient := weight.param.gradient()) is None or not gradient.any():
                unsettled.append(weight)
            else:
                facts = twins.facts(as_tensor(weight.value()), as_tensor(gradient))
                subject.note("symmetry", parameter=weight.name, **facts)
    return unsettled
