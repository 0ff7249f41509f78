"""`modelhealth debug CONFIG`: spaCy's `debug model` for any config, and then the findings."""

from __future__ import annotations

import argparse
import re
import shutil
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pytest_modelhealth.adapters.job import Callbacks
from pytest_modelhealth.adapters.live import LiveLayer, live_layers
from pytest_modelhealth.adapters.tensors.unpacking import to_array
from pytest_modelhealth.cli.options import add_options, given_options
from pytest_modelhealth.dump.names import glob_matches, is_exclusion, leaves_out
from pytest_modelhealth.errors import ArgumentError, ModelHealthError, did_you_mean
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.redaction import redact
from pytest_modelhealth.report.text import Style, counted, layer_name
from pytest_modelhealth.spec.options import Options

_VALUES = 5
_PARTS = 8  # of a prediction
_LABELS = {"dimensions": "dim", "parameters": "param", "gradients": "grad", "attributes": "attr"}
if TYPE_CHECKING:
    from pytest_modelhealth.health.health import Health

HELP = "Train the model of a config for a few steps, show its layers, and print the findings."
_DETAILS = {"dimensions": "-DIM", "parameters": "-PAR", "gradients": "-GRAD", "attributes": "-ATTR"}
_STAGES = ("before initialisation", "after initialisation", "after training", "the prediction")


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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a config file, or a Hugging Face folder")
    parser.add_argument(
        "words", metavar="COMPONENT|KEY=VALUE", nargs="*", help="as --component and --overrides"
    )
    shown = parser.add_argument_group("what to show")
    shown.add_argument("--layers", "-l", help="positions or globs, with commas between them")
    for name, short in _DETAILS.items():
        shown.add_argument(f"--{name}", short, action="store_true", help=f"each layer's {name}")
    for number, stage in enumerate(_STAGES):
        flags = f"--print-step{number}", f"-P{number}"
        shown.add_argument(*flags, dest="stages", action="append_const", const=number, help=stage)
    shown.add_argument("--all", action="store_true", help="every layer, finding and note")
    parser.add_argument(
        "--use-gpu", "--gpu-id", "-g", type=int, metavar="ID", help="-1 for the CPU, else cuda:ID"
    )
    parser.add_argument(
        "--break", dest="stop", action="store_true", help="stop in the debugger in the guilty layer"
    )
    parser.add_argument("--break-at", metavar="GLOB", help="stop in the debugger in this layer")
    add_options(parser, seed="-s")
    _accept_words_anywhere(parser)


def _accept_words_anywhere(parser: argparse.ArgumentParser) -> None:
    """argparse leaves over the words after a flag, and spaCy's `--dotted.key VALUE` overrides."""
    parse = parser.parse_known_args

    def parse_known_args(args: list[str], namespace: Any = None) -> tuple[Any, list[str]]:
        words, dotted, rest = iter(args), [], []
        for word in words:
            if re.match(r"--\w+\.", word):
                dotted.append(word[2:] if "=" in word else f"{word[2:]}={next(words, '')}")
            else:
                rest.append(word)
        arguments, left = parse(rest, namespace)
        arguments.words += [word for word in left if not word.startswith("-")] + dotted
        return arguments, [word for word in left if word.startswith("-")]

    vars(parser)["parse_known_args"] = parse_known_args


def run(arguments: argparse.Namespace) -> int:
    from pytest_modelhealth.cli.output import print_health

    try:
        health = _examine(arguments)
    except (ModelHealthError, BrokenPipeError):
        raise
    except Exception as error:  # the model's own: status 1 would claim that it was judged
        _print_traceback(error)
        return 2
    return print_health(health, complete=arguments.all)


def _examine(arguments: argparse.Namespace) -> Health:
    given = _given(arguments)
    from pytest_modelhealth.run import examine
    from pytest_modelhealth.run.context import RunContext
    from pytest_modelhealth.run.debugger import Debugger
    from pytest_modelhealth.run.hooks import current_hooks

    context = RunContext(current_hooks())
    options = examine.resolve([given], context)
    examine.warn_of_missing_device(options)
    details = [name for name in _DETAILS if getattr(arguments, name)]
    # Asking for details or layers with no stage means the one in which all of them exist.
    numbers = arguments.stages or ([2] if details or arguments.layers else [])
    stages = Stages(numbers, details, arguments.layers, options)
    context = context.followed_by(stages)
    if arguments.stop or arguments.break_at is not None:
        debugger = Debugger(options, context, arguments.break_at, print)
        health = debugger.run()
        debugger.stop(health)
    else:
        health = examine.run(options, context)
    stages.finish(health)
    return health


def _given(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {"model": arguments.config, **given_options(arguments)}
    for word in arguments.words:
        if "=" in word or word.startswith("~"):
            given.setdefault("overrides", []).append(word)
        elif given.setdefault("component", word) != word:
            raise ArgumentError(f"{word!r} is a second component. An override is KEY=VALUE.")
    if arguments.use_gpu is not None:
        if "device" in given:
            raise ArgumentError("--use-gpu and --device say the same thing. Pass one of them.")
        given["device"] = "cpu" if arguments.use_gpu < 0 else f"cuda:{arguments.use_gpu}"
    return given


def _print_traceback(error: Exception) -> None:
    report = traceback.TracebackException.from_exception(error)
    package = sys.modules["pytest_modelhealth"].__path__[0]
    report.stack[:] = [
        f for f in report.stack if not f.filename.startswith(package)
    ] or report.stack
    print(redact("".join(report.format())), end="", file=sys.stderr)
