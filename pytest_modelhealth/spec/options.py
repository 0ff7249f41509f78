"""The options of a run: one set of names for the marker, `examine`, configs and commands."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from pytest_modelhealth.checks import CHECK_KINDS, Allow, check_kind
from pytest_modelhealth.errors import ArgumentError, ModelHealthError, did_you_mean
from pytest_modelhealth.redaction import redact
from pytest_modelhealth.spec.comparisons import Comparison

ACCUMULATING = ("allow", "watch", "compare", "overrides")
_SET_BY_TRAINING_CODE = (
    "inputs targets loss compute_loss optimizer scheduler clip_norm accumulate precision dropout"
).split()


class Steps:
    """A count, a list of steps, or ranges such as "0|5-8". None and "all" mean every step."""

    def __init__(self, given: Any) -> None:
        is_all = given is None or (isinstance(given, str) and given == "all")
        self._spans = None if is_all else _spans(given)
        if self._spans is not None and not (self._spans and all(self._spans)):
            raise ArgumentError(
                f"steps={given!r:.80} is not valid: pass a count of 1 or more, a list of steps "
                "from 0 up, or ranges such as '0|5-8'."
            )
        self.end = None if self._spans is None else max(span.stop for span in self._spans)

    def __contains__(self, step: int) -> bool:
        return self._spans is None or any(step in span for span in self._spans)


def _spans(given: Any) -> list[range]:
    """What is not valid gives an empty range."""
    if isinstance(given, str):
        found = [re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", one) for one in given.split("|")]
        return [range(int(m[1]), int(m[2] or m[1]) + 1) if m else range(0) for m in found]
    if isinstance(given, range) and given.step > 0 and given.start >= 0:
        return [given]
    if isinstance(given, Iterable):
        return [range(one, one + 1) if _is_index(one) else range(0) for one in given]
    return [range(given)] if _is_index(given) else []


def _is_index(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


@dataclass(frozen=True)
class Options:
    """Options after checking and merging. None means off, or inferred."""

    model: Any = None
    overrides: tuple[str | tuple[str, Any], ...] = ()  # Hydra strings and (key, value), in order
    user_dir: str | os.PathLike[str] | None = None
    component: str | None = None
    inputs: Any = None
    targets: Any = None
    loss: Any = None
    compute_loss: Any = None
    output: str | int | None = None
    optimizer: Any = None
    scheduler: Any = None
    clip_norm: float | None = None
    accumulate: int = 1
    precision: str | None = None
    dropout: float | None = None
    train: Any = None
    steps: int = 3
    seed: int = 0
    device: str = "cpu"
    checks: tuple[str, ...] | None = None
    allow: tuple[Allow, ...] = ()
    watch: tuple[Any, ...] = ()
    compare: tuple[Comparison, ...] = ()
    causal: bool | None = None
    padding_mask: str | int | None = None  # False: the user wrote None, to have none inferred
    batch_dim: int | None = 0
    keep: Any = None
    tolerance: float | Mapping[str, float] | None = None
    sketching: Mapping[str, Any] | None = None  # set by the gate alone: a `compare.values.Plan`

    def comparisons(self, *, of_training: bool = False) -> list[Comparison]:
        """Those that `checks` leaves on: the ones of whole trainings, or all others."""
        wanted = [one for one in self.compare if self.checks is None or one.kind in self.checks]
        return [one for one in wanted if (one.name == "training") == of_training]


NAMES = tuple(field.name for field in fields(Options) if field.name != "sketching")


def validated(given: Mapping[str, Any]) -> dict[str, Any]:
    """The given options in their one normal form. Validating twice changes nothing."""
    for name in given:
        if name not in NAMES:
            near = did_you_mean(name, NAMES) or f" The options are {', '.join(NAMES)}."
            raise ArgumentError(f"Unknown option {name!r}.{near}")
    return {
        name: _PARSERS[name](name, value) if name in _PARSERS else value
        for name, value in given.items()
    }


def merged(*levels: Mapping[str, Any]) -> dict[str, Any]:
    """Merge key by key, from the weakest level to the strongest."""
    result: dict[str, Any] = {}
    for level in levels:
        for name, value in validated(level).items():
            result[name] = (*result.get(name, ()), *value) if name in ACCUMULATING else value
    return result


def unused(options: Mapping[str, Any]) -> list[str]:
    """A sentence for each group of these validated options that another leaves without effect."""

    def given(name: str) -> bool:
        value, default = options.get(name), getattr(Options, name)
        return value is not None and (default is None or value != default)

    def sentence(names: list[str], beside: str) -> list[str]:
        listed, verb = ", ".join(f"{name}=" for name in names), "are" if names[1:] else "is"
        return [f"{listed} {verb} unused beside {beside}"] if names else []

    model = options.get("model")
    is_torch = hasattr(model, "named_modules")
    if given("train"):
        # An instance tells which of the models that a function trains is meant.
        is_meant = is_torch and not isinstance(model, type) and callable(options["train"])
        names = [*([] if is_meant else ["model"]), "overrides", *_SET_BY_TRAINING_CODE]
        beside = "train=, whose code brings its own model, data, loss and optimizer"
        return sentence(list(filter(given, names)), beside)
    found = []
    if given("loss") and given("compute_loss"):
        found += sentence(["loss"], "compute_loss=, which takes its place")
    if given("component") and is_torch:
        found += sentence(["component"], "a model= that is one torch module")
    return found


def refuse_unused(given: Mapping[str, Any]) -> None:
    """For the options of one mark, call or file. What is inherited from another is only listed."""
    if found := unused(validated(given)):
        raise ArgumentError(f"{'; '.join(found)}. Drop one of the two.")


_Parser = Callable[[str, Any], Any]


def _refuse(name: str, value: Any, expected: str) -> ModelHealthError:
    text = redact(repr(value))
    shown = f"<{type(value).__name__} object>" if "\n" in text else text[:80]
    return ArgumentError(f"{name}={shown} is not valid: {name} must be {expected}.")


def _optional(parse: _Parser) -> _Parser:
    return lambda name, value: None if value is None else parse(name, value)


def _instance(types: Any, expected: str) -> _Parser:
    def parse(name: str, value: Any) -> Any:
        if not isinstance(value, types):
            raise _refuse(name, value, expected)
        return value

    return parse


def _number(expected: str, accept: Callable[[float], bool], *, whole: bool = False) -> _Parser:
    def parse(name: str, given: Any) -> float:
        value = given
        if isinstance(given, str):
            if re.fullmatch(r"\s*[-+]?\d+,\d+\s*", given):
                raise _refuse(name, given, f"{expected}, written with a point and no comma")
            try:
                value = int(given) if given.strip().isdigit() else float(given)
            except ValueError:
                raise _refuse(name, given, expected) from None
        number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else None
        if number is None or not accept(number) or (whole and not number.is_integer()):
            raise _refuse(name, given, expected)
        return int(number) if whole else number

    return parse


_count = _number("a whole number, 1 or more", lambda value: value >= 1, whole=True)
_factor = _number("a factor of 1 or more", lambda value: value >= 1)


def _clip_norm(name: str, value: Any) -> Any:
    if isinstance(value, float) and callable(value):  # a config's own kind of clipping
        return value
    return _number("a norm, or 0 for no clipping", lambda norm: norm >= 0)(name, value)


def _boolean(name: str, value: Any) -> bool:
    if isinstance(value, str):
        value = {"true": True, "false": False}.get(value.strip().lower(), value)
    if not isinstance(value, bool):
        raise _refuse(name, value, "True or False")
    return value


def _padding_mask(name: str, value: Any) -> Any:
    parse = _instance(str | int, "the key or position of the mask in inputs, or None")
    return False if value is None else parse(name, value)


def _precision(name: str, value: Any) -> str | None:
    if value not in (None, "fp32", "bf16", "fp16"):
        raise _refuse(name, value, "'bf16', 'fp16' or None")
    return None if value == "fp32" else value


def _device(name: str, value: Any) -> str:
    if not re.fullmatch(r"[a-z]+(:\d+)?", str(value)):
        raise _refuse(name, value, "a device such as 'cpu', 'cuda' or 'cuda:1'")
    return str(value)


def _several(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    is_list = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    return tuple(value) if is_list else (value,)


def _checks(name: str, value: Any) -> tuple[str, ...] | None:
    if value is None or value == "all":
        return None
    kinds = _several(value)
    for kind in kinds:
        check_kind(kind, CHECK_KINDS, name)
    return kinds


def _allow(name: str, value: Any) -> tuple[Allow, ...]:
    def waiver(one: Any) -> Allow:
        if isinstance(one, Allow):
            return one
        if isinstance(one, Mapping) and set(one) - {"layers"} == {"kind", "reason"}:
            return Allow(**one)
        raise _refuse(name, one, "a list of Allow(kind, layers, reason=...), or of such mappings")

    return tuple(map(waiver, _several(value)))


def _compare(name: str, value: Any) -> tuple[Comparison, ...]:
    parse = _instance(Comparison, "a list of comparisons, such as [parity.cached()]")
    return tuple(parse(name, one) for one in _several(value))


def _overrides(name: str, value: Any) -> tuple[str | tuple[str, Any], ...]:
    result: list[str | tuple[str, Any]] = []
    for one in _several(value):
        for entry in one.items() if isinstance(one, Mapping) else [one]:
            is_pair = isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[0], str)
            if not is_pair and not isinstance(entry, str):
                raise _refuse(name, value, "a mapping of dotted keys, or a list of 'key=value'")
            result.append(entry)
    return tuple(result)


def _tolerance(name: str, value: Any) -> float | dict[str, float]:
    if isinstance(value, Mapping):
        return {glob: _factor(name, factor) for glob, factor in value.items()}
    return float(_factor(name, value))


_PARSERS: dict[str, _Parser] = {
    "overrides": _overrides,
    "user_dir": _optional(_instance(str | os.PathLike, "the path of a folder")),
    "component": _optional(_instance(str, "a name")),
    "loss": _optional(_instance((Callable, Mapping), "a function loss(output, targets)")),
    "compute_loss": _optional(_instance(Callable, "a function of (model, inputs, targets)")),
    "output": _optional(_instance(str | int, "a key, an index or a module path")),
    "optimizer": _optional(
        _instance((Callable, Mapping), "a function optimizer(model), or a config mapping")
    ),
    "scheduler": _optional(
        _instance((Callable, Mapping), "a function scheduler(optimizer), or a config mapping")
    ),
    "clip_norm": _optional(_clip_norm),
    "accumulate": _count,
    "precision": _precision,
    "dropout": _optional(_number("a rate from 0 to 1", lambda value: 0 <= value <= 1)),
    "train": _optional(_instance((Callable, str, list, tuple), "a function or a command line")),
    "steps": _count,
    "seed": _number("a whole number from 0 to 2**32 - 1", lambda v: 0 <= v < 2**32, whole=True),
    "device": _device,
    "checks": _checks,
    "allow": _allow,
    "watch": lambda name, value: _several(value),
    "compare": _compare,
    "causal": _optional(_boolean),
    "padding_mask": _padding_mask,
    "batch_dim": _optional(_number("an axis or None", lambda value: value >= 0, whole=True)),
    "tolerance": _optional(_tolerance),
}
