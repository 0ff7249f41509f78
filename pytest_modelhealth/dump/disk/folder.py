"""Opening a dump folder: the manifest, each rank, and what is missing or damaged."""

from __future__ import annotations

import json
import math
import os
import re
import zlib
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pytest_modelhealth.dump.disk import layout
from pytest_modelhealth.dump.disk.layout import Block, KeptValue, Manifest, Part, reading, require
from pytest_modelhealth.dump.disk.schema import decode
from pytest_modelhealth.dump.names import ROLES, rank_names
from pytest_modelhealth.dump.records import Chunk, Header, ReadOnly, Record
from pytest_modelhealth.dump.statistics import STORED_WIDTH, from_stored
from pytest_modelhealth.errors import ModelHealthError

_NUMERIC = re.compile(r"\|[biu]1|<[iuf][248]|<c(8|16)")
_VERIFIED_ON_OPENING = 32 * 2**20  # bytes; a larger dump is verified piece by piece, as it is read
_SHARED_SECTIONS = ("nodes", "parameters", "tensors", "sources")
_NAMED_RANKS = 8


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


@dataclass(frozen=True)
class Opened:
    records: list[Record]
    partial: str | None
    is_awaited: bool


def open_folder(folder: str | os.PathLike[str]) -> Opened:
    root = Path(os.path.realpath(folder))
    manifest = read_manifest(root)
    headers, stores, records, unfinished, failed = _Headers(), [], [], [], []
    for rank in _present_ranks(root, manifest):
        part, header = headers.read(root, rank)
        if (part.run_id, part.world_size) != (manifest.run_id, manifest.world_size):
            continue  # left by an earlier run, whose successor never started
        index = read_index(root, part)
        if not part.finished:
            # The run may be going on. A header read after the index knows all of its tensors.
            _, header = headers.read(root, rank)
            unfinished.append(rank)
        elif part.failed:
            failed.append(rank)
        stores.append(Arrays(root, part, index, len(header.tensors)))
        records.append(Record(header, stores[-1]))
    if not records:
        raise ModelHealthError(f"The dump at {root} holds no rank's part. Record it again.")
    if sum(store.size for store in stores) <= _VERIFIED_ON_OPENING:
        for store in stores:
            store.verify()
    is_awaited = bool(unfinished) or len(records) < manifest.world_size
    partial = _describe_gaps(manifest, records, sorted(unfinished + failed))
    return Opened(records, partial, is_awaited)


def _present_ranks(root: Path, manifest: Manifest) -> list[int]:
    try:
        return [rank for rank in layout.ranks_in(root) if rank < manifest.world_size]
    except OSError as error:
        raise ModelHealthError(f"Cannot read {root}: {error.strerror or error}.") from None


def read_manifest(root: Path) -> Manifest:
    if not os.path.isdir(root):
        state = "is a file, and a dump is a folder" if os.path.exists(root) else "does not exist"
        raise ModelHealthError(f"No dump at {root}: it {state}.")
    if not os.path.lexists(root / layout.MANIFEST):
        inside = sorted(path.parent.name for path in root.glob(f"*/{layout.MANIFEST}"))
        hint = f" Open one of the dumps inside it, such as {root / inside[0]}." if inside else ""
        raise ModelHealthError(f"{root} is not a dump: it has no {layout.MANIFEST}.{hint}")
    with reading(root, layout.MANIFEST) as file:
        data = file.read()
        content = json.loads(data)
        require(isinstance(content, dict), "it is not a JSON object")
        require(content.get("format") == layout.FORMAT, "it is not the manifest of a dump")
        # The version comes first, since a later format may have another checksum.
        version = content.get("version")
        if isinstance(version, int) and version > layout.VERSION:
            raise ModelHealthError(
                f"The dump at {root} has format version {version}, which is newer than this "
                f"release reads (version {layout.VERSION}). Upgrade pytest-modelhealth."
            )
        layout.check_seal(data)
        require(version == layout.VERSION, f"there is no format version {version!r:.20}")
        return decode(Manifest, content)


class _Headers:
    """Reads headers in turn. Ranks mostly agree, so equal sections are decoded and held once."""

    def __init__(self) -> None:
        self._content: dict[str, Any] = {}
        self._header = Header()

    def read(self, root: Path, rank: int) -> tuple[Part, Header]:
        with reading(root, layout.part_name(rank), layout.HEADER) as file:
            data = file.read()
            layout.check_seal(data)
            sealed = json.loads(data)
            part, content = decode(Part, sealed.get("part")), sealed.get("header")
            require(part.rank == rank, f"it belongs to rank {part.rank}")
            require(isinstance(content, dict), "it holds no header")
            header = self._decode(content)
        header.run.rank, header.run.world_size = rank, part.world_size
        return part, header

    def _decode(self, content: dict[str, Any]) -> Header:
        shared = {
            name: getattr(self._header, name)
            for name in _SHARED_SECTIONS
            if name in self._content and content.get(name) == self._content[name]
        }
        own = decode(Header, {name: one for name, one in content.items() if name not in shared})
        require(all(tensor.role in ROLES for tensor in own.tensors), "a role is unknown")
        require(all(name == node.name for name, node in own.nodes.items()), "a node is misnamed")
        self._content, self._header = content, replace(own, **shared)
        return self._header


def _describe_gaps(manifest: Manifest, records: list[Record], unfinished: list[int]) -> str | None:
    present = {record.header.run.rank for record in records}
    candidates = range(min(manifest.world_size, len(present) + _NAMED_RANKS))
    missing = [rank for rank in candidates if rank not in present]
    gaps = []
    if missing:
        named = rank_names(missing[:_NAMED_RANKS], manifest.world_size - len(present))
        gaps.append(f"{named} wrote nothing")
    if unfinished:
        named = rank_names(unfinished[:_NAMED_RANKS], len(unfinished))
        who = named if manifest.world_size > 1 else "the run"
        gaps.append(f"{who} did not finish")
    return f"The dump is partial: {' and '.join(gaps)}." if gaps else None
