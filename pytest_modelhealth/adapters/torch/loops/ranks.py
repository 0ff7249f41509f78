"""This process's place among the ranks, learnt without any collective."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.torch.loops.patching import patched
from pytest_modelhealth.compare.adapter import CannotProbe

_COLLECTIVES = ("all", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")
_recordings: Counter[str] = Counter()


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def place() -> tuple[int, int]:
    """The rank and the world size."""
    if _has_group():
        return dist.get_rank(), dist.get_world_size()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    return 0, 1


def shared_run_id(purpose: str) -> str:
    """One name on all ranks for their next recording. The first rank to ask chooses it."""
    _recordings[purpose] += 1
    attempt = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}-{_recordings[purpose]}"
    if not _has_group():
        return f"{os.getppid()}-{attempt}"
    store = private.default_store()
    return store.compare_set(f"modelhealth/{purpose}/{attempt}", "", os.urandom(8).hex()).decode()


def meeting_place(run_id: str, *, removes: bool) -> Path:
    """A temporary dump folder for the ranks of one machine. One of them removes it at exit."""
    folder = Path(tempfile.gettempdir(), f"modelhealth-{run_id}")
    if removes:
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@contextmanager
def collectives_refused() -> Iterator[None]:
    """Ranks probe at different times, so a collective in a probed forward pass would hang."""

    def refusing(_: Any) -> Any:
        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise CannotProbe("a further pass would need every rank, as the model talks to them")

        return refuse

    with ExitStack() as stack:
        for name in list(vars(dist.ProcessGroup)) if _has_group() else ():
            if name.lstrip("_").startswith(_COLLECTIVES):
                stack.enter_context(patched(dist.ProcessGroup, name, refusing))
        yield
