"""The plots of the HTML report, as inline SVG. Hovering over a mark names it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape

from pytest_modelhealth.report.plot_data import LayerPoint, PlotData, Point, is_outside
from pytest_modelhealth.report.text import layer_name

_WIDTH, _LEFT, _RIGHT, _TOP = 960, 84, 16, 18
_DEPTH_HEIGHT, _CELL_HEIGHT = 190, 16
_LOSS_WIDTH, _LOSS_HEIGHT = 420, 110
_MOST_NAMES, _LONGEST_NAME = 32, 24
_LEVEL_NAMES = 5  # more are slanted
_MOST_DECADES = 12
_HEAT = ((252, 245, 200), (110, 190, 170), (40, 100, 160), (30, 25, 90))


class _Axis:
    """Maps values to heights, between round limits."""

    def __init__(self, values: Iterable[float | None], height: float, *, log: bool) -> None:
        self._log, self._height = log, height
        usable = [x for x in values if x is not None and math.isfinite(x) and (x > 0 or not log)]
        levels = [self._level(x) for x in usable] or [0.0]
        low, high = min(levels), max(levels)
        if log:
            self.high = float(math.floor(high) + 1)
            self.low = max(math.floor(low), self.high - _MOST_DECADES)
            self.step = float(math.ceil((self.high - self.low) / 6))
        else:
            span = high - low or abs(high) / 10 or 1.0
            self.step = 10.0 ** math.floor(math.log10(span))
            self.step *= next(x for x in (0.5, 1, 2, 5) if span / self.step / x <= 4)
            self.low = math.floor(low / self.step) * self.step
            self.high = (math.floor(high / self.step) + 1) * self.step

    def share(self, value: float) -> float:
        """From 0 at the bottom to 1 at the top, where NaN and infinity also go."""
        if not math.isfinite(value):
            return 1.0
        if self._log and value <= 0:
            return 0.0
        return min(max((self._level(value) - self.low) / (self.high - self.low), 0.0), 1.0)

    def y(self, value: float) -> float:
        return _TOP + self._height * (1 - self.share(value))

    def grid(self, width: float) -> Iterator[str]:
        for index in range(round((self.high - self.low) / self.step) + 1):
            level = self.high - index * self.step
            if level < self.low - self.step / 2e3:
                break
            y = self.y(10**level if self._log else level)
            yield f'<path class="grid" d="M{_LEFT} {y:.1f}H{width - _RIGHT}"/>'
            yield _label(
                _LEFT - 8, y + 4, f"1e{level:+.0f}" if self._log else f"{level:.4g}", "end"
            )

    def _level(self, value: float) -> float:
        return math.log10(value) if self._log else value


def depth_plot(data: PlotData) -> str:
    """The gradient norm by depth and, under it on the same axis, by step."""
    layers = data["layers"]
    slot = (_WIDTH - _LEFT - _RIGHT) / len(layers)

    def x(index: int) -> float:
        return _LEFT + slot * (index + 0.5)

    axis = _Axis(_values_of(layers), _DEPTH_HEIGHT, log=True)
    heat_top = _TOP + _DEPTH_HEIGHT + 22
    names_top = heat_top + _CELL_HEIGHT * len(data["steps"])
    longest = min(max(len(layer["name"]) for layer in layers), _LONGEST_NAME)
    key_top = names_top + 24 + (0 if len(layers) <= _LEVEL_NAMES else 3 * longest)
    shades = _Axis((value for layer in layers for value in layer["by_step"]), 1, log=True)
    parts = [
        *axis.grid(_WIDTH),
        *_culprits(layers, x, slot),
        *_curve(layers, axis, x, slot),
        *_heat_map(data, shades, slot, heat_top),
        *_names(layers, x, names_top + 12),
        *_colour_key(shades, key_top),
    ]
    return _svg(_WIDTH, key_top + 16, "Gradient norm by layer and step", parts)


def loss_plot(points: Sequence[Point]) -> str:
    slot = (_LOSS_WIDTH - _LEFT - _RIGHT) / len(points)

    def x(index: int) -> float:
        return _LEFT + slot * (index + 0.5)

    axis, bottom = _Axis(_values_of(points), _LOSS_HEIGHT, log=False), _TOP + _LOSS_HEIGHT
    names = (point["name"] if len(points) < 6 else point["name"].split()[-1] for point in points)
    parts = [*axis.grid(_LOSS_WIDTH), *_curve(points, axis, x, min(slot, 24))]
    parts += [_label(x(index), bottom + 18, name, "middle") for index, name in enumerate(names)]
    return _svg(_LOSS_WIDTH, bottom + 26, "Loss by step", parts)


def _values_of(points: Sequence[Point]) -> list[float | None]:
    return [value for point in points for value in (point["value"], *(point["band"] or ()))]


def _curve(
    points: Sequence[Point], axis: _Axis, x: Callable[[int], float], slot: float
) -> Iterator[str]:
    bands, typical, line, dots = [], [], [], []
    radius = min(4.0, max(1.4, slot / 3))
    for index, point in enumerate(points):
        left, value = x(index) - slot / 2, point["value"]
        if band := point["band"]:
            low, middle, high = map(axis.y, band)
            bands.append(f"M{left:.1f} {high:.1f}h{slot:.2f}V{low:.1f}H{left:.1f}z")
            typical.append(f"M{left:.1f} {middle:.1f}h{slot:.2f}")
        if value is not None:
            is_bad = is_outside(point) or not math.isfinite(value)
            allowed = f"; baseline {band[0]:g} to {band[2]:g}" if band else ""
            line.append(f"{x(index):.1f},{axis.y(value):.1f}")
            dots.append(
                f'<circle class="{"outside" if is_bad else "dot"}" cx="{x(index):.1f}" '
                f'cy="{axis.y(value):.1f}" r="{radius * (1.4 if is_bad else 1):.1f}">'
                f"{_title(point['name'], f'{value:g}{allowed}')}</circle>"
            )
    yield f'<path class="band" d="{"".join(bands)}"/><path class="usual" d="{"".join(typical)}"/>'
    if slot > 4:  # any denser, and the line would hide the band
        yield f'<polyline class="line" points="{" ".join(line)}"/>'
    yield from dots


def _culprits(
    layers: Sequence[LayerPoint], x: Callable[[int], float], slot: float
) -> Iterator[str]:
    guilty = [index for index, layer in enumerate(layers) if layer["guilty"]]
    width = max(slot, 3.0)
    for index in guilty:
        yield (
            f'<rect class="culprit" x="{x(index) - width / 2:.1f}" y="{_TOP}" '
            f'width="{width:.1f}" height="{_DEPTH_HEIGHT}"/>'
        )
    for index in guilty[:1]:
        anchor = ("start", "middle", "end")[3 * index // len(layers)]
        yield _label(x(index), _TOP - 6, _cut(layers[index]["name"], 48), anchor, ' class="bad"')


def _heat_map(data: PlotData, shades: _Axis, slot: float, top: float) -> Iterator[str]:
    for row, step in enumerate(data["steps"]):
        y = top + row * _CELL_HEIGHT
        yield _label(_LEFT - 8, y + 12, f"step {step}", "end")
        for index, layer in enumerate(data["layers"]):
            value = layer["by_step"][row]
            if value is None or not math.isfinite(value):
                paint = f'class="cell {"absent" if value is None else "outside"}"'
            else:
                paint = f'class="cell" fill="{_colour(shades.share(value))}"'
            text = f"{'no gradient' if value is None else f'{value:g}'} at step {step}"
            yield (
                f'<rect {paint} x="{_LEFT + index * slot:.2f}" y="{y}" width="{slot + 0.3:.2f}" '
                f'height="{_CELL_HEIGHT - 1}">{_title(layer["name"], text)}</rect>'
            )


def _names(layers: Sequence[LayerPoint], x: Callable[[int], float], y: float) -> Iterator[str]:
    for index in range(0, len(layers), math.ceil(len(layers) / _MOST_NAMES)):
        name = _cut(layers[index]["name"], _LONGEST_NAME)
        if len(layers) <= _LEVEL_NAMES:
            yield _label(x(index), y + 4, name, "middle")
        else:
            yield _label(x(index), y, name, "end", f' transform="rotate(-35 {x(index):.1f} {y})"')


def _colour_key(shades: _Axis, y: float) -> Iterator[str]:
    left, cells = _WIDTH - _RIGHT - 170, 12
    for index in range(cells):
        colour = _colour(index / (cells - 1))
        yield f'<rect x="{left + 10 * index}" y="{y}" width="10.5" height="10" fill="{colour}"/>'
    yield _label(left - 6, y + 9, f"gradient norm 1e{shades.low:+.0f}", "end")
    yield _label(left + 10 * cells + 6, y + 9, f"1e{shades.high:+.0f}", "start")


def _colour(share: float) -> str:
    position = share * (len(_HEAT) - 1)
    index = min(int(position), len(_HEAT) - 2)
    pairs = zip(_HEAT[index], _HEAT[index + 1], strict=True)
    return "#" + "".join(f"{round(a + (b - a) * (position - index)):02x}" for a, b in pairs)


def _cut(path: str, longest: int) -> str:
    name = layer_name(path)
    return name if len(name) <= longest else f"\N{HORIZONTAL ELLIPSIS}{name[1 - longest :]}"


def _title(name: str, text: str) -> str:
    return f"<title>{escape(layer_name(name))}: {text}</title>"


def _label(x: float, y: float, text: str, anchor: str, more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{more}>{escape(text)}</text>'


def _svg(width: float, height: float, label: str, parts: Iterable[str]) -> str:
    size = f'viewBox="0 0 {width} {height}" width="{width}"'
    return f'<svg {size} role="img" aria-label="{label}">{"".join(parts)}</svg>'
