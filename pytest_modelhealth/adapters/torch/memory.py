"""Refusing a model that cannot train in this machine's memory, before its weights are filled."""

from __future__ import annotations

import math
import os
import re
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from pytest_modelhealth.adapters.devices import seeded
from pytest_modelhealth.adapters.private import DisableTorchFunction
from pytest_modelhealth.adapters.tensors.modes import FunctionMode
from pytest_modelhealth.adapters.tensors.state import tensors_of
from pytest_modelhealth.adapters.tensors.unpacking import PLAIN
from pytest_modelhealth.errors import ModelHealthError

VARIABLE = "MODELHEALTH_MEMORY_LIMIT"
# Up to this many bytes a model is simply built. Past it, it is first sized on the meta device.
_LARGE = 2**29
# A rehearsal that is already over the limit goes on this long, to give a whole estimate.
_REHEARSAL_SECONDS = 3.0

# Smaller tensors are only added up as they are registered. Following each would slow the build.
_SMALL = 2**16
_SIZED = {"empty", "zeros", "ones", "rand", "randn", "full"}
_LIKE = {f"{name}_like" for name in _SIZED} | {"clone"}
_ALLOCATING = {getattr(torch, name): name for name in _SIZED | _LIKE}
_ALLOCATING[torch.Tensor.clone] = "clone"
_FILLS = {"normal_", "uniform_", "kaiming_uniform_", "constant_", "fill_", "zero_", "erfinv_"}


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


@dataclass(frozen=True)
class _Estimate:
    weights: int  # bytes of all parameters and buffers
    trainable: int
    whole: bool = True  # False: of the part that was built so far

    @classmethod
    def of(cls, model: nn.Module) -> _Estimate:
        tensors = [tensor for tensor in tensors_of(model) if not nn.parameter.is_lazy(tensor)]
        trainable = (tensor for tensor in tensors if tensor.requires_grad)
        return cls(sum(map(_bytes_of, tensors)), sum(map(_bytes_of, trainable)))

    @property
    def total(self) -> int:
        return self.weights + 4 * self.trainable

    def check(self, limit: Limit) -> None:
        if self.total > limit.size:
            raise ModelHealthError(
                f"The model is too large: training it needs {'about' if self.whole else 'at least'}"
                f" {in_units(self.total)} of memory (weights {in_units(self.weights)}, gradients "
                f"{in_units(self.trainable)}, optimizer state {in_units(2 * self.trainable)}, "
                f"snapshot {in_units(self.trainable)}), and the limit is {in_units(limit.size)} "
                f"({limit.origin}). Give it fewer and narrower layers, in its factory or with "
                f"overrides of its config, or raise the limit with the environment variable "
                f"{VARIABLE}, such as 64GiB."
            )


def check_fits(model: object) -> None:
    """Refuse a built model whose gradients, optimizer state and snapshot would not fit."""
    if isinstance(model, nn.Module):
        estimate = _Estimate.of(model)
        estimate.check(memory_limit(held=estimate.weights))


@contextmanager
def memory_guard(factory: Callable[[], Any] | None = None) -> Iterator[None]:
    """Stop the build inside this block once the model proves too large.

    With the `factory` that the block calls, a large model is sized in full before most of it is
    filled. Without it, the build stops when what it has allocated could no longer train.
    """
    guard = _Guard(memory_limit(), factory)
    hook = register_module_parameter_registration_hook(guard.see_parameter)
    try:
        with guard.watching:
            guard.watching.enter_context(guard.opened())
            yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise ModelHealthError(
            "The model is too large: building it ran out of memory, with a limit of "
            f"{in_units(guard.limit.size)} ({guard.limit.origin}). "
            "Shrink it, in its factory or with overrides of its config."
        ) from error
    finally:
        hook.remove()


