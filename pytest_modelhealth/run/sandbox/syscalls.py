"""Tells a journal what a subprocess is about to do to files, whatever language it is written in.

On Linux a seccomp filter holds each such system call until we have answered: see
seccomp_unotify(2). A filter binds the thread that installs it and all that this thread starts, so
subprocesses are started from threads that do nothing else.
"""

from __future__ import annotations

import ctypes
import os
import platform
import select
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from pytest_modelhealth.run.sandbox.journal import Journal

T = TypeVar("T")

# Name, numbers on x86-64 and arm64, and for each changed path the places of its folder and name.
_CALLS: list[Any] = [
    ("open", 2, None, [(None, 0)]),
    ("open", 257, 56, [(0, 1)]),
    ("openat2", 437, 437, [(0, 1)]),
    ("truncate", 85, None, [(None, 0)]),
    ("truncate", 76, 45, [(None, 0)]),
    ("resize", 77, 46, [(0, None)]),
    ("rename", 82, None, [(None, 0), (None, 1)]),
    ("rename", 264, 38, [(0, 1), (2, 3)]),
    ("rename", 316, 276, [(0, 1), (2, 3)]),
    ("remove", 84, None, [(None, 0)]),
    ("remove", 87, None, [(None, 0)]),
    ("remove", 263, 35, [(0, 1)]),
    ("create", 83, None, [(None, 0)]),
    ("create", 258, 34, [(0, 1)]),
    ("create", 86, None, [(None, 1)]),
    ("create", 265, 37, [(2, 3)]),
    ("create", 88, None, [(None, 1)]),
    ("create", 266, 36, [(1, 2)]),
]
_AS_FLAGS = {"truncate": os.O_TRUNC, "resize": os.O_RDWR}  # databases resize their open files
_MACHINES = {"x86_64": (1, 0xC000003E, 317), "aarch64": (2, 0xC00000B7, 277)}  # column, arch, call
_LOAD, _IF_EQUAL, _IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_NO_NEW_PRIVILEGES, _SET_FILTER = 38, 1
_FLAGS = 4 | 8 | 32  # SPEC_ALLOW, NEW_LISTENER, WAIT_KILLABLE_RECV
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_CURRENT_FOLDER, _LONGEST_PATH = -100, 4096


class Supervisor:
    def __init__(self, journal: Journal) -> None:
        self._journal: Journal | None = journal
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._machine = _MACHINES.get(platform.machine()) if sys.platform == "linux" else None
        self._threads = ThreadPoolExecutor(256, "modelhealth", self._filter_this_thread)

    def start(self, spawn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call a function that starts a process, so that the process is watched."""
        if self._machine is None or os.getpid() != self._pid:
            return spawn(*args, **kwargs)
        return self._threads.submit(spawn, *args, **kwargs).result()

    def close(self) -> None:
        """Processes that live on are still answered."""
        with self._lock:
            self._journal = None
        self._threads.shutdown(wait=False)

    def _calls(self) -> dict[int, Any]:
        column = self._machine[0] if self._machine else 0
        return {call[column]: (call[0], call[3]) for call in _CALLS if call[column] is not None}

    def _filter_this_thread(self) -> None:
        assert self._machine
        listeners: SimpleQueue[int] = SimpleQueue()
        # Before the filter, or it would wait for itself.
        threading.Thread(target=lambda: self._serve(listeners.get()), daemon=True).start()
        listeners.put(_install(_program(self._machine[1], self._calls()), self._machine[2]))

    def _serve(self, listener: int) -> None:
        import fcntl

        if listener < 0:  # the kernel is too old, or a sandbox forbids it
            return
        calls, poll = self._calls(), select.poll()
        poll.register(listener, select.POLLIN)
        try:
            while poll.poll()[0][1] != select.POLLHUP:
                with suppress(OSError):  # the caller was interrupted or killed meanwhile
                    fcntl.ioctl(listener, _RECEIVE, request := bytearray(_NOTIFICATION.size))
                    cookie, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(request)
                    error = self._announce(pid, *calls[number], arguments=arguments)
                    answer = struct.pack("QqiI", cookie, 0, -error, 0 if error else _CONTINUE)
                    fcntl.ioctl(listener, _SEND, bytearray(answer))
        finally:
            os.close(listener)

    def _announce(self, pid: int, kind: str, places: Any, *, arguments: Sequence[int]) -> int:
        """The error number with which the call must fail, or 0."""
        try:
            names = [_path(pid, arguments, *place) for place in places]
            flags = arguments[places[0][1] + 1] if kind == "open" else _AS_FLAGS.get(kind, 0)
            if kind == "openat2":
                flags = int.from_bytes(_read(pid, arguments[2], 8), sys.byteorder)
        except (OSError, OverflowError):
            return 0
        with self._lock:
            try:
                for name in names if self._journal else ():
                    assert self._journal
                    if kind == "create":
                        self._journal.before_create(name)
                    elif kind in ("remove", "rename"):
                        self._journal.before_remove(name, tree=kind == "rename")
                    elif flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC):
                        self._journal.before_open(name, flags)
            except OSError as error:
                return error.errno or 1
        return 0


def _program(architecture: int, calls: dict[int, Any]) -> bytes:
    """Classic BPF over `struct seccomp_data`. Opening a file to read it goes straight through."""
    allow, notify = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)
    lines = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), allow, (_LOAD, 0, 0, 0)]
    for number, (kind, places) in calls.items():
        body = [notify]
        if kind == "open":
            flags, writes = 16 + 8 * (places[0][1] + 1), os.O_WRONLY | os.O_RDWR | os.O_TRUNC
            body = [(_LOAD, 0, 0, flags), (_IF_ANY, 0, 1, writes), notify, allow]
        lines += [(_IF_EQUAL, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *line) for line in [*lines, allow])


def _install(program: bytes, seccomp: int) -> int:
    libc, word = ctypes.CDLL(None), ctypes.c_long
    lines = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(lines))
    libc.prctl(_NO_NEW_PRIVILEGES, word(1), word(0), word(0), word(0))
    return int(libc.syscall(word(seccomp), word(_SET_FILTER), word(_FLAGS), header))


def _path(pid: int, arguments: Sequence[int], folder: int | None, name: int | None) -> str:
    descriptor = _CURRENT_FOLDER if folder is None else ctypes.c_int(arguments[folder]).value
    link = f"/proc/{pid}/cwd" if descriptor == _CURRENT_FOLDER else f"/proc/{pid}/fd/{descriptor}"
    if name is None:
        return os.readlink(link)
    path = os.fsdecode(_read(pid, arguments[name], _LONGEST_PATH).partition(b"\0")[0])
    return path if os.path.isabs(path) else os.path.join(os.readlink(link), path)


def _read(pid: int, address: int, size: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)
