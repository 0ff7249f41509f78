"""Opening a dump folder: the manifest, each rank's header, and what is missing."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_modelhealth.dump.disk import layout
from pytest_modelhealth.dump.disk.arrays import Arrays, read_index
from pytest_modelhealth.dump.disk.layout import Manifest, Part, reading, require
from pytest_modelhealth.dump.disk.schema import decode
from pytest_modelhealth.dump.names import ROLES, rank_names
from pytest_modelhealth.dump.records import Header, Record
from pytest_modelhealth.errors import ModelHealthError

_VERIFIED_ON_OPENING = 32 * 2**20  # bytes; a larger dump is verified piece by piece, as it is read
_SHARED_SECTIONS = ("nodes", "parameters", "tensors", "sources")
_NAMED_RANKS = 8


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
