"""From the record of one run to its profile."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from pytest_modelhealth.compare.values import TABLE, Values
from pytest_modelhealth.dump.facts import recorded_parameters
from pytest_modelhealth.dump.names import ACTIVATIONS, lineage
from pytest_modelhealth.dump.records import Node, Parameter, Record, Step
from pytest_modelhealth.dump.statistics import COUNT, SQUARE_SUM, SUM, nonfinite_rows, statistic
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.gate.profile import MEASURES, Band, Bands, Draw, Layer, Profile, Weight


def profile_of(record: Record) -> Profile:
    steps, run = record.store.steps(), record.header.run
    if not steps:
        raise ModelHealthError("No optimizer step was recorded, so there is nothing to compare.")
    first, last = _Numbers(record, steps[0]), _Numbers(record, steps[-1])
    entered = (node for node in record.header.nodes.values() if node.entered is not None)
    outermost = sorted(entered, key=lambda node: node.entered or 0)[:1]
    return Profile(
        framework=f"{run.backend} {run.version}".strip(),
        device=run.device,
        precision=run.precision,
        steps=len(steps),
        inputs=[list(shape) for shape in run.input_shapes],
        seed=run.seed,
        seeds=1,
        weights=first.draw(record.header.parameters, "weight"),
        batch=first.draw([node.name for node in outermost], "input"),
        layers=_layers(record, first, last),
        bands=_bands({"loss": first.loss, "last_loss": last.loss, "finite": last.is_finite()}),
        values=values_of(record),
    )


def values_of(record: Record) -> Values | None:
    try:
        return next(map(Values.from_plain, record.header.probes.get(TABLE, [])), None)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise ModelHealthError(f"The dump's table {TABLE!r} is damaged: {error}.") from None


class _Numbers:
    """One step's statistics by tensor. NaN where there is none."""

    def __init__(self, record: Record, index: int) -> None:
        self._record = record
        self._step: Step = record.step(index)
        names = ("count", "rms", "mean", "abs_mean", "zero_fraction")
        self._columns = {name: statistic(name, self._step.rows).tolist() for name in names}
        probes = record.header.probes.get("balance", [])
        self.balances = {probe["parameter"]: probe["balance"] for probe in probes}
        self.loss = sum(self._step.losses.values()) if self._step.losses else math.nan

    def get(self, name: str, owner: str, role: str) -> float:
        tensor = self._record.tensor_id(owner, role)
        if tensor is None or not self._columns["count"][tensor]:
            return math.nan
        return float(self._columns[name][tensor])

    def over_rms(self, name: str, owner: str, role: str) -> float:
        return self.get(name, owner, role) / (self.get("rms", owner, role) or math.nan)

    def has(self, owner: str, role: str) -> bool:
        return self.get("count", owner, role) > 0

    def ran(self, node: Node) -> bool:
        return self.has(node.name, "output") or self.has(node.name, "input")

    def is_finite(self) -> bool:
        """Activations do not count, since a mask may hold infinities."""
        tensors, broken = self._record.header.tensors, nonfinite_rows(self._step.rows)
        roles = {tensors[index].role for index in broken.nonzero()[0]}
        return roles <= set(ACTIVATIONS) and all(map(math.isfinite, self._step.losses.values()))

    def is_continuous(self, owner: str, role: str) -> bool:
        tensor = self._record.tensor_id(owner, role)
        dtype = "" if tensor is None else self._record.header.tensors[tensor].dtype
        return "float" in dtype or "complex" in dtype

    def rate(self, parameter: Parameter) -> float:
        if parameter.optimizer is None or parameter.group is None:
            return math.nan
        rates = self._step.rates.get(parameter.optimizer, ())
        return rates[parameter.group] if parameter.group < len(rates) else math.nan

    def draw(self, owners: Iterable[str], role: str) -> Draw:
        """A checksum that no tensor's name, place or scale affects."""
        wanted = set(owners)
        rows = (
            self._step.rows[index]
            for index, tensor in enumerate(self._record.header.tensors)
            if tensor.role == role and tensor.owner in wanted
        )
        usable = (row for row in rows if row[COUNT] and 0 < row[SQUARE_SUM] < math.inf)
        return Draw(math.fsum(row[SUM] / math.sqrt(row[SQUARE_SUM]) for row in usable) % 10)


