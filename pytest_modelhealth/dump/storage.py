"""Streaming one rank's record into a dump folder."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pytest_modelhealth.dump.disk import layout
from pytest_modelhealth.dump.disk.claim import Claim, check_writable, is_taken
from pytest_modelhealth.dump.disk.folder import Arrays, read_index
from pytest_modelhealth.dump.disk.layout import Block, KeptValue, Part
from pytest_modelhealth.dump.records import Chunk, Header
from pytest_modelhealth.dump.statistics import to_stored
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.files import cannot_write, write_atomically
from pytest_modelhealth.redaction import redact


class FolderStore:
    """A `Store` that holds nothing in memory, and leaves a readable dump after every step.

    An earlier dump in `folder` makes way once there is a step to write. Ranks need no coordination:
    they write equal manifests and separate parts, and `run_id` tells this run's parts from others.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        rank: int = 0,
        world_size: int = 1,
        run_id: str | None = None,
    ) -> None:
        if not 0 <= rank < world_size:
            raise ModelHealthError(f"There is no rank {rank} in a world of {world_size}.")
        if run_id is None and world_size == 1:
            run_id = os.urandom(8).hex()
        self._root = Path(os.path.realpath(folder))
        self._claim: Claim | None = None
        self._part = Part(run_id, rank, world_size, int.from_bytes(os.urandom(4), "little"))
        self._statistics_end = self._values_end = self._tensors = 0
        self._revision: int | None = None
        self._lost_a_step = False
        self._arrays: Arrays | None = None
        check_writable(self._root, self._part)
        if not is_taken(self._root, self._part):
            self._claim = Claim(self._root, self._part)

    def append(self, header: Header, chunk: Chunk, values: Mapping[int, NDArray[Any]]) -> None:
        lost_before, self._lost_a_step = self._lost_a_step, True
        is_stale = (header.revision, len(header.tensors)) != (self._revision, self._tensors)
        if is_stale or self._part.finished:
            self._write_header(header, finished=False)
        kept, values_end = self._write_values(values)
        loss = None if chunk.loss is None else float(chunk.loss)
        rows, spreads = to_stored(chunk.rows)
        line = layout.to_json(Block(len(rows), loss, tuple(map(float, chunk.rates)), kept, spreads))
        block = b"%b\n%b%b" % (line, _bytes(chunk.ids, "<i8"), _bytes(rows, "<f8"))
        with self._writing(layout.STATISTICS, self._statistics_end) as file:
            file.write(block)
        self._commit(chunk, block, values_end)
        self._lost_a_step = lost_before

    def finish(self, header: Header) -> None:
        if self._claim or not is_taken(self._root, self._part):
            self._write_header(header, finished=not self._lost_a_step)
        if self._claim:
            self._claim.release()

    def fail(self) -> None:
        """An error has ended the run, so its dump is partial."""
        self._part = replace(self._part, failed=True)

    def steps(self) -> list[int]:
        return self._read().steps() if self._claim else []

    def chunks(self, step: int) -> list[Chunk]:
        return self._read().chunks(step)

    def value(self, tensor: int, step: int) -> NDArray[Any] | None:
        return self._read().value(tensor, step)

    def _read(self) -> Arrays:
        if self._arrays is None or self._arrays.root != self._folder.parent:
            root = self._folder.parent
            self._arrays = Arrays(root, self._part, read_index(root, self._part), self._tensors)
        return self._arrays

    @property
    def _folder(self) -> Path:
        self._claim = self._claim or Claim(self._root, self._part)
        return self._claim.folder

    def _write_header(self, header: Header, *, finished: bool) -> None:
        part = replace(self._part, finished=finished)
        skipped = {kind: redact(why) for kind, why in header.skipped.items()}  # they quote errors
        content = layout.seal({"part": part, "header": replace(header, skipped=skipped)})
        write_atomically(self._folder / layout.HEADER, content)
        self._part, self._revision, self._tensors = part, header.revision, len(header.tensors)

    def _write_values(self, values: Mapping[int, NDArray[Any]]) -> tuple[list[KeptValue], int]:
        kept, offset = [], self._values_end
        with self._writing(layout.VALUES, offset) as file:
            for tensor, value in values.items():
                dtype = value.dtype.newbyteorder("<").str
                data = _bytes(value, dtype)
                crc = zlib.crc32(data, self._part.salt)
                kept.append(KeptValue(int(tensor), dtype, list(value.shape), offset, crc))
                offset += file.write(data)
        return kept, offset

    def _commit(self, chunk: Chunk, block: bytes, values_end: int) -> None:
        part, statistics_end = self._part, self._statistics_end + len(block)
        block_crc = zlib.crc32(block, part.salt)
        entry = _bytes([chunk.step, chunk.optimizer, statistics_end, values_end, block_crc], "<i8")
        entry += _bytes([layout.entry_crc(entry, part.chunks, part.salt)], "<i8")
        with self._writing(layout.INDEX, part.chunks * layout.ENTRY_BYTES) as file:
            file.write(entry)
        self._part, self._arrays = replace(part, chunks=part.chunks + 1), None
        self._statistics_end, self._values_end = statistics_end, values_end

    @contextmanager
    def _writing(self, name: str, offset: int) -> Iterator[BinaryIO]:
        """Write after the last committed byte, over whatever a failed write left there."""
        try:
            with (self._folder / name).open("r+b") as file:
                file.seek(offset)
                yield file
        except OSError as error:
            raise cannot_write(self._folder / name, error) from None


def _bytes(array: Any, dtype: str) -> bytes:
    return np.asarray(array, dtype).tobytes()
