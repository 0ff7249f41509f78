"""The statistics of tensors on a GPU, in one fused pass. Only this module imports Triton.

Each program writes the totals of one chunk, and a last launch adds those up in a fixed order.
With no atomic additions, the numbers are the same on each run. Sums are taken in float64.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
import triton
import triton.language as tl

from pytest_modelhealth.adapters.tensors.reductions import Mode, Reading
from pytest_modelhealth.dump.statistics import COUNT, SPREAD, WIDTH, Rows, needs_spread

BLOCK, CHUNK = 1 << 10, 1 << 14  # a program reads a chunk, a block at a time
OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}
# A row up to its spread, then the sum and square sum of the deviations from the first value.
_TOTALS = WIDTH + 1
TYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


@triton.jit
def _read(
    values: tl.tensor, other: tl.tensor, at: tl.tensor, inside: tl.tensor, MODE: tl.constexpr
) -> tl.tensor:
    value = tl.load(values + at, mask=inside, other=0.0)
    if MODE == "copy":
        tl.store(other + at, value, mask=inside)
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    if MODE == "subtract":
        now = value.to(tl.float64)
        before = tl.load(other + at, mask=inside, other=0.0).to(value.dtype).to(tl.float64)
        is_same = now == before  # an infinity that stays as it was has not changed
        value = tl.where(is_same, 0.0, now) - tl.where(is_same, 0.0, before)
    return value


# Addresses are plain numbers, so one build serves every call, and is the one that was checked.
@triton.jit(do_not_specialize=["totals", "table", "tensors", "address", "other_address", "count"])
def scan(
    totals: tl.int64,
    table: tl.int64,
    tensors: tl.int64,
    address: tl.int64,
    other_address: tl.int64,
    count: tl.int64,
    TYPE: tl.constexpr,
    MODE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Several tensors come in a table: of each, its first program and the last three numbers."""
    program = tl.program_id(0).to(tl.int64)
    address, other_address = address.to(tl.int64), other_address.to(tl.int64)
    count, start = count.to(tl.int64), program * CHUNK
    if tensors > 0:
        entries = table.to(tl.int64).to(tl.pointer_type(tl.int64))
        left, right = program * 0, tensors.to(tl.int64)
        while right - left > 1:
            middle = (left + right) // 2
            has_begun = tl.load(entries + 4 * middle) <= program
            left, right = tl.where(has_begun, middle, left), tl.where(has_begun, right, middle)
        entry = entries + 4 * left
        start = (program - tl.load(entry)) * CHUNK
        address, other_address, count = tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    values, other = address.to(tl.pointer_type(TYPE)), other_address.to(tl.pointer_type(TYPE))
    lanes, end = tl.arange(0, BLOCK), tl.minimum(start + CHUNK, count)

    first = _read(values, other, lanes * 0, lanes >= 0, "measure" if MODE == "copy" else MODE)
    centre = first.to(tl.float64)
    low = tl.full([BLOCK], float("inf"), first.dtype)
    high = tl.full([BLOCK], -float("inf"), first.dtype)
    nans = tl.zeros([BLOCK], tl.int32)
    sums = tl.zeros([BLOCK], tl.float64)
    posinfs, neginfs, zeros = nans, nans, nans
    abs_sums, squares, gaps, gap_squares = sums, sums, sums, sums
    at = start
    while at < end:
        inside = at + lanes < end
        value = _read(values, other, at + lanes, inside, MODE)
        counts = inside & (tl.abs(value) < float("inf"))
        nans += (value != value).to(tl.int32)
        posinfs += (value == float("inf")).to(tl.int32)
        neginfs += (value == -float("inf")).to(tl.int32)
        zeros += (inside & (value == 0)).to(tl.int32)
        low = tl.where(counts & (value < low), value, low)
        high = tl.where(counts & (value > high), value, high)
        wide = tl.where(counts, value, 0.0).to(tl.float64)
        gap = tl.where(counts, wide - centre, 0.0)
        sums += wide
        abs_sums += tl.abs(wide)
        squares += wide * wide
        gaps += gap
        gap_squares += gap * gap
        at += BLOCK

    row = totals.to(tl.int64).to(tl.pointer_type(tl.float64)) + program * 12
    tl.store(row, end - start)
    tl.store(row + 1, tl.sum(nans))
    tl.store(row + 2, tl.sum(posinfs))
    tl.store(row + 3, tl.sum(neginfs))
    tl.store(row + 4, tl.sum(zeros))
    tl.store(row + 5, tl.min(low))
    tl.store(row + 6, tl.max(high))
    tl.store(row + 7, tl.sum(sums))
    tl.store(row + 8, tl.sum(abs_sums))
    tl.store(row + 9, tl.sum(squares))
    tl.store(row + 10, tl.sum(gaps))
    tl.store(row + 11, tl.sum(gap_squares))


