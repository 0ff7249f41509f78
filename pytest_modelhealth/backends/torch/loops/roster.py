"""The optimizers of a program, and how far each has come."""

from __future__ import annotations

import gc
from dataclasses import dataclass, field
from weakref import ref

import torch
from torch.optim import Optimizer

from pytest_modelhealth.backends.tensors.unpacking import local
from pytest_modelhealth.backends.torch.loops.taps import family


@dataclass(eq=False)
class Member:
    optimizer: ref[Optimizer]
    is_ours: bool  # made or stepped in the recording, as opposed to merely alive
    index: int | None = None  # given in the order of first steps
    steps: int = 0
    stepped: set[int] = field(default_factory=set)  # what it held at its first step
    is_wrapped: bool = False

    def in_order(self) -> list[int]:
        """The ids of its parameters."""
        groups = getattr(self.optimizer(), "param_groups", ())
        return [id(tensor) for group in groups for tensor in group["params"]]

    @property
    def held(self) -> set[int]:
        return set(self.in_order())

    @property
    def is_unused(self) -> bool:
        optimizer = self.optimizer()
        if optimizer is None or optimizer.state:
            return False
        return all(t.grad is None for group in optimizer.param_groups for t in group["params"])


class Roster:
    def __init__(self) -> None:
        self._members: dict[int, Member] = {}
        self._stepped: list[Member] = []
        self._numbered = 0
        self.steps_made = 0  # by all of them together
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

    def begin(self, member: Member) -> None:
        """Its first step is due. One that replaces a discarded optimizer goes on with its count."""
        member.stepped = member.held
        earlier = [
            one
            for one in self._stepped
            if one is not member and not one.stepped.isdisjoint(member.stepped)
        ]
        if any(one.optimizer() is not None for one in earlier):
            gc.collect()  # an optimizer and its scheduler keep each other alive
        if gone := next((one for one in earlier if one.optimizer() is None), None):
            member.index, member.steps = gone.index, gone.steps
            self._stepped.remove(gone)
        self._stepped.append(member)

    def ever_held(self) -> set[int]:
        return set().union(
            *(one.stepped for one in self._stepped), *(one.held for one in self.alive())
        )

    def number(self, member: Member) -> int:
        if member.index is None:
            member.index, self._numbered = self._numbered, self._numbered + 1
        return member.index

    def alive(self) -> list[Member]:
        self._members = {
            key: one for key, one in self._members.items() if one.optimizer() is not None
        }
        return [one for one in self._members.values() if not one.is_wrapped]

    def holding(self, parameters: set[int]) -> list[Member]:
        """One that has not stepped counts only if it holds something that the others do not."""
        holders = [one for one in self.alive() if not parameters.isdisjoint(one.held)]
        covered = set().union(*(one.held for one in holders if one.stepped))
        return [one for one in holders if one.stepped or not one.held & parameters <= covered]


def holds_a_gradient(optimizer: Optimizer) -> bool:
    """A shard of a gradient may be empty or zero, and counts all the same."""
    gradients = (t.grad for group in optimizer.param_groups for t in group["params"])
    return any(
        g is not None and (local(g) is not g or g.layout != torch.strided or bool(g.any()))
        for g in gradients
    )
