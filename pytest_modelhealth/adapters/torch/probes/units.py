"""How many units never fire, and how many values sit at a limit, in each activation call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F

from pytest_modelhealth.adapters.limits import FLAT_BEYOND, OFF_BELOW, ONE_HOT, peak_facts
from pytest_modelhealth.adapters.tensors.unpacking import is_strided
from pytest_modelhealth.adapters.torch.probes.calls import Op, Stack
from pytest_modelhealth.adapters.torch.probes.flow import Flow
from pytest_modelhealth.adapters.torch.trees import map_tensors, tensors_in
from pytest_modelhealth.checks.kinds.collapsed_output import CANCELLED
from pytest_modelhealth.dump.facts import Units
from pytest_modelhealth.dump.names import parent_of

_CONVOLUTIONS = [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)]
_RECURRENT = [name + cell for name in ("lstm", "gru", "rnn_tanh") for cell in ("", "_cell")]
_THRESHOLDS = ("gt", "ge", "lt", "le", "sign", "round", "heaviside", "argmax", "argmin")
MASKED_BELOW = -1e3
MOST_ROWS = 1024


@dataclass
class _Site:
    facts: dict[str, Any]
    count: Any = 0  # rows or values seen; tensors stay on the device until the end
    peaks: torch.Tensor | None = None  # each unit's largest input, less the point where it is off
    shape: torch.Size | None = None
    flat: Any = 0
    flat_at_unit_scale: Any = 0


class UnitWatcher:
    def __init__(self, stack: Stack, flow: Flow) -> None:
        self._stack, self._flow = stack, flow
        self._sites: dict[tuple[Any, ...], _Site] = {}
        self._channels_first: int | None = None  # the rank of the latest convolution's input
        self._thresholded: set[tuple[str, torch.Size]] = set()  # by layer and shape
        self._detached: set[tuple[str, torch.Size]] = set()
        self.saw_one_position = False

    def handlers(self) -> dict[str, Callable[[Op], None]]:
        return {
            **dict.fromkeys(OFF_BELOW, self._rectifier),
            **dict.fromkeys(FLAT_BEYOND, self._bounded),
            **dict.fromkeys([*_CONVOLUTIONS, "linear"], self._note_layout),
            **dict.fromkeys(_RECURRENT, self._recurrent),
            **dict.fromkeys(["clamp", "clamp_min", "hardtanh", "relu6"], self._clamp),
            **dict.fromkeys(_THRESHOLDS, partial(self._note_shape, self._thresholded)),
            **dict.fromkeys(["detach", "data"], partial(self._note_shape, self._detached)),
            "softmax": self._softmax,
            "scaled_dot_product_attention": self._fused_attention,
            "multi_head_attention_forward": self._multi_head_attention,
        }

    def results(self, cls: type[Units]) -> Iterator[Units]:
        """A straight-through estimator takes a threshold's value and a steep function's slope."""
        straight_through = self._thresholded & self._detached
        for site in self._sites.values():
            # A softmax has no shape here: beside a threshold it is the soft form of the choice.
            near = site.facts["layer"], parent_of(site.facts["layer"])
            is_surrogate = any(
                layer in near and site.shape in (shape, None) for layer, shape in straight_through
            )
            facts: dict[str, Any] = site.facts | _summary(site)
            yield cls(**facts, is_surrogate=is_surrogate)

    def _note_shape(self, seen: set[tuple[str, torch.Size]], op: Op) -> None:
        if (tensor := self._learned_input(op)) is not None:
            seen.add((self._stack.path, tensor.shape))

    def _site(
        self, op: Op, family: str, tensor: torch.Tensor, units: int = 0, part: int = 0
    ) -> _Site:
        layer, location = self._stack.path, self._stack.location()
        key = layer, op.name, family, location, units, part
        if key not in self._sites:
            facts = {"layer": layer, "location": location, "function": op.name, "family": family}
            sources = sorted(self._flow.tag(tensor).sources)
            self._sites[key] = _Site(facts | {"sources": sources, "units": units})
        return self._sites[key]

    def _learned_input(self, op: Op) -> torch.Tensor | None:
        """The call's input, if gradients pass through it inside the model."""
        tensor = op.arg(0, "input")
        if not self._stack.frames or not isinstance(tensor, torch.Tensor) or tensor.is_nested:
            return None
        usable = tensor.requires_grad and tensor.is_floating_point() and tensor.numel() > 0
        return tensor if usable and tensor.ndim and self._flow.tag(tensor).sources else None

    def _note_layout(self, op: Op) -> None:
        self._channels_first = None if op.name == "linear" else op.arg(0, "input").ndim

    def _rectifier(self, op: Op) -> None:
        if (tensor := self._learned_input(op)) is None or tensor.ndim < 2:
            return
        axis = 1 if tensor.ndim == self._channels_first else tensor.ndim - 1
        site = self._site(op, "dead", tensor, tensor.shape[axis])
        peaks = tensor.detach().amax([other for other in range(tensor.ndim) if other != axis])
        if floor := OFF_BELOW.get(op.name):
            peaks = peaks - floor
        site.peaks = peaks if site.peaks is None else torch.maximum(site.peaks, peaks)
        site.count += tensor.numel() // tensor.shape[axis]

    def _clamp(self, op: Op) -> None:
        suffix = "_val" if op.name == "hardtanh" else ""
        low, high = op.arg(1, "min" + suffix), op.arg(2, "max" + suffix)
        low, high = (0, 6) if op.name == "relu6" else (low, high)
        if isinstance(low, int | float) and low == 0:
            self._rectifier(op)
        if (
            (suffix or op.name == "relu6")
            and high
            and (tensor := self._learned_input(op)) is not None
        ):
            # A rectifier's zeros are judged as dead units, so only its top counts here.
            values = tensor.detach().relu() if low == 0 else tensor.detach() - (low + high) / 2
            self._count_flat(op, tensor, values, high if low == 0 else (high - low) / 2)

    def _bounded(self, op: Op) -> None:
        if (tensor := self._learned_input(op)) is not None:
            self._count_flat(op, tensor, tensor.detach(), FLAT_BEYOND[op.name])

    def _count_flat(
        self, op: Op, tensor: torch.Tensor, values: torch.Tensor, limit: float, part: int = 0
    ) -> None:
        site, values = self._site(op, "saturated", tensor, part=part), _some_rows(values)
        site.shape = tensor.shape
        # Then too few can be flat to matter. On other devices, counting costs less than asking.
        if values.is_cpu and float(values.abs().mean()) < limit / 3:
            site.count += values.numel()
            return
        unmasked = values > 9 * MASKED_BELOW
        site.flat = site.flat_at_unit_scale = site.flat + ((values.abs() > limit) & unmasked).sum()
        site.count += unmasked.sum()

    def _recurrent(self, op: Op) -> None:
        """The gates are fused out of sight, but the input's share of them can be recomputed."""
        if not self._stack.frames:
            return
        tensor, limit = op.args[0], FLAT_BEYOND["tanh" if op.name.startswith("rnn") else "sigmoid"]
        self.saw_one_position |= tensor.ndim == 3 and 1 in tensor.shape[:2]
        with torch.no_grad():
            for depth, (given, weights) in enumerate(_recurrent_layers(op)):
                if weights[0].requires_grad:
                    gates = F.linear(_some_rows(given).float(), weights[0].float())
                    gates = sum(
                        (one for one in weights if one is not None and one.ndim == 1), gates
                    )
                    self._count_flat(op, tensor, gates, limit, part=depth)

    def _softmax(self, op: Op) -> None:
        axis = op.arg(1, "dim")
        if (tensor := self._learned_input(op)) is not None and isinstance(axis, int):
            scores = _some_rows(tensor.detach().movedim(axis, -1))
            self._count_one_hot(op, tensor, scores, is_attention=tensor.ndim > 2)

    def _fused_attention(self, op: Op) -> None:
        query, key = op.arg(0, "query"), op.arg(1, "key")
        if not self._stack.frames or query.is_nested or query.ndim < 3:
            return
        if query.requires_grad or key.requires_grad:
            queries, keys = query.detach()[:2, ..., -32:, :], key.detach()[:2]
            if keys.shape[-3] not in (1, queries.shape[-3]):
                keys = keys.repeat_interleave(queries.shape[-3] // keys.shape[-3], -3)
            scale = op.arg(6, "scale") or query.shape[-1] ** -0.5
            self._count_one_hot(op, query, queries @ keys.mT * scale, is_attention=True)

    def _multi_head_attention(self, op: Op) -> None:
        query, key, heads, packed = op.args[0], op.args[1], op.args[4], op.args[5]
        separate: Any = op.kwargs.get("q_proj_weight"), op.kwargs.get("k_proj_weight")
        weights = separate if packed is None else packed.chunk(3)[:2]
        if not self._stack.frames or query.ndim != 3 or not weights[0].requires_grad:
            return
        queries, keys = (
            F.linear(part.detach()[:, :2], weight.detach()).unflatten(-1, (heads, -1))
            for part, weight in zip((query[-32:], key), weights, strict=True)
        )
        scores = torch.einsum("qbhd,kbhd->bhqk", queries, keys) / math.sqrt(queries.shape[-1])
        self._count_one_hot(op, query, scores, is_attention=True)

    def _count_one_hot(
        self, op: Op, tensor: torch.Tensor, scores: torch.Tensor, *, is_attention: bool
    ) -> None:
        self.saw_one_position |= scores.shape[-1] == 1
        site, scores = self._site(op, "one-hot", tensor), scores.float()
        masked = scores < MASKED_BELOW
        has_choice = (~masked).sum(-1) > 1  # a row with one visible key is one-hot by design

        def one_hot(values: torch.Tensor) -> torch.Tensor:
            return ((values.softmax(-1).amax(-1) > ONE_HOT) & has_choice).sum()

        flat = one_hot(scores)
        site.count, site.flat = site.count + has_choice.sum(), site.flat + flat
        if is_attention:
            flat = one_hot(torch.where(masked, scores, scores / self._input_mean_square()))
        site.flat_at_unit_scale = site.flat_at_unit_scale + flat

    def _input_mean_square(self) -> torch.Tensor | float:
        """Of the layer that projects queries and keys: scores grow with it, whatever the code."""
        for frame in reversed(self._stack.frames):
            if next(frame.layer.module.parameters(), None) is not None:
                floats = [t for t in tensors_in(frame.arguments) if t.is_floating_point()]
                if floats and len(self._stack.frames) > 1:
                    return _some_rows(floats[0].detach()).float().square().mean().clamp(min=1)
                break
        return 1.0


def _recurrent_layers(op: Op) -> Iterator[tuple[torch.Tensor, Sequence[torch.Tensor]]]:
    """The input of each layer of a fused stack, with the weights of its forward direction."""
    if op.name.endswith("_cell"):
        yield op.args[0], op.args[2:]
        return
    is_packed = not isinstance(op.args[3], bool)
    given, sizes = op.args[0], op.args[1 : 1 + is_packed]
    state, weights, has_biases, layers, _, _, both_ways, *layout = op.args[1 + is_packed :]
    ways, each = 1 + both_ways, len(weights) // layers
    for depth in range(layers):
        own = weights[depth * each : (depth + 1) * each]
        yield given, own[: each // ways]
        if depth + 1 < layers:
            start = map_tensors(itemgetter(slice(depth * ways, (depth + 1) * ways)), state)
            alone = has_biases, 1, 0.0, False, both_ways, *layout
            given = getattr(torch, op.name)(given, *sizes, start, own, *alone)[0]


def _some_rows(tensor: torch.Tensor) -> torch.Tensor:
    rows = tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])
    if len(rows) <= MOST_ROWS:
        return rows
    # An odd stride does not fall in step with the usual even sizes.
    return rows[:: (len(rows) // MOST_ROWS) | 1]


def _summary(site: _Site) -> dict[str, float]:
    count = float(site.count)
    if site.peaks is None:
        shares = float(site.flat) / max(count, 1), float(site.flat_at_unit_scale) / max(count, 1)
        return {"count": count, "share": shares[0], "share_at_unit_scale": shares[1]}
    return {"count": count, **peak_facts(site.peaks.tolist())}


class Sums:
    """Watches for a sum that leaves only rounding noise."""

    def __init__(self) -> None:
        self._remainders: list[torch.Tensor] = []

    def see(self, given: torch.Tensor, result: torch.Tensor) -> None:
        if is_strided(given) and given.numel() and result.numel() > 1:
            size = given.detach()[0].abs().mean().clamp(min=1e-30)
            self._remainders.append((result.detach().abs().mean() / size).float())

    def cancel_somewhere(self) -> bool:
        return bool(self._remainders) and bool(torch.stack(self._remainders).min() < CANCELLED)
