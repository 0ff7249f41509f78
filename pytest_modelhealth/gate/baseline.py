"""A profile as a file: JSON with a line for each layer. Reading one runs no code."""

from __future__ import annotations

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_modelhealth.compare.traces import Event, Trace
from pytest_modelhealth.compare.values import Values
from pytest_modelhealth.dump.names import join
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.files import write_atomically
from pytest_modelhealth.gate.profile import MEASURES, Band, Bands, Draw, Layer, Profile, Weight

VERSION = 2
_LEGEND = (
    "a measure is a number, or [typical value, spread over the seeds, value under the first seed]; "
    "a value is its RMS and a sketch, or = for the one before"
)
_CONFLICT = re.compile(r"^(<{7}|={7}|>{7})", re.MULTILINE)
_AGAIN = "Restore it from version control, or write it again with --modelhealth-update."
_MOST_SEEDS = 1000


def write_baseline(path: Path, test: str, profile: Profile) -> None:
    head = {
        "version": VERSION,
        "test": test,
        "legend": _LEGEND,
        "framework": profile.framework,
        "device": profile.device,
        "precision": profile.precision,
        "steps": profile.steps,
        "inputs": profile.inputs,
        "seed": profile.seed,
        "seeds": profile.seeds,
        "weights": _draw_entry(profile.weights),
        "batch": _draw_entry(profile.batch),
        "run": _cells(profile.bands, profile.seeds),
    }
    lines = [f'  "{key}": {_json(value)},\n' for key, value in head.items()]
    layers = _listed([_entry(one, profile.seeds) for one in profile.layers], "  ")
    values = ",\n".join(
        f'    "{key}": {_listed(value, "    ") if isinstance(value, list) else _json(value)}'
        for key, value in _without_repeats_of_eval(profile.values or Values()).plain().items()
    )
    text = f'{{\n{"".join(lines)}  "layers": {layers},\n  "values": {{\n{values}\n  }}\n}}\n'
    write_atomically(path, text)


def _forward_of(trace: Trace) -> list[Event]:
    return [event for event in trace.events if event.operation in ("input", "output")]


def _without_repeats_of_eval(values: Values) -> Values:
    """Most models run alike in both modes, and the file then has their layers once."""
    if not {"eval", "train"} <= values.traces.keys():
        return values
    first, second = (_forward_of(values.traces[mode]) for mode in ("eval", "train"))
    if [(one.key, one.sketch) for one in first] != [(one.key, one.sketch) for one in second]:
        return values
    rest = [
        event
        for event in values.traces["train"].events
        if event.operation not in ("input", "output")
    ]
    return replace(values, traces=values.traces | {"train": Trace([], rest)})


def _values(data: dict[str, Any]) -> Values:
    values = Values.from_plain(data)
    traces = values.traces
    if traces and "start" not in traces:
        raise KeyError("start")
    if {"eval", "train"} <= traces.keys() and not _forward_of(traces["train"]):
        traces["train"].events[:0] = map(replace, _forward_of(traces["eval"]))
        values.rounding["train"] = values.rounding["eval"] | values.rounding["train"]
    return values


def _listed(rows: list[Any], indent: str) -> str:
    return "[\n" + ",\n".join(f"{indent}  {_json(row)}" for row in rows) + f"\n{indent}]"


def read_baseline(path: Path) -> Profile:
    data = _load(path)
    try:
        if _typed(data["version"], int) > VERSION:
            raise ModelHealthError(
                f"The baseline {path} has format version {data['version']}, and this release "
                f"reads version {VERSION}. Upgrade pytest-modelhealth."
            )
        return _profile(data)
    except ModelHealthError:
        raise
    except KeyError as error:
        raise _damaged(path, f"it lacks the key {error}") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise _damaged(path, str(error)) from None


def owner_of(path: Path) -> str | None:
    """The test that a baseline belongs to. None for any other file."""
    try:
        data = _load(path)
    except ModelHealthError:
        return None
    test = data.get("test")
    return test if isinstance(test, str) and "layers" in data else None


def _json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)}: {_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_json, value))}]"
    if isinstance(value, float):
        is_plain = not value or 0.01 <= abs(value) < 1e4 or abs(value) == round(abs(value), 3) < 1
        return f"{value + 0.0:g}" if is_plain else re.sub(r"\.?0*e\+?(-?)0?", r"e\1", f"{value:e}")
    return json.dumps(value)


def _draw_entry(draw: Draw) -> dict[str, Any]:
    return {"checksum": round(draw.checksum, 4), "varies": draw.varies}


def _entry(layer: Layer, seeds: int) -> dict[str, Any]:
    parameters = {
        weight.name.removeprefix(layer.name).lstrip("."): {
            "shape": weight.shape,
            **({} if weight.trainable else {"frozen": True}),
            **({} if weight.key == weight.name else {"key": weight.key}),
            **_cells(weight.bands, seeds),
        }
        for weight in layer.weights
    }
    optional = {"module": layer.module, "shares": layer.shares, "aliases": layer.aliases}
    return {
        "layer": layer.name,
        **{key: value for key, value in optional.items() if value},
        **_cells(layer.bands, seeds),
        "parameters": parameters,
    }


