"""The optimizers of a program, and how far each has come."""

from __future__ import annotations

import gc
from dataclasses import dataclass
from weakref import ref

from torch.optim import Optimizer

from pytest_modelhealth.backends.torch.loops.taps import family


def held_by(optimizer: Optimizer | None) -> set[int]:
    """The ids of its parameters."""
    groups = getattr(optimizer, "param_groups", ())
    return {id(tensor) for group in groups for tensor in group["params"]}


@dataclass(eq=False)
class Member:
    optimizer: ref[Optimizer]
    is_ours: bool  # made or stepped in the recording, as opposed to merely alive
    index: int | None = None  # given in the order of first steps
    steps: int = 0
    is_wrapped: bool = False

    @property
    def held(self) -> set[int]:
        return held_by(self.optimizer())

    @property
    def is_unused(self) -> bool:
        optimizer = self.optimizer()
        if optimizer is None or optimizer.state:
            return False
        return all(t.grad is None for group in optimizer.param_groups for t in group["params"])


class Roster:
    def __init__(self) -> None:
        self._members: dict[int, Member] = {}
        self._numbered = 0
        classes = family(Optimizer)
        for found in gc.get_referrers(*classes):
            if type(found) in classes and "param_groups" in vars(found):
                self.member(found).is_ours = False

    def member(self, optimizer: Optimizer) -> Member:
        member = self._members.get(id(optimizer))
        if member is None or member.optimizer() is not optimizer:
            member = self._members[id(optimizer)] = Member(ref(optimizer), True)
        member.is_ours = True
        return member

    def number(self, member: Member) -> int:
        if member.index is None:
            member.index, self._numbered = self._numbered, self._numbered + 1
        return member.index

    def alive(self) -> list[Member]:
        members = self._members.values()
        return [one for one in members if one.optimizer() is not None and not one.is_wrapped]

    def holding(self, parameters: set[int]) -> list[Member]:
        """One that has not stepped counts only if it holds something that the others do not."""
        holders = [one for one in self.alive() if not parameters.isdisjoint(one.held)]
        covered = set().union(*(one.held for one in holders if one.steps))
        return [one for one in holders if one.steps or not one.held & parameters <= covered]

    def steps_made(self) -> int:
        return sum(one.steps for one in self._members.values())