class _LiveBytes:
    """The bytes of the tensors that were seen and are still alive."""

    def __init__(self) -> None:
        self.size = 0
        self._storages: dict[int, weakref.ref[Any]] = {}

    def add(self, tensor: torch.Tensor) -> None:
        if type(tensor) not in PLAIN or tensor.layout != torch.strided:
            return
        if (size := _bytes_of(tensor)) < _SMALL:
            self.size += size * isinstance(tensor, nn.Parameter)
            return
        storage = tensor.untyped_storage()
        key, size = id(storage), storage.nbytes()
        if key not in self._storages:
            self._storages[key] = weakref.ref(storage, lambda _: self._drop(key, size))
            self.size += size

    def _drop(self, key: int, size: int) -> None:
        del self._storages[key]
        self.size -= size

    def estimate(self, more: int = 0) -> _Estimate:
        return _Estimate(self.size + more, self.size + more, whole=False)


class _Guard(FunctionMode):
    """It rests while all parameters are small, since seeing each call would double their build."""

    def __init__(self, limit: Limit, factory: Callable[[], Any] | None) -> None:
        super().__init__()
        self.limit = limit
        # A cached factory would keep the rehearsal's empty model.
        self._factory = None if hasattr(factory, "cache_info") else factory
        self._live = _LiveBytes()
        self.watching = ExitStack()
        self._thread = get_ident()
        self._fits = self._has_large = False
        self._surely_fits = min(_LARGE, limit.size / 5)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _ALLOCATING or self._fits or not (size := _bytes_asked(func, args, kwargs)):
            return func(*args, **kwargs)
        self._admit(size)
        tensor = func(*args, **kwargs)
        self._count(tensor)
        return tensor

    def see_parameter(self, module: nn.Module, name: str, parameter: torch.Tensor) -> None:
        """Catches the weights that no watched function made, as by `torch.Tensor(n, m)`."""
        if self._fits:
            return
        with DisableTorchFunction():
            self._count(parameter)
            if not self._has_large and type(parameter) in PLAIN and get_ident() == self._thread:
                self._has_large = _bytes_of(parameter) >= _SMALL
                if not self._has_large:
                    self.watching.close()
                elif not self.is_open:
                    self.watching.enter_context(self.opened())
        self._admit(0)

    def _count(self, tensor: torch.Tensor) -> None:
        if tensor.is_cpu:
            self._live.add(tensor)

    def _admit(self, size: int) -> None:
        if self._live.size + size <= self._surely_fits:
            return
        if self._factory:
            factory, self._factory = self._factory, None
            self._fits = _Rehearsal(self.limit).proves_fit(factory)
        if not self._fits:
            self._live.estimate(size).check(self.limit)


class _Rehearsal(TorchFunctionMode):
    """A build on the meta device, where tensors have shapes and take no memory."""

    def __init__(self, limit: Limit) -> None:
        super().__init__()
        self._limit = limit
        self._live = _LiveBytes()
        self._deadline = time.monotonic() + _REHEARSAL_SECONDS

    def proves_fit(self, factory: Callable[[], Any]) -> bool:
        """Raises if the model is too large. False if it cannot be built without its values."""
        try:
            with seeded(0), torch.device("meta"), self:
                model = factory()
        except ModelHealthError:
            raise
        except Exception:
            self._live.estimate().check(self._limit)
            return False
        if isinstance(model, nn.Module):
            _Estimate.of(model).check(self._limit)
        return isinstance(model, nn.Module)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _FILLS and (filled := args[0] if args else kwargs["tensor"]).is_meta:
            return filled  # some meta kernels take seconds to import
        result = func(*args, **kwargs)
        if name in _SIZED or name in _LIKE:
            self._live.add(result)
            if time.monotonic() > self._deadline:
                self._live.estimate().check(self._limit)
        return result


def _bytes_of(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _bytes_asked(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """What a call is about to allocate on the CPU, or 0 if that is little."""
    with suppress(TypeError, ValueError, AttributeError, LookupError):  # torch reports a bad call
        if like := _ALLOCATING[func] in _LIKE:
            shape, dtype = args[0].shape, args[0].dtype
        else:
            shape = args if args and isinstance(args[0], int) else kwargs.get("size") or args[0]
            dtype = torch.get_default_dtype()
        size = int(math.prod(shape) * (kwargs.get("dtype") or dtype).itemsize)
        if size >= _SMALL:
            device = kwargs.get("device") or (args[0] if like else torch.empty(0)).device
            return size if str(device) == "cpu" else 0
    return 0
