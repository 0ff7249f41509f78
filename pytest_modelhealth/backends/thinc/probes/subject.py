"""A Thinc model under probing: passes that leave it, and the random state, as they were."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from pytest_modelhealth.backends.limits import is_dormant
from pytest_modelhealth.backends.seeding import seeded
from pytest_modelhealth.backends.thinc.layout import Layout, Weight
from pytest_modelhealth.backends.thinc.objective import Objective
from pytest_modelhealth.backends.thinc.state import preserved
from pytest_modelhealth.backends.thinc.values import is_array
from pytest_modelhealth.checks.probing import ProbeLog


class Subject(ProbeLog):
    def __init__(self, layout: Layout, objective: Objective) -> None:
        self.layout, self.objective = layout, objective
        super().__init__(layout.header)
        self.dormant = [
            weight
            for weight in layout.trainable()
            if is_dormant(weight.value().min(), weight.value().max())
        ]

    @contextmanager
    def trial(self) -> Iterator[None]:
        with seeded(self.seed), preserved(self.layout.model):
            yield

    @property
    def samples_equal(self) -> bool:
        inputs = self.objective.inputs
        if not (isinstance(inputs, list) or is_array(inputs)) or len(inputs) < 2:
            return False
        samples = [one if is_array(one) else str(one) for one in inputs]
        return all(np.array_equal(one, samples[0]) for one in samples)


def switch_on(weights: Iterable[Weight]) -> None:
    """Give them ordinary values, as training does in time for a zero-initialised softmax."""
    generator = np.random.default_rng(0)
    for weight in weights:
        shape = weight.info.shape
        weight.param.assign(generator.normal(0, shape[-1] ** -0.5 if shape[1:] else 0.1, shape))
