"""How much memory this process may use: the machine's, the container's, or what the user says."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pytest_modelhealth.errors import ModelHealthError

VARIABLE = "MODELHEALTH_MEMORY_LIMIT"


class Limit(NamedTuple):
    size: float  # in bytes
    origin: str


def memory_limit(held: int = 0, system: Path = Path("/")) -> Limit:
    """The tightest limit. `held` bytes of the model are in the address space already."""
    if written := os.environ.get(VARIABLE, "").strip():
        return Limit(_bytes_in(written), VARIABLE)
    return min(
        Limit(_physical_memory(), "this machine's memory"),
        Limit(_container_memory(system), "this container's memory limit"),
        Limit(_address_space_left(system) + held, "what ulimit -v leaves"),
    )


def in_units(size: float) -> str:
    power = min(int(math.log(max(size, 1), 1024)), 5)
    value = size / 1024**power
    return f"{value:.{0 if value >= 100 else 1}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def _bytes_in(written: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgtp])(i?))?b?", written.lower())
    if found is None:
        raise ModelHealthError(f"{VARIABLE}={written!r} is not a size. Write one such as 64GiB.")
    power = "_kmgtp".index(found[2] or "_")
    return float(found[1]) * math.pow(1024 if found[3] else 1000, power)


def _physical_memory() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):  # Windows
        return math.inf


@cache
def _container_memory(system: Path) -> float:
    return min(_cgroup_limits(system), default=math.inf)


def _cgroup_limits(system: Path) -> Iterator[int]:
    """The limits of this process's group and of each group above it, in cgroup v1 and v2."""
    for line in _read(system / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(ValueError):  # "max", or no such file
                yield int(_read(system / "sys/fs/cgroup" / mount / folder / file))


def _address_space_left(system: Path) -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
    if allowed == resource.RLIM_INFINITY:
        return math.inf
    pages = _read(system / "proc/self/statm").split() or ["0"]
    return allowed - int(pages[0]) * resource.getpagesize()


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
