"""The files of a dump, what each holds, and the checksums that guard them."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from pytest_modelhealth.dump.disk.schema import plain
from pytest_modelhealth.errors import ModelHealthError

FORMAT = "pytest-modelhealth-dump"
VERSION = 1
MANIFEST = "manifest.json"
HEADER, INDEX, STATISTICS, VALUES = "header.json", "index.bin", "statistics.bin", "values.bin"
PART_FILES = HEADER, INDEX, STATISTICS, VALUES

# An index entry is six little-endian int64. Writing it is what commits a chunk.
ENTRY_WIDTH = 6
ENTRY_BYTES = 8 * ENTRY_WIDTH
STEP, OPTIMIZER, STATISTICS_END, VALUES_END, BLOCK_CRC, ENTRY_CRC = range(ENTRY_WIDTH)

_SEAL = b'{"checksum": "%08x", '


@dataclass(frozen=True)
class Manifest:
    format: str
    version: int
    run_id: str | None
    world_size: int


@dataclass(frozen=True)
class Part:
    """What a rank says of its own files. `header.json` holds it beside the header."""

    run_id: str | None
    rank: int
    world_size: int
    salt: int  # starts each CRC, so that another rank's or another run's files never pass
    chunks: int = 0  # committed when this was written
    finished: bool = False
    failed: bool = False  # an error ended the run


@dataclass(frozen=True)
class KeptValue:
    tensor: int
    dtype: str
    shape: list[int]
    offset: int
    crc: int


@dataclass(frozen=True)
class Block:
    """The JSON line before a chunk's ids and rows in `statistics.bin`."""

    rows: int
    loss: float | None = None
    rates: tuple[float, ...] = ()
    values: list[KeptValue] = field(default_factory=list)
    spreads: dict[int, float] = field(default_factory=dict)  # by the row's position


def part_name(rank: int) -> str:
    return f"rank-{rank}"


def ranks_in(folder: Path) -> list[int]:
    matches = (re.fullmatch(r"rank-(0|[1-9][0-9]*)", path.name) for path in folder.iterdir())
    return sorted(int(match[1]) for match in matches if match)


def entry_crc(entry: bytes, position: int, salt: int) -> int:
    """The last field of an index entry. It covers the other five and the entry's place."""
    return zlib.crc32(entry[: 8 * ENTRY_CRC], salt ^ position)


def to_json(content: Any) -> bytes:
    return json.dumps(content, default=plain).encode()


def seal(content: Any) -> bytes:
    """A JSON object whose first key is the CRC-32 of all the bytes that follow it."""
    rest = to_json(content)[1:] + b"\n"
    return _SEAL % zlib.crc32(rest) + rest


def check_seal(data: bytes) -> None:
    start = len(_SEAL % 0)
    require(data[:start] == _SEAL % zlib.crc32(data[start:]), "its checksum does not match")


def require(condition: object, otherwise: str) -> None:
    """Inside `reading`, a failed condition is reported as damage to that file."""
    if not condition:
        raise ValueError(otherwise)


@contextmanager
def reading(root: Path, *names: str) -> Iterator[BinaryIO]:
    """Open a file of the dump at the resolved `root`. Bad content becomes one error naming it."""
    path = root.joinpath(*names)
    try:
        require(path.resolve().is_relative_to(root), "it points outside the dump's folder")
        require(path.is_file(), "it is missing")
        with path.open("rb") as file:
            yield file
    except ModelHealthError:
        raise
    except OSError as error:
        raise ModelHealthError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, OverflowError, RuntimeError) as error:  # RuntimeError: endless nesting
        raise ModelHealthError(
            f"The dump is damaged at {path}: {error}. The file was truncated, altered or "
            "replaced after it was written. Copy the dump again, or record it again."
        ) from None
