"""Every private name of torch that the package needs. Each assumption about one has a test.

`_version` and `_base` alone are read in place, as that happens for every tensor. Code that may
not import torch knows the names of its frames, too.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import _pop_mode, _push_mode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data import dataloader

# Modules
children: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
unsaved_buffers = attrgetter("_non_persistent_buffers_set")
forward_pre_hooks = attrgetter("_forward_pre_hooks")
CHILDREN, REGISTRIES = "_modules", ("_modules", "_parameters", "_buffers")
REPLICA_PARAMETERS = "_former_parameters"
CALL_FRAMES = ("_call_impl", "_wrapped_call_impl")
# Where torch.compile, FSDP, activation checkpointing and Lightning Fabric keep the real module.
WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")
BatchNorm, NormBase = nn.modules.batchnorm._BatchNorm, nn.modules.batchnorm._NormBase
Convolution, Dropout = nn.modules.conv._ConvNd, nn.modules.dropout._DropoutNd
Loss = nn.modules.loss._Loss

# Tensors
sparse_values: Callable[[Tensor], Tensor] = methodcaller("_values")
is_zero_tensor: Callable[[Tensor], bool] = methodcaller("_is_zerotensor")
storage_address = attrgetter("_cdata")
functorch, to_dlpack, foreach_copy = torch._C._functorch, torch._C._to_dlpack, torch._foreach_copy_
version_keeper = torch.autograd._unsafe_preserve_version_counter
LOCAL_TENSOR = "_local_tensor"

# Modes
DisableTorchFunction = torch._C.DisableTorchFunction
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
DisableTorchDispatch, DisableFuncTorch = torch._C._DisableTorchDispatch, torch._C._DisableFuncTorch
pop_function_mode, push_function_mode = _pop_mode, _push_mode
function_modes, dispatch_modes = (
    torch._C._len_torch_function_stack,
    torch._C._len_torch_dispatch_stack,
)
pop_dispatch_mode = torch._C._pop_torch_dispatch_stack
push_dispatch_mode = torch._C._push_on_torch_dispatch_stack
is_under_functorch, is_tracing = torch._C._are_functorch_transforms_active, torch._C._is_tracing
OpOverload, schema = torch._ops.OpOverload, attrgetter("_schema")
default_device = torch._GLOBAL_DEVICE_CONTEXT

# Autograd
graph_task_id, running_node = torch._C._current_graph_task_id, torch._C._current_autograd_node
next_node_number, node_number = torch.autograd._get_sequence_nr, methodcaller("_sequence_nr")
input_forms, function_class = attrgetter("_input_metadata"), attrgetter("_forward_cls")
accumulation_hooks = attrgetter("_post_accumulate_grad_hooks")
FunctionBase = _SingleLevelFunction
STARTS_CHECKPOINT = "_checkpoint_without_reentrant_generator"

# Training
optimizers = sys.modules["torch.optim.optimizer"]  # `torch.optim` deletes its name
STEP_HOOKS = "_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"
STARTS_CLIPPING = "_group_tensors_by_device_and_dtype"
SCHEDULER_PARTS = "_schedulers"
loss_scale = attrgetter("_scale")
LoaderIterator, DatasetKind = dataloader._BaseDataLoaderIter, dataloader._DatasetKind

# The compiler
SWITCHES_COMPILER, BINDS_COMPILED_CALL = "_maybe_set_eval_frame", "_initialize"


def eval_frame() -> Any:
    """It is slow to import, but any optimizer has done so."""
    from torch._dynamo import eval_frame

    return eval_frame


def is_compiled_wrapper(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def is_compiled(module: nn.Module) -> bool:
    """Whether a call of this module goes straight into compiled code."""
    forward = vars(module).get("forward") or getattr(type(module), "forward", None)
    if hasattr(forward, "_torchdynamo_orig_callable"):
        return not getattr(forward, "_torchdynamo_disable", False)
    return is_compiled_wrapper(module) or module._compiled_call_impl is not None


class _Hooks(dict[int, Any]):
    """Lighter than torch's OrderedDict. The handle of a further hook refers to it weakly."""

    __slots__ = ("__weakref__",)


def register_hook(tensor: Tensor, node: Any, hook: Callable[[Any], None]) -> None:
    """`Tensor.register_hook` without the handle, which is most of its cost. `node` is `grad_fn`."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = _Hooks({-1: hook})
        node._register_hook_dict(tensor)
    else:
        tensor.register_hook(hook)


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def flat_parts(flat: Any) -> Iterator[tuple[Any, ...]]:
    """Of each parameter in one of FSDP1's: owner and name, DTensor spec, shape, place, original."""
    originals: Sequence[Any] = flat._params or [None] * len(flat._param_infos)
    parts = flat._param_infos, flat._param_extensions, flat._shapes, flat._shard_param_infos
    return zip(*parts, originals, strict=True)


flat_aliases = attrgetter("_shared_param_infos")


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()


def once_cuda_starts(callback: Callable[[], None]) -> None:
    torch.cuda._lazy_call(callback)