def _layers(record: Record, first: _Numbers, last: _Numbers) -> list[Layer]:
    header = record.header
    parameters = recorded_parameters(header)
    owners = [node for node in header.nodes.values() if node.parameters]
    # What flows through a container says nothing about the parameters that it holds itself.
    containers = {
        path for node in owners if node.calls for path in lineage(node.name) if path != node.name
    }
    layers: list[Layer] = []
    taken: set[str] = set()
    for node in _in_running_order(list(header.nodes.values()), first):
        own = [parameters[name] for name in node.parameters if name not in taken]
        shares = [name for name in node.parameters if name in taken]
        taken.update(node.parameters)
        weights = [_weight(parameter, node, first, last) for parameter in own]
        if node.name in containers:
            layers += [Layer(weight.name, "", [weight]) for weight in weights]
        elif node.parameters:
            bands = _activity(node, first)
            layers.append(Layer(node.name, _class_of(node), weights, shares, node.aliases, bands))
    return layers


def _in_running_order(nodes: list[Node], first: _Numbers) -> list[Node]:
    """A module that sat the first step out follows the siblings declared before it."""
    places: dict[str, int] = {}
    latest: dict[str, int] = {}  # so far, of all modules under a path
    for node in nodes:
        above = list(lineage(node.name))
        if node.entered is not None and first.ran(node):
            places[node.name] = node.entered
            latest.update({path: max(latest.get(path, 0), node.entered) for path in above})
        else:
            places[node.name] = next((latest[path] for path in above if path in latest), -1)
    return sorted(nodes, key=lambda node: places[node.name])


def _class_of(node: Node) -> str:
    library = node.classes[0].partition(".")[0] if node.classes else ""
    is_stock = library in ("torch", "thinc")
    return f"{library}.{node.class_name}" if is_stock else node.class_name or "Module"


def _activity(node: Node, first: _Numbers) -> Bands:
    name = node.name
    values = {
        "calls": node.calls if first.ran(node) else 0,
        "output_size": first.get("count", name, "output"),
        "output": first.get("rms", name, "output"),
    }
    if first.is_continuous(name, "input"):
        values["input_size"] = first.get("count", name, "input")
        values["input"] = first.get("rms", name, "input")
        values["input_mean"] = first.over_rms("mean", name, "input")
        values["input_zeros"] = first.get("zero_fraction", name, "input")
    return _bands(values)


def _weight(parameter: Parameter, node: Node, first: _Numbers, last: _Numbers) -> Weight:
    name = parameter.name
    paths = (name, *parameter.aliases)
    path = next((one for one in paths if one.rpartition(".")[0] == node.name), name)
    weight = Weight(path, tuple(parameter.shape), parameter.trainable, key=min(paths))
    values = {"init": first.get("rms", name, "weight")}
    if parameter.trainable:
        values["rate"] = first.rate(parameter)
        values["reached"] = first.has(name, "grad") or last.has(name, "grad")
        for prefix, numbers in (("", first), ("last_", last)):
            if numbers.has(name, "grad"):
                values[f"{prefix}grad"] = numbers.get("rms", name, "grad")
                values[f"{prefix}update"] = numbers.get("rms", name, "update")
        if weight.is_matrix:
            values["grad_evenness"] = first.over_rms("abs_mean", name, "grad")
            values["grad_balance"] = first.balances.get(name, math.nan)
    weight.bands = _bands(values)
    return weight


def _bands(values: Mapping[str, float]) -> Bands:
    return {
        key: Band.of(MEASURES[key].scaled(float(value)))
        for key, value in values.items()
        if math.isfinite(value)
    }
