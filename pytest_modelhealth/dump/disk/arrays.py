"""Reading one rank's chunks and kept values, each checked as it is loaded."""

from __future__ import annotations

import json
import math
import os
import re
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pytest_modelhealth.dump.disk import layout
from pytest_modelhealth.dump.disk.layout import Block, KeptValue, Part, reading, require
from pytest_modelhealth.dump.disk.schema import decode
from pytest_modelhealth.dump.records import Chunk, ReadOnly
from pytest_modelhealth.dump.statistics import STORED_WIDTH, from_stored

_NUMERIC = re.compile(r"\|[biu]1|<[iuf][248]|<c(8|16)")


def read_index(root: Path, part: Part) -> NDArray[np.int64]:
    """The committed entries. Only a part that never finished may end in a torn write."""
    folder = layout.part_name(part.rank)
    with reading(root, folder, layout.INDEX) as file:
        data = file.read()
        _check_length(len(data), part.chunks * layout.ENTRY_BYTES, part)
        count = len(data) // layout.ENTRY_BYTES
        index = np.frombuffer(data, "<i8", count * layout.ENTRY_WIDTH)
        index = index.reshape(count, layout.ENTRY_WIDTH)
        for position, crc in enumerate(index[:, layout.ENTRY_CRC].tolist()):
            expected = layout.entry_crc(index[position].tobytes(), position, part.salt)
            require(crc == expected, "its checksum does not match")
    for name, end in (layout.STATISTICS, layout.STATISTICS_END), (layout.VALUES, layout.VALUES_END):
        with reading(root, folder, name) as file:
            _check_length(_length(file), int(index[-1, end]) if count else 0, part)
    return index


def _check_length(length: int, committed: int, part: Part) -> None:
    fits = length == committed if part.finished else length >= committed
    require(fits, f"it has {length:,} bytes where {committed:,} were written")


def _length(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def _read(file: BinaryIO, start: int, end: int, crc: int, salt: int) -> bytearray:
    require(0 <= start <= end <= _length(file), "it is shorter than the index says")
    data = bytearray(end - start)
    file.seek(start)
    file.readinto(data)  # type: ignore[attr-defined]
    require(zlib.crc32(data, salt) == crc, "its checksum does not match")
    return data


class Arrays(ReadOnly):
    """The reading half of a `Store`. It holds the index, and no statistics or values."""

    def __init__(self, root: Path, part: Part, index: NDArray[np.int64], tensors: int) -> None:
        self.root, self._salt, self._index, self._tensors = root, part.salt, index, tensors
        self._folder = layout.part_name(part.rank)
        self._order = np.argsort(index[:, layout.STEP], kind="stable")
        self._sorted_steps = index[self._order, layout.STEP]
        # Two steps: a change rule goes back and forth between a step and the one before.
        self._kept = lru_cache(2)(self._kept_at)

    @property
    def size(self) -> int:
        """The bytes of statistics and values."""
        return int(self._index[-1:, [layout.STATISTICS_END, layout.VALUES_END]].sum())

    def steps(self) -> list[int]:
        return [int(step) for step in np.unique(self._sorted_steps)]

    def chunks(self, step: int) -> list[Chunk]:
        return [chunk for chunk, _ in self._blocks(step)]

    def value(self, tensor: int, step: int) -> NDArray[Any] | None:
        kept = self._kept(step).get(tensor)
        return None if kept is None else self._load(kept)

    def verify(self) -> None:
        for step in self.steps():
            for _, block in self._blocks(step):
                for kept in block.values:
                    self._load(kept)

    def _kept_at(self, step: int) -> dict[int, KeptValue]:
        return {kept.tensor: kept for _, block in self._blocks(step) for kept in block.values}

    def _blocks(self, step: int) -> list[tuple[Chunk, Block]]:
        first, last = np.searchsorted(self._sorted_steps, [step, step + 1])
        with reading(self.root, self._folder, layout.STATISTICS) as file:
            return [self._block(file, position) for position in self._order[first:last]]

    def _block(self, file: BinaryIO, position: int) -> tuple[Chunk, Block]:
        entry = self._index[position].tolist()
        start = int(self._index[position - 1, layout.STATISTICS_END]) if position else 0
        data = _read(file, start, entry[layout.STATISTICS_END], entry[layout.BLOCK_CRC], self._salt)
        line, _, arrays = data.partition(b"\n")
        block = decode(Block, json.loads(line))
        require(len(arrays) == block.rows * 8 * (1 + STORED_WIDTH), "a block has the wrong length")
        ids = np.frombuffer(arrays, "<i8", block.rows)
        table = np.frombuffer(arrays, "<f8")[block.rows :].reshape(block.rows, STORED_WIDTH)
        require(all(0 <= row < block.rows for row in block.spreads), "it names an unknown row")
        rows = from_stored(table, block.spreads)
        require(((ids >= 0) & (ids < self._tensors)).all(), "it names an unknown tensor")
        step, optimizer = entry[layout.STEP], entry[layout.OPTIMIZER]
        return Chunk(step, optimizer, ids, rows, block.loss, block.rates), block

    def _load(self, kept: KeptValue) -> NDArray[Any]:
        with reading(self.root, self._folder, layout.VALUES) as file:
            require(_NUMERIC.fullmatch(kept.dtype), "it is not numeric")
            end = kept.offset + math.prod(kept.shape) * np.dtype(kept.dtype).itemsize
            data = _read(file, kept.offset, end, kept.crc, self._salt)
            return np.frombuffer(data, kept.dtype).reshape(kept.shape)
