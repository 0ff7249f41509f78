"""Sees every module call by wrapping `nn.Module.__call__` while someone listens.

Hooks on the modules would switch off the encoder fast path, break pickling and miss keyword
arguments or exceptions. A wrapper leaves the model itself untouched.
"""

from __future__ import annotations

from torch import nn

from pytest_modelhealth.backends.listeners import Listeners

_listeners = Listeners(nn.Module, ("__call__",))  # call(module, /, *args, **kwargs)
listening, listening_alone = _listeners.listening, _listeners.listening_alone
