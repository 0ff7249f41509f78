"""A hand-written shuffle. Its generator cannot be listened to, so the loop's variables are read."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np
import torch

from pytest_modelhealth.adapters.locations import Locator
from pytest_modelhealth.adapters.torch.loops.discovery import program_frames, variables

_SHUFFLES = ("randperm", "permutation", "shuffle")
_SORTS = ("argsort", "sort", "sorted")  # which rightly give one order, as by length
_LENGTHS = range(16, 1 << 16)  # the end of a longer epoch is not reached


def orders() -> Iterator[tuple[object, list[int]]]:
    """The permutations that the running code holds, or holds a slice of, with their values."""
    for _, value in variables():
        if type(value) is torch.Tensor and value.dtype is torch.int64 and value.ndim == 1:
            whole: Any = value if value._base is None else value._base
        elif type(value) is np.ndarray and value.dtype.kind == "i" and value.ndim == 1:
            whole = value.base if type(value.base) is np.ndarray else value
        elif type(value) is list and value and type(value[0]) is int:
            whole = value
        else:
            continue
        if len(whole) in _LENGTHS:
            order = list(whole) if type(whole) is list else whole.tolist()
            if all(type(one) is int for one in order) and order != sorted(order) == [
                *range(len(order))
            ]:
                yield whole, order


def line_of_shuffle(locator: Locator) -> str | None:
    """In the running functions, or in those that they name."""
    named = [value.__code__ for _, value in variables() if type(value) is FunctionType]
    codes = [*(frame.f_code for frame in program_frames()), *named]
    if any(name in _SORTS for code in codes for name in code.co_names):
        return None
    for code in codes:
        line = code.co_firstlineno
        starts = dict(dis.findlinestarts(code))
        for instruction in dis.get_instructions(code):
            line = starts.get(instruction.offset) or line
            if instruction.opcode in dis.hasname and instruction.argval in _SHUFFLES:
                return locator.of_line(code.co_filename, line)
    return None
