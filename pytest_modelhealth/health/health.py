"""The result of a run: its measurements as series, and what the checks made of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pytest_modelhealth.dump.finding import Finding, Verdict
from pytest_modelhealth.dump.names import ACTIVATIONS, ROLES
from pytest_modelhealth.dump.ranks import whole
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.dump.statistics import COUNT, Rows, statistic
from pytest_modelhealth.errors import ModelHealthError, did_you_mean
from pytest_modelhealth.health.layers import Layers, gather
from pytest_modelhealth.health.series import Context, Series, pick_step
from pytest_modelhealth.report.series import Table
from pytest_modelhealth.report.words import counted, layer_name, listed

if TYPE_CHECKING:
    from pytest_modelhealth.dump.analyzer import DumpAnalyzer

Steps = int | Iterable[int] | None


class Health:
    """What `examine` returns and the `health` fixture gives.

    `layers` is a glob over dotted paths (`*` is one segment, `**` any number), a module class, a
    compiled regex, or a list of those. `step` is a step's number or a list; -1 is the last.
    """

    def __init__(
        self, dump: DumpAnalyzer, verdict: Verdict, predict: Callable[[], Any] | None = None
    ) -> None:
        self._dump = dump
        self._predict = predict
        self._context = Context(verdict, dump._records[0].header.run.inferred)

    @property
    def dump(self) -> DumpAnalyzer:
        return self._dump

    @property
    def findings(self) -> tuple[Finding, ...]:
        """What fails the test, root cause first."""
        return self._context.verdict.findings

    @property
    def notes(self) -> tuple[Finding, ...]:
        """What is only worth knowing."""
        return self._context.verdict.notes

    @property
    def skipped(self) -> Mapping[str, str]:
        """Each kind that could not be checked, with the reason."""
        return self._context.verdict.skipped

    @cached_property
    def prediction(self) -> Any:
        """The eval-mode output after the last step."""
        if self._predict is None:
            raise ModelHealthError(
                "This run has no prediction: it was recorded from a training loop or read from "
                "a dump. Call the model yourself, or examine it with model= and inputs=."
            )
        return self._predict()

    @property
    def loss(self) -> Series:
        """One value a step. With several optimizers, a row for each: `loss.0`, `loss.1`."""
        steps = self._steps(None)
        losses = [self._record.step(step).losses for step in steps]
        optimizers = sorted({optimizer for step in losses for optimizer in step})
        if not optimizers:
            raise ModelHealthError("No loss was recorded: no step called backward() on a scalar.")
        names = ["loss"] if len(optimizers) == 1 else [f"loss.{one}" for one in optimizers]
        values = np.array([[step.get(one, np.nan) for step in losses] for one in optimizers])
        present = np.array([[one in step for step in losses] for one in optimizers])
        return self._series("loss", names, steps, values, present)

    def grad_norm(self, layers: Any = None, step: Steps = None) -> Series:
        """The L2 norm over all parameters under each layer, before clipping; 0 with no gradient."""
        return self._statistic("grad_norm", "norm", "grad", layers, step)

    def weight_norm(self, layers: Any = None, step: Steps = None) -> Series:
        """The L2 norm over all parameters under each layer, before the step's update."""
        return self._statistic("weight_norm", "norm", "weight", layers, step)

    def activation_rms(self, layers: Any = None, step: Steps = None) -> Series:
        """The root mean square of each layer's output."""
        return self._statistic("activation_rms", "rms", "output", layers, step)

    def update_ratio(self, layers: Any = None, step: Steps = None) -> Series:
        """The norm of the step's update over that of the weights. Absent where they are all 0."""
        paths, steps = self._paths(layers, "update"), self._steps(step)
        updates = self._gather(paths, "update", steps)
        weight_norms = statistic("norm", self._gather(paths, "weight", steps))
        with np.errstate(all="ignore"):
            ratios = statistic("norm", updates) / weight_norms
        present = (updates[..., COUNT] > 0) & (weight_norms != 0)
        return self._series("update_ratio", paths, steps, ratios, present)

    def stat(self, name: str, of: str = "output", layers: Any = None, step: Steps = None) -> Series:
        """Any statistic of "input", "output", "output_grad", "weight", "grad" or "update"."""
        if of not in ROLES:
            raise ModelHealthError(
                f"of={of!r} is not recorded.{did_you_mean(of, ROLES)} "
                f"The choices are {', '.join(ROLES)}."
            )
        return self._statistic(f"{of} {name}", name, of, layers, step)

    def assert_healthy(self) -> None:
        """Raise `AssertionError` with the findings, if there are any."""
        __tracebackhide__ = True
        if self.findings:
            raise AssertionError(self._context.text())

    def __repr__(self) -> str:
        counts = counted(len(self.findings), "finding"), counted(len(self.notes), "note")
        return f"<Health: {', '.join(counts)}>"

    @cached_property
    def _record(self) -> Record:
        return whole(self._dump)

    @cached_property
    def _layers(self) -> Layers:
        return Layers(self._record.header)

    def _paths(self, layers: Any, role: str) -> list[str]:
        if layers is not None:
            return self._layers.select(layers)
        return self._layers.leaves() if role in ACTIVATIONS else self._layers.trainable()

    def _steps(self, step: Steps) -> tuple[int, ...]:
        recorded = tuple(self._record.store.steps())
        if step is None:
            steps = recorded
        else:
            several = step if isinstance(step, Iterable) and not isinstance(step, str) else [step]
            steps = tuple(dict.fromkeys(pick_step(one, recorded) for one in several))
        if not steps:
            raise ModelHealthError("No step is selected, so there is nothing to measure.")
        return steps

    def _gather(self, paths: list[str], role: str, steps: tuple[int, ...]) -> Rows:
        return gather(self._record, self._layers, paths, role, steps)

    def _statistic(self, title: str, name: str, role: str, layers: Any, step: Steps) -> Series:
        paths, steps = self._paths(layers, role), self._steps(step)
        rows = self._gather(paths, role, steps)
        values, present = statistic(name, rows), rows[..., COUNT] > 0
        return self._series(title, paths, steps, values, present)

    def _series(
        self,
        name: str,
        paths: list[str],
        steps: tuple[int, ...],
        values: NDArray[np.float64],
        present: NDArray[np.bool_],
    ) -> Series:
        kept = np.asarray(present.any(axis=1))
        if not kept.any():
            raise ModelHealthError(self._no_cell(name, paths))
        values = np.where(present, values, np.nan)[kept]
        layers, unmeasured = tuple(compress(paths, kept)), tuple(compress(paths, ~kept))
        return Series(Table(name, layers, steps, values, present[kept], unmeasured), self._context)

    def _no_cell(self, name: str, paths: list[str]) -> str:
        if not paths:
            return f"{name} has no layer to measure. Name some with layers=."
        near = did_you_mean(paths[0], set(self._layers.trainable()).difference(paths))
        return (
            f"{name} has no measurement for {listed([layer_name(path) for path in paths], 4)}. "
            "Only a layer with parameters has weights and gradients, only a module that was called "
            f"has activations, and all-zero weights have no update ratio.{near}"
        )
