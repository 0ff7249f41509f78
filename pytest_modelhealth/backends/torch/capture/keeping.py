"""Which layers have their full values kept: `set_dump` and `keep=`."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from pytest_modelhealth.backends.selection import selected
from pytest_modelhealth.backends.torch.layout import Layout
from pytest_modelhealth.dump.names import lineage
from pytest_modelhealth.errors import ModelHealthError

_marks: WeakKeyDictionary[nn.Module, tuple[int, bool]] = WeakKeyDictionary()
_calls = 0


def set_dump(target: nn.Module, enabled: bool = True) -> None:
    """Keep, or stop keeping, the full values of a module and of all below it.

    That covers inputs, outputs, weights, their gradients and the updates. The last call wins, and
    it takes effect at the next forward pass.
    """
    global _calls
    if not isinstance(target, nn.Module):
        raise ModelHealthError(f"set_dump takes a torch.nn.Module, not {type(target).__name__}.")
    if not isinstance(enabled, bool):
        raise ModelHealthError(f"set_dump takes enabled=True or False, not {enabled!r:.80}.")
    _calls += 1
    for module in target.modules():
        _marks[module] = (_calls, enabled)


class Keeping:
    """Sets `keep` on a layout's layers and weights. `keep=` counts as a call made at the start."""

    def __init__(self, layout: Layout, keep: Any) -> None:
        self._layout = layout
        self._started = _calls
        self._applied: int | None = None if keep or _marks else _calls
        self._selected = selected(layout.header, keep) if keep else set()

    def update(self) -> None:
        if self._applied == _calls:
            return
        self._applied = _calls
        for layer in self._layout.layers.values():
            layer.keep = self._wanted(layer.module, layer.node.name)
        for name, weight in self._layout.weights.items():
            weight.keep = self._wanted(weight.owner.module, name)

    def _wanted(self, module: nn.Module, path: str) -> bool:
        call, enabled = _marks.get(module, (0, False))
        if call > self._started:
            return enabled
        return enabled or not self._selected.isdisjoint(lineage(path))
