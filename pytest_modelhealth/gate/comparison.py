"""Two profiles, aligned and weighed against each other."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from copy import copy

from pytest_modelhealth.gate.alignment import align, realign
from pytest_modelhealth.gate.profile import Profile
from pytest_modelhealth.gate.shifts import Limits, Shift, Tolerance, shifts_of

# Between two runs of one seed only the arithmetic differs, and each step amplifies that.
_REPEATS_WITHIN = {"later": (0.03, 0.5), "update": (0.03, 0.25)}  # a shift, plus so many spreads
_USUALLY_REPEATS_WITHIN = (0.01, 0.1)
_SAFE_SPREADS = 3.0
_REPAIRINGS = 3


def obstacle(old: Profile, new: Profile, *, shapes: bool = True) -> str | None:
    """Why the two cannot be compared. Input `shapes` can depend on the seed."""
    if old.steps != new.steps:
        return f"the steps went from {old.steps} to {new.steps}"
    if old.precision != new.precision:
        return f"the precision went from {old.precision} to {new.precision}"
    if shapes and not _same_shapes(old.inputs, new.inputs):
        return f"the input shapes went from {_shapes(old)} to {_shapes(new)}"
    return None


def _same_shapes(old: list[list[int | None]], new: list[list[int | None]]) -> bool:
    def fits(a: list[int | None], b: list[int | None]) -> bool:
        return len(a) == len(b) and all(
            x == y or None in (x, y) for x, y in zip(a, b, strict=False)
        )

    in_order = len(old) == len(new) and all(map(fits, old, new))
    return in_order or sorted(map(str, old)) == sorted(map(str, new))


def _shapes(profile: Profile) -> str:
    return ", ".join(str(shape).replace("None", "any") for shape in profile.inputs) or "none"


class Comparison:
    def __init__(self, old: Profile, new: Profile, tolerance: Tolerance = None) -> None:
        self.old, self.new, self._tolerance = old, new, tolerance
        self._is_by_value = old.has_values and new.has_values
        self.alignment = align(old, new)
        self._weigh()
        if self.moved and new.seeds >= old.seeds and not self._is_by_value:
            self._try_other_pairs()

    @property
    def unseeded(self) -> str | None:
        """What differs between the two by a luck that no seed of theirs controls."""
        old, new = self.old, self.new
        for name, a, b in (("weights", old.weights, new.weights), ("batch", old.batch, new.batch)):
            if a.varies == b.varies:
                is_unseeded = not (a.varies or a.equals(b))
            else:  # one run cannot show that the seed draws them, but several can show it does not
                is_unseeded = (new if a.varies else old).seeds > 1
            if is_unseeded:
                return name
        return None

    def repeats(self) -> bool:
        """Whether the own seed gave the old numbers again, to within rounding."""
        if self.alignment.removed or self.alignment.added or not self.old.same_start(self.new):
            return False
        return all(map(_repeats, self.shifts))

    def is_settled(self, seeds: int) -> bool:
        """Whether every measure would stay in its band, even if the new model had all `seeds`."""
        unknown = _SAFE_SPREADS * math.sqrt(max(1 / self.new.seeds - 1 / seeds, 0))
        return all(
            abs(shift.change) + unknown * shift.spread < self._limits.of(shift, seeds)
            for shift in self._deciding
        )

    def without(self, explained: Collection[Shift]) -> Comparison:
        rest = copy(self)
        rest.shifts, rest.moved, rest.resized = (
            [shift for shift in shifts if shift not in explained]
            for shifts in (self.shifts, self.moved, self.resized)
        )
        return rest

    def only(self, is_wanted: Callable[[Shift], bool]) -> Comparison:
        """`is_wanted` may also narrow a shift's limit."""
        rest = self.without({shift for shift in self.shifts if not is_wanted(shift)})
        wanted = set(rest.shifts)
        rest.moved = [shift for shift in self._deciding if shift in wanted and shift.excess > 1]
        return rest

    def _weigh(self) -> None:
        self.shifts = shifts_of(self.old, self.new, self.alignment)
        # Two single runs from one start can still differ in what dropout drew.
        least = 0.2 if self.old.seeds == self.new.seeds == 1 else 0.0
        luck = {"weights": 1.0, "batch": 0.5, None: least}[self.unseeded]
        luck = 1.0 if self._is_by_value else luck
        self._limits = Limits(len(self.shifts), luck, self._tolerance)
        for shift in self.shifts:
            shift.limit = self._limits.of(shift)
        sizes = [shift for shift in self.shifts if shift.measure.phase == "size"]
        self.resized = [shift for shift in sizes if shift.excess > 1]
        same_work = {s.layer for s in sizes if s.key == "output_size" and s.excess <= 1}
        in_use = {s.layer for s in self.shifts if s.key == "reached" and s.excess <= 1}

        def is_excused(calls: Shift) -> bool:
            """It does the same work in other pieces, or its weights are used without a call."""
            fewest = min(calls.before.mean, calls.after.mean)
            return calls.layer in (same_work if fewest else in_use) and not 0 < fewest < 1

        candidates = (shift for shift in self.shifts if shift.can_fail)
        self._deciding = [s for s in candidates if not (s.key == "calls" and is_excused(s))]
        self.moved = [shift for shift in self._deciding if shift.excess > 1]

    def _try_other_pairs(self) -> None:
        """Another pairing is believed only if it leaves nothing out of its band."""
        first = self.alignment
        for _ in range(_REPAIRINGS):
            moved = self.moved
            misfits = {shift.layer for shift in moved if shift.layer}
            self.alignment = realign(self.old, self.new, self.alignment, misfits)
            self._weigh()
            if not self.moved:
                return
            if len(self.moved) >= len(moved):
                break
        self.alignment = first
        self._weigh()


def _repeats(shift: Shift) -> bool:
    if shift.first_change is None:
        return shift.before.first is shift.after.first
    floor, spreads = _REPEATS_WITHIN.get(shift.measure.phase, _USUALLY_REPEATS_WITHIN)
    return abs(shift.first_change) <= floor + spreads * min(shift.before.spread, 1.0)
