"""From the measures that left their bands to the few places where the change began."""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise

from pytest_modelhealth.dump.names import common_ancestor
from pytest_modelhealth.gate.causes import Cause, Change, evidence_of, row_of, values_of
from pytest_modelhealth.gate.comparison import Comparison
from pytest_modelhealth.gate.profile import Layer, Phase
from pytest_modelhealth.gate.shifts import Shift

# Once the gate has failed, a measure most of the way out of its band may point to the origin.
_SUSPECT = 0.75
# Under one seed and equal weights, a smaller change is rounding, and a larger one is telling.
_ROUNDING, _TELLING = 0.004, 0.02


def drift_causes(comparison: Comparison, structural: list[Cause]) -> list[Cause]:
    """Each moved measure goes into the rows of one cause, which may be a `structural` one."""
    return _Tracer(comparison, structural).causes()


class _Tracer:
    def __init__(self, comparison: Comparison, structural: list[Cause]) -> None:
        self._comparison, self._structural = comparison, structural
        layers = comparison.new.layers
        self._places: dict[Layer | None, int] = {layer: i for i, layer in enumerate(layers)}
        self._places[None] = len(layers)
        self._moved: dict[Phase, list[Shift]] = defaultdict(list)
        for shift in comparison.moved:
            self._moved[shift.measure.phase].append(shift)

    def causes(self) -> list[Cause]:
        moved = self._moved
        inits = [self._cause(s, Change.INIT, forward=True) for s in _worst_first(moved["init"])]
        first_step = [*moved["forward"], *moved["loss"], *_worst_first(moved["backward"])]
        known = [cause for cause in (*self._structural, *inits) if cause.place is not None]
        earliest = min(known, key=lambda cause: cause.place or 0, default=None)
        origins = []
        if first_step and (earliest is None or self._precedes(first_step[0], earliest)):
            origins.append(earliest := self._origin())
        rates = self._of_optimizer(moved["rate"], Change.RATE)
        later = _worst_first(moved["update"]) + _worst_first(moved["later"])
        found = [*inits, *origins, *rates]
        if later and not found and not self._structural:
            found = [self._of_later_steps(later)]
        if earliest:
            _add_rows(earliest, first_step)
        if later:
            _add_rows(next(filter(None, (*rates, earliest, *found, *self._structural))), later)
        return found

    def _precedes(self, shift: Shift, cause: Cause) -> bool:
        return shift.measure.phase == "forward" and self._places[shift.layer] < (cause.place or 0)

    def _cause(self, shift: Shift, change: Change, *, forward: bool = False) -> Cause:
        layer = shift.layer.name if shift.layer else "loss"
        part = shift.subject.removeprefix(layer).lstrip(".")
        what = f"{shift.measure.title} of its {part}" if part else shift.measure.title
        cause = Cause("drift", layer, f"the {what} {_went(shift)}", change, [row_of(shift)])
        cause.place, cause.shift = self._places[shift.layer] if forward else None, shift
        cause.evidence, cause.is_late = evidence_of(shift), shift.measure.phase == "later"
        return cause

    def _origin(self) -> Cause:
        """Where the first step first differs: forward, in the loss, or else backward."""
        shifts = self._comparison.shifts
        forward = [shift for shift in shifts if shift.measure.phase == "forward"]
        loss = [shift for shift in shifts if shift.measure.phase == "loss"]
        suspects = [self._first_to_differ(forward + loss)]
        suspects += [next((s for s in forward if s.excess > _SUSPECT), None)]
        suspects += [next((s for s in self._comparison.resized if s.key == "output_size"), None)]
        found = [shift for shift in suspects if shift]
        shift = min(found, key=lambda one: self._places[one.layer], default=None)
        shift = shift or next((one for one in loss if one.excess > _SUSPECT), None)
        if shift is None:
            return self._of_backward()
        if shift.layer is None:
            return self._cause(shift, Change.LOSS, forward=True)
        if shift.key.startswith("input") or self._input_was_resized(shift.layer):
            return self._of_input(shift, shift.layer)
        return self._cause(shift, Change.INSIDE, forward=True)

    def _first_to_differ(self, shifts: list[Shift]) -> Shift | None:
        """From the same weights and batch, the own seed shows the very spot."""
        if not self._comparison.old.same_start(self._comparison.new):
            return None
        first = next((s for s in shifts if abs(s.first_change or 0) > _ROUNDING), None)
        there = [shift for shift in shifts if first and shift.layer is first.layer]
        # Other dropout masks also move one seed's numbers, but not the mean of all seeds.
        steady = (s for s in there if s.first_change and 0.4 < s.change / s.first_change < 2.5)
        telling = [s for s in steady if abs(s.change) > _TELLING or s.layer is None]
        inputs = [shift for shift in telling if shift.key.startswith("input")]
        return max(inputs or telling, key=lambda shift: shift.excess, default=None)

    def _input_was_resized(self, layer: Layer) -> bool:
        return any(s.layer is layer and s.key == "input_size" for s in self._comparison.resized)

    def _of_input(self, shift: Shift, layer: Layer) -> Cause:
        """The change lies between this layer and the one before, whose own output still fits."""
        earlier = _predecessors(self._comparison.new.layers).get(layer)
        ancestors = {new: olds for olds, news in self._comparison.alignment.layers for new in news}
        was_before = _predecessors(self._comparison.old.layers).get(ancestors[layer][0])
        if earlier is None or was_before not in ancestors.get(earlier, ()):
            return self._cause(shift, Change.REORDERED, forward=True)
        cause = self._cause(shift, Change.BETWEEN, forward=True)
        cause.layer = earlier.name
        cause.message = f"after it, the {shift.measure.title} of {layer.name} {_went(shift)}"
        cause.successor = layer.name
        return cause

    def _of_backward(self) -> Cause:
        """Where all gradients up to some layer have changed, the change lies just behind that."""
        worst = self._worst_gradient()
        cause, ran = self._cause(worst, Change.BACKWARD, forward=True), self._first_gradients()
        changed = [shift for shift in ran if abs(shift.first_change or 0) > _ROUNDING]
        layers = list(dict.fromkeys(shift.layer for shift in ran))
        if worst.key != "reached" and len({shift.layer for shift in changed}) > 1:
            last = layers.index(changed[-1].layer)
            if changed[0].layer is layers[0] and (after := next(iter(layers[last + 1 :]), None)):
                cause.message = f"before it, in {cause.layer} for one, {cause.message}"
                cause.layer, cause.change = after.name, Change.BEHIND
        return cause

    def _first_gradients(self) -> list[Shift]:
        """Of the layers that ran, if the own seed repeats all up to the backward pass."""
        if not self._comparison.old.same_start(self._comparison.new):
            return []
        shifts = (one for one in self._comparison.shifts if one.key == "grad")
        return [one for one in shifts if one.layer and "output" in one.layer.bands]

    def _worst_gradient(self) -> Shift:
        """Where a gradient is lost altogether, the cut lies behind the last such layer."""
        moved = self._moved["backward"]
        lost = [shift for shift in moved if shift.key == "reached"]
        return lost[-1] if lost else _worst_first(moved)[0]

    def _of_optimizer(self, shifts: list[Shift], change: Change) -> list[Cause]:
        if not shifts:
            return []
        cause = self._cause(_worst_first(shifts)[0], change)
        layers = {shift.layer.name for shift in shifts if shift.layer}
        if len(layers) > 1 and not common_ancestor(layers):
            cause.message = f"in {cause.layer} and {len(layers) - 1:,} more, {cause.message}"
            cause.layer = "optimizer"
        _add_rows(cause, shifts)
        return [cause]

    def _of_later_steps(self, shifts: list[Shift]) -> Cause:
        updates = self._moved["update"] or [s for s in shifts if s.key == "last_update"]
        return (
            self._of_optimizer(updates, Change.STEP)[0]
            if updates
            else self._cause(shifts[0], Change.LATER)
        )


def _worst_first(shifts: list[Shift]) -> list[Shift]:
    # Rounded, so that the order does not hang on the last bits of the arithmetic.
    return sorted(shifts, key=lambda shift: -round(shift.excess, 1))


def _went(shift: Shift) -> str:
    before, after = values_of(shift)
    return f"went from {before:.3g} to {after:.3g}"


def _add_rows(cause: Cause, shifts: list[Shift]) -> None:
    cause.rows = list(dict.fromkeys([*cause.rows, *map(row_of, shifts)]))


def _predecessors(layers: list[Layer]) -> dict[Layer, Layer]:
    ran = [layer for layer in layers if "output" in layer.bands]
    return {layer: earlier for earlier, layer in pairwise(ran)}
