"""Gives a probe random generators of its own, while another thread may draw from the global ones.

Seeding a global generator, or putting its state back, would change what a loader thread draws.
"""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from pytest_modelhealth.adapters.tensors.modes import OperationMode, by_name
from pytest_modelhealth.adapters.tensors.state import is_users_module


@contextmanager
def private_draws(modules: Iterable[nn.Module]) -> Iterator[None]:
    """In this thread, the global generators' functions work on copies of them."""
    if threading.active_count() == 1:
        yield
        return
    for_python, for_numpy, for_torch = random.Random(), np.random.RandomState(), torch.Generator()
    for_python.setstate(random.getstate())
    for_numpy.set_state(np.random.get_state())
    for_torch.set_state(torch.get_rng_state())
    stand_ins: dict[int, Callable[..., Any]] = {
        id(getattr(library, name)): getattr(generator, name)
        for library, generator in ((random, for_python), (np.random, for_numpy))
        for name in library.__all__
        if hasattr(generator, name)
    }
    stand_ins[id(torch.get_rng_state)] = for_torch.get_state
    stand_ins[id(torch.set_rng_state)] = for_torch.set_state
    stand_ins[id(torch.manual_seed)] = for_torch.manual_seed

    def draw(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if not _draws(operation, args, kwargs):
            return operation(*args, **kwargs)
        # Not every operation takes a generator, so the global one is lent for its duration.
        shared = torch.default_generator.get_state()
        torch.default_generator.set_state(for_torch.get_state())
        try:
            return operation(*args, **kwargs)
        finally:
            for_torch.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(shared)

    # The user's files and the model's may hold such a function under a name of their own.
    files = {base.__module__ for cls in set(map(type, modules)) for base in cls.__mro__}
    files.update(filter(is_users_module, list(sys.modules)))
    files.update(["random", "numpy.random", "torch", "torch.random"])
    with ExitStack() as stack:
        for file in filter(None, map(sys.modules.get, files)):
            for name, value in list(getattr(file, "__dict__", {}).items()):
                if id(value) in stand_ins:
                    stack.callback(setattr, file, name, value)
                    setattr(file, name, _in_this_thread(stand_ins[id(value)], value))
        with OperationMode(draw):
            yield


def _draws(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in operation.tags:
        return False
    arguments = by_name(operation, args, kwargs)
    return arguments.get("generator") is None and arguments.get("dropout_p") != 0


def _in_this_thread(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()

    def routed(*args: Any, **kwargs: Any) -> Any:
        return (ours if threading.get_ident() == thread else theirs)(*args, **kwargs)

    return routed
