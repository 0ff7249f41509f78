"""The result of a run: its measurements as series, and what the checks made of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pytest_modelhealth.dump.finding import Finding, Verdict
from pytest_modelhealth.dump.names import ACTIVATIONS, ROLES, covers, entries, is_under
from pytest_modelhealth.dump.ranks import whole
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.dump.statistics import COUNT, ZEROS, Rows, statistic
from pytest_modelhealth.errors import ModelHealthError, did_you_mean
from pytest_modelhealth.health.layers import Layers, gather, zeros
from pytest_modelhealth.health.series import Context, Presentation, Series, pick_step
from pytest_modelhealth.report.series import Table
from pytest_modelhealth.report.text import counted, layer_name, listed

if TYPE_CHECKING:
    from pytest_modelhealth.dump.analyzer import DumpAnalyzer

Steps = int | Iterable[int] | None


class Health:
    """What `examine` returns and the `health` fixture gives.

    `layers` is a glob over dotted paths (`*` is one segment, `**` any number), a module class, a
    compiled regex, or a list of those. A glob with a leading `!` leaves layers out.
    `step` is a step's number or a list; -1 is the last.
    """

    def __init__(
        self,
        dump: DumpAnalyzer,
        verdict: Verdict,
        predict: Callable[[], Any] | None = None,
        presentation: Presentation | None = None,
    ) -> None:
        self._dump = dump
        self._predict = predict
        inferred = dump._records[0].header.run.inferred
        self._context = Context(verdict, inferred, presentation or Presentation())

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
        """The norm of the step's update over that of the weights. Absent where they leave 0."""
        paths, steps = self._paths(layers, "update"), self._steps(step)
        updates = self._gather(paths, "update", steps, layers)
        moved = statistic("norm", updates)
        sizes = statistic("norm", self._gather(paths, "weight", steps, layers))
        with np.errstate(all="ignore"):
            ratios = np.where((moved == 0) & (sizes == 0), 0.0, moved / sizes)
        present = (updates[..., COUNT] > 0) & ((sizes != 0) | ~(moved > 0))
        present = self._judged(present, paths, "update", steps, layers)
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
        default = self._layers.leaves() if role in ACTIVATIONS else self._layers.trainable()
        return self._layers.select(layers, default)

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

    def _gather(self, paths: list[str], role: str, steps: tuple[int, ...], layers: Any) -> Rows:
        return gather(self._record, self._layers, paths, role, steps, layers)

    def _statistic(self, title: str, name: str, role: str, layers: Any, step: Steps) -> Series:
        paths, steps = self._paths(layers, role), self._steps(step)
        rows = self._gather(paths, role, steps, layers)
        unused = np.zeros(len(paths), bool)
        if role in ACTIVATIONS and rows[..., COUNT].any():
            trained = {one.owner for one in self._record.header.tensors if one.role == "grad"}
            unused[:] = [self._layers.is_unused(path, trained) for path in paths]
            rows[unused] = zeros(1)
        present = self._judged(rows[..., COUNT] > 0, paths, role, steps, layers, unused)
        never = [layer_name(path) for path in compress(paths, unused & present.any(axis=1))]
        remark = (
            f"  Never called, so counted as 0: {listed(never, 3)}. "
            f"layers={'!' + never[0]!r} leaves one out."
            if never
            else ""
        )
        return self._series(title, paths, steps, statistic(name, rows), present, remark)

    def _judged(
        self,
        present: NDArray[np.bool_],
        paths: list[str],
        role: str,
        steps: tuple[int, ...],
        layers: Any,
        unused: NDArray[np.bool_] | bool = False,
    ) -> NDArray[np.bool_]:
        """The cells, less those in which a layer stands still as an `Allow` says that it may."""

        def excused(kind: str, of: str) -> NDArray[np.bool_]:
            allowed = np.array(self._allowed(kind, paths), bool)
            if not allowed.any():
                return np.zeros_like(present)
            rows = self._gather(paths, of, steps, layers)
            is_still: NDArray[np.bool_] = rows[..., ZEROS] == rows[..., COUNT]
            return np.where(allowed[:, None], is_still, False)

        if role == "weight":
            return present
        still = excused("no-gradient", "output_grad" if role in ACTIVATIONS else "grad")
        if role in ("input", "output"):
            still &= np.reshape(unused, (-1, 1))
        if role == "update":
            still |= excused("not-updated", "update")
        # What was asked for by its very name is answered, and so is a question about those alone.
        named = {one for one in entries(layers) if isinstance(one, str)}
        still[np.array([path in named for path in paths], bool)] = False
        judged: NDArray[np.bool_] = present & ~still
        return judged if judged.any() else present

    def _allowed(self, kind: str, paths: list[str]) -> list[bool]:
        """For each path, whether an `Allow` names it, or names the fault that starves it."""
        waivers = [one["layers"] for one in self._record.header.run.allow if one["kind"] == kind]

        def is_waived(path: str) -> bool:
            return any(covers(globs, path) for globs in waivers)

        waived = [one for one in self.notes if one.kind == kind and is_waived(one.layer)]
        starved = {one.layer for note in waived for one in note.symptoms if one.kind == kind}

        def is_allowed(path: str) -> bool:
            return is_waived(path) or any(is_under(path, layer) for layer in starved)

        def trainable(path: str) -> list[str]:
            return [one.name for one in self._layers.parameters_under(path) if one.trainable]

        return [
            bool(waivers) and (is_allowed(path) or all(map(is_allowed, trainable(path) or [path])))
            for path in paths
        ]

    def _series(
        self,
        name: str,
        paths: list[str],
        steps: tuple[int, ...],
        values: NDArray[np.float64],
        present: NDArray[np.bool_],
        remark: str = "",
    ) -> Series:
        kept = np.asarray(present.any(axis=1))
        if not kept.any():
            raise ModelHealthError(self._no_cell(name, paths))
        values = np.where(present, values, np.nan)[kept]
        layers, unmeasured = tuple(compress(paths, kept)), tuple(compress(paths, ~kept))
        table = Table(name, layers, steps, values, present[kept], unmeasured)
        return Series(table, self._context, remark)

    def _no_cell(self, name: str, paths: list[str]) -> str:
        if not paths:
            return f"{name} has no layer to measure. Name some with layers=."
        near = did_you_mean(paths[0], set(self._layers.trainable()).difference(paths))
        return (
            f"{name} has no measurement for {listed([layer_name(path) for path in paths], 4)}. "
            "Only a layer with parameters has weights and gradients, only a module that was called "
            f"has activations, and a step away from all-zero weights has no ratio.{near}"
        )