@triton.jit(do_not_specialize=["results", "table"])
def pool(results: tl.int64, table: tl.int64) -> None:
    """The table has, of each tensor, the address of its chunks' totals and their number."""
    program = tl.program_id(0).to(tl.int64)
    entry = table.to(tl.int64).to(tl.pointer_type(tl.int64)) + 2 * program
    totals, count = tl.load(entry).to(tl.pointer_type(tl.float64)), tl.load(entry + 1)
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 16)
    sums = tl.zeros([64, 16], tl.float64)
    low, high = sums + float("inf"), sums - float("inf")
    at = count * 0
    while at < count:
        inside = (at + rows < count) & (columns[None, :] < 12)
        value = tl.load(totals + (at + rows) * 12 + columns[None, :], mask=inside, other=0.0)
        sums += value
        low = tl.where(inside & (value < low), value, low)
        high = tl.where(inside & (value > high), value, high)
        at += 64
    pooled = tl.where(columns == 5, tl.min(low, 0), tl.sum(sums, 0))
    pooled = tl.where(columns == 6, tl.max(high, 0), pooled)
    row = results.to(tl.int64).to(tl.pointer_type(tl.float64)) + program * 12
    tl.store(row + columns, pooled, mask=columns < 12)


class FusedReducer:
    """Measures tensors on one device and stream, and keeps the results there until `read`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._owners: list[int] = []
        self._spans: list[int] = []  # the table of `pool`
        self._totals: list[torch.Tensor] = []

    def add_together(self, mode: Mode, readings: Sequence[Reading]) -> None:
        """One launch for each dtype."""
        by_dtype = defaultdict(list)
        for reading in readings:
            by_dtype[reading.tensors[0].dtype].append(reading)
        for dtype, alike in by_dtype.items():
            entries = [(t[0].data_ptr(), t[-1].data_ptr(), t[0].numel()) for _, t in alike]
            chunks = [-(-count // CHUNK) for *_, count in entries]
            *firsts, programs = accumulate(chunks, initial=0)
            totals, many = self._rows(programs), (0, 0)
            if len(alike) > 1:
                rows = zip(firsts, entries, strict=True)
                table = self._upload([one for first, entry in rows for one in (first, *entry)])
                many = table.data_ptr(), len(alike)
            constants = TYPES[dtype], mode, BLOCK, CHUNK
            with torch.cuda.device_of(totals):
                scan[programs,](totals.data_ptr(), *many, *entries[0], *constants, **OPTIONS)
            self._totals.append(totals)
            for reading, first, count in zip(alike, firsts, chunks, strict=True):
                self._owners.append(reading.owner)
                self._spans += totals.data_ptr() + first * _TOTALS * 8, count

    def read(self) -> tuple[list[int], Rows]:
        """Each tensor's owner and row, fetched in one transfer."""
        results, spans = self._rows(len(self._owners)), self._upload(self._spans)
        with torch.cuda.device_of(results):
            pool[len(results),](results.data_ptr(), spans.data_ptr(), **OPTIONS)
        table = np.array(np.from_dlpack(results.cpu()))
        rows, (gaps, gap_squares) = table[:, :WIDTH], table[:, SPREAD:].T
        with np.errstate(all="ignore"):
            spread = gap_squares - gaps * (gaps / rows[:, COUNT])
        rows[:, SPREAD] = np.where(needs_spread(rows), spread, 0)
        return self._owners, rows

    def _rows(self, count: int) -> torch.Tensor:
        return torch.empty((count, _TOTALS), dtype=torch.float64, device=self._device)

    def _upload(self, numbers: list[int]) -> torch.Tensor:
        """A copy from pinned memory does not wait for the device."""
        table = torch.tensor(numbers, device="cpu", pin_memory=self._device.type == "cuda")
        return table.to(self._device, non_blocking=True)