def _cells(bands: Bands, seeds: int) -> dict[str, Any]:
    return {key: _cell(key, bands[key], seeds) for key in MEASURES if key in bands}


def _cell(key: str, band: Band, seeds: int) -> Any:
    """One number if all seeds agree. A fourth counts the seeds, if some did not measure it."""
    measure = MEASURES[key]

    def rounded(scaled: float, digits: int) -> float:
        value = measure.unscaled(scaled)
        return float(f"{value:.{digits}g}") if measure.is_ratio else round(value, 3)

    spread = round(band.spread, 3 if band.spread < 0.1 else 2)
    first = None if band.first is None else rounded(band.first, 4)
    if band.seeds < seeds:
        return [rounded(band.mean, 3), spread, first, band.seeds]
    return [rounded(band.mean, 3), spread, first] if spread else first


def _load(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise ModelHealthError(f"Cannot read the baseline {path}: {error.strerror}.") from None
    except UnicodeError:
        raise _damaged(path, "it is not text") from None
    if marker := _CONFLICT.search(text):
        line = text.count("\n", 0, marker.start()) + 1
        raise ModelHealthError(
            f"The baseline {path} has merge-conflict markers, from line {line}. Finish merging "
            "the model's code, then write the baseline again with --modelhealth-update."
        )
    try:
        return dict(_typed(json.loads(text, object_pairs_hook=_without_repeats), dict))
    except json.JSONDecodeError as error:
        raise _damaged(path, f"line {error.lineno} is not valid JSON ({error.msg})") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise _damaged(path, str(error)) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _require_distinct([key for key, _ in pairs], "key")
    return dict(pairs)


def _require_distinct(names: list[str], noun: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"the {noun} {name!r} appears twice")
        seen.add(name)


def _damaged(path: Path, cause: str) -> ModelHealthError:
    return ModelHealthError(f"The baseline {path} is damaged: {cause}. {_AGAIN}")


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"{value!r:.40} should be of the type {kind.__name__}")
    return value


def _number(value: Any, least: float = -1e100, most: float = 1e100) -> float:
    if type(value) not in (int, float) or not least <= value <= most:
        raise ValueError(f"{value!r:.40} is not a number in the range of its key")
    return float(value)


def _whole(value: Any, least: int, most: float = math.inf) -> int:
    return int(_number(_typed(value, int), least, most))


def _profile(data: dict[str, Any]) -> Profile:
    values = None if _whole(data["version"], 1) == 1 else _values(data["values"])
    seeds = _whole(data["seeds"], 1, _MOST_SEEDS)
    layers = [_layer(entry, seeds) for entry in _typed(data["layers"], list)]
    if not layers:
        raise ValueError("it has no layer")
    _require_distinct([layer.name for layer in layers], "layer")
    return Profile(
        framework=_typed(data["framework"], str),
        device=_typed(data["device"], str),
        precision=_typed(data["precision"], str),
        steps=_whole(data["steps"], 1),
        inputs=[[n if n is None else _whole(n, 0) for n in shape] for shape in data["inputs"]],
        seed=_whole(data["seed"], 0, 2**32 - 1),
        seeds=seeds,
        weights=_draw(data["weights"]),
        batch=_draw(data["batch"]),
        layers=layers,
        bands=_bands(data["run"], seeds),
        values=values,
    )


def _draw(entry: dict[str, Any]) -> Draw:
    return Draw(_number(entry["checksum"]), _typed(entry["varies"], bool))


def _layer(entry: dict[str, Any], seeds: int) -> Layer:
    name, module = _typed(entry.pop("layer"), str), _typed(entry.pop("module", ""), str)
    weights = [_weight(join(name, key), one, seeds) for key, one in entry.pop("parameters").items()]
    shares, aliases = (
        [_typed(path, str) for path in _typed(entry.pop(key, []), list)]
        for key in ("shares", "aliases")
    )
    if module and "calls" not in entry:
        raise KeyError("calls")
    return Layer(name, module, weights, shares, aliases, _bands(entry, seeds))


def _weight(name: str, entry: dict[str, Any], seeds: int) -> Weight:
    shape = tuple(_whole(length, 0) for length in entry.pop("shape"))
    trainable = not _typed(entry.pop("frozen", False), bool)
    if trainable and "reached" not in entry:
        raise KeyError("reached")
    key = _typed(entry.pop("key", name), str)
    return Weight(name, shape, trainable, _bands(entry, seeds), key)


def _bands(cells: dict[str, Any], seeds: int) -> Bands:
    return {key: _band(key, cell, seeds) for key, cell in cells.items()}


def _band(key: str, cell: Any, seeds: int) -> Band:
    if key not in MEASURES:
        raise ValueError(f"{key!r:.40} is not a measure")
    numbers = cell if isinstance(cell, list) else [cell, 0, cell]
    if len(numbers) not in (3, 4):
        raise ValueError(f"{key} should have three or four numbers")
    mean, spread, first, count = [*numbers, seeds][:4]
    scaled = MEASURES[key].scaled
    return Band(
        scaled(_number(mean)),
        _number(spread, 0),
        _whole(count, 1, seeds),
        None if first is None else scaled(_number(first)),
    )
