"""What `modelhealth debug` prints as a run goes by: spaCy's four stages."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pytest_modelhealth.adapters.job import Callbacks
from pytest_modelhealth.adapters.live import LiveLayer, live_layers
from pytest_modelhealth.adapters.tensors.unpacking import to_array
from pytest_modelhealth.dump.names import glob_matches, is_exclusion, leaves_out
from pytest_modelhealth.errors import ModelHealthError, did_you_mean
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.report.text import Style, counted, layer_name
from pytest_modelhealth.spec.options import Options

_VALUES = 5
_PARTS = 8  # of a prediction
_LABELS = {"dimensions": "dim", "parameters": "param", "gradients": "grad", "attributes": "attr"}


class Stages(Callbacks):
    def __init__(
        self, numbers: Collection[int], details: list[str], layers: str | None, options: Options
    ) -> None:
        self._waiting, self._details, self._options = set(numbers), details, options
        self._selectors = [one.strip() for one in (layers or "").split(",") if one.strip()]
        self._style = replace(
            Style.of(sys.stdout), width=max(shutil.get_terminal_size().columns, 40)
        )
        self._trained: list[str] = []

    def run_start(self, model: Any, options: Options) -> None:
        self._options = options
        if self._waiting:
            self._chosen(model)  # a mistake in --layers should not wait for the training
        if 0 in self._waiting:
            self._print(0, "before initialisation", self._layers(model))

    def step_start(self, model: Any, step: int) -> None:
        if 1 in self._waiting:
            self._print(1, "after initialisation", self._layers(model))

    def step_end(self, model: Any, step: int, loss: float | None) -> None:
        # Any step may be the last, and the gradients are gone once training is over.
        if 2 in self._waiting:
            self._trained = self._layers(model)

    def finish(self, health: Health) -> None:
        if 2 in self._waiting:
            title = f"after {counted(len(health.dump.get_iterations()), 'training step')}"
            if self._options.clip_norm and "gradients" in self._details:
                title += f", with gradients clipped to {self._options.clip_norm:g}"
            losses = ", ".join(f"{loss:.4g}" for loss in health.loss.to_numpy().ravel())
            self._print(2, title, [*self._style.wrap(f"loss: {losses}"), *self._trained])
        if 3 in self._waiting:
            parts = list(_parts(health.prediction, "prediction"))
            lines = [line for part in parts[:_PARTS] for line in self._style.wrap(part, 2, 4)]
            rest = [f"  and {len(parts) - _PARTS} more"] if parts[_PARTS:] else []
            self._print(3, "the prediction", lines + rest)

    def _print(self, number: int, title: str, lines: list[str]) -> None:
        self._waiting.discard(number)
        heading = "\n".join(self._style.wrap(f"STEP {number} - {title}"))
        print(self._style.paint(heading, "bold"), *lines, "", sep="\n")

    def _layers(self, model: Any) -> list[str]:
        lines = []
        for position, layer in self._chosen(model):
            name = f"{layer_name(layer.paths[0])} " if layer.paths else ""
            lines += self._style.wrap(f"Layer {position}: {name}({layer.kind})")
            for detail in self._details:
                for key, value in getattr(layer, detail)().items():
                    lines += self._style.wrap(f"{_LABELS[detail]} {key}: {_shown(value)}", 2, 4)
        return lines

    def _chosen(self, model: Any) -> list[tuple[int, LiveLayer]]:
        layers = list(enumerate(live_layers(model, self._options.component)))
        picks = [one for one in self._selectors if not is_exclusion(one)]
        positions = {one for selector in picks for one in _select(selector, layers)}
        return [
            (position, layer)
            for position, layer in layers
            if (position in positions or not picks)
            and not any(leaves_out(self._selectors, path) for path in layer.paths)
        ]


def _select(selector: str, layers: list[tuple[int, LiveLayer]]) -> list[int]:
    if selector.isdecimal():
        if int(selector) < len(layers):
            return [int(selector)]
        raise ModelHealthError(
            f"--layers: there is no layer {selector}. Positions run from 0 to {len(layers) - 1}."
        )
    paths = {path: position for position, layer in layers for path in layer.paths}
    if found := [position for path, position in paths.items() if glob_matches(selector, path)]:
        return found
    near = did_you_mean(selector, paths) or " -P1 lists the layers."
    raise ModelHealthError(f"--layers: {selector!r} matches no layer.{near}")


def _shown(value: Any) -> str:
    """An array is its shape, the start of its first row, and its norm."""
    value = to_array(value) if isinstance(value, torch.Tensor) else value
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiubc":
        return f"{value!s:.200}"
    row = value.ravel()[: min(_VALUES, value.shape[-1] if value.ndim else 1)]
    with np.errstate(all="ignore"):
        norm = np.linalg.norm(np.abs(value).astype(np.float64).ravel())
    return f"{value.shape} [{' '.join(f'{one:.3g}' for one in row)}] norm {norm:.3g}"


def _parts(value: Any, name: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _parts(item, f"{name}.{key}")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _parts(item, f"{name}[{index}]")
    elif hasattr(value, "has_annotation"):
        yield f"{name}: {_annotated(value)}"
    else:
        is_ragged = hasattr(value, "lengths") and hasattr(value, "data")
        yield f"{name}: {_shown(value.data if is_ragged else value)}"


def _annotated(doc: Any) -> str:
    """A spaCy Doc, with what a component wrote into it."""
    labels = ([one.tag_ or one.pos_ or one.dep_ or one.ent_type_ or one.lemma_] for one in doc)
    words = ("/".join(filter(None, [t.text, *label])) for t, label in zip(doc, labels, strict=True))
    return " ".join([*words, *(f"{label}={score:.3g}" for label, score in doc.cats.items())])
