"""What the package assumes of torch's private names, and that one module alone uses them.

Those of FSDP, the process group and the compiler's wrapper need real ranks or real compiling, and
are covered by test_parallel.py, test_distributed.py and test_compiled.py.
"""

import ast
import re
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils.data import DataLoader

from pytest_modelhealth.adapters import private
from tests.support.paths import ROOT

PACKAGE = ROOT / "pytest_modelhealth"


def uses(path):
    """Private attributes of objects other than self, and imports from private places."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
            if ast.unparse(node.value) not in ("self", "cls"):
                yield node.attr
        elif isinstance(node, ast.ImportFrom) and re.match(
            "_?(torch|thinc|pytest)\\b", node.module
        ):
            names = (f"{node.module}.{one.name}" for one in node.names)
            yield from (name for name in names if re.search(r"(^|\.)_[^_]", name))


def test_no_other_module_uses_a_private_name_of_a_framework():
    sources = {path: path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
    pattern = r"(?:def |class |self\.|cls\.|^ +)(_\w+)(?:\(|:|,| =)"
    ours = {name for text in sources.values() for name in re.findall(pattern, text, re.MULTILINE)}
    ours -= set(dir(nn.Linear(1, 1))) | set(dir(torch.Tensor))
    of_python = {"_getframe", "_current_frames", "_make", "_replace", "_asdict", "_inst", "_exit"}
    allowed = ours | of_python | {"_version", "_base", "_rand", "_instances"}
    others = (path for path in sources if path.name != "private.py")
    assert [
        (path.name, name) for path in others for name in uses(path) if name not in allowed
    ] == []


def test_a_module_lists_its_own_parts():
    norm = nn.BatchNorm1d(2, affine=False)
    norm.register_buffer("scratch", torch.zeros(1), persistent=False)
    model = nn.Sequential(nn.Linear(2, 2, bias=False), norm)
    hook = model.register_forward_pre_hook(print)
    assert private.children(model) == {"0": model[0], "1": norm}
    assert private.parameters(model[0]) == {"weight": model[0].weight, "bias": None}
    assert private.buffers(norm)["scratch"] is norm.scratch
    assert private.unsaved_buffers(norm) == {"scratch"}
    assert list(private.forward_pre_hooks(model)) == [hook.id]
    assert {private.CHILDREN, *private.REGISTRIES} <= set(vars(model))


@pytest.mark.parametrize(
    ("module", "base"),
    [
        (nn.BatchNorm2d(1), private.BatchNorm),
        (nn.InstanceNorm1d(1), private.NormBase),
        (nn.ConvTranspose1d(1, 1, 1), private.Convolution),
        (nn.Dropout2d(), private.Dropout),
        (nn.CTCLoss(), private.Loss),
    ],
)
def test_a_base_class_covers_its_family(module, base):
    assert isinstance(module, base)


def test_a_call_passes_through_the_known_frames():
    class Layer(nn.Module):
        def forward(self):
            return tuple(sys._getframe(depth).f_code.co_name for depth in (2, 3))

    assert Layer()() == private.CALL_FRAMES


def test_a_compiled_module_is_known_and_holds_the_real_one():
    plain, in_place = nn.Linear(1, 1), nn.Linear(1, 1)
    wrapper = torch.compile(plain, backend="eager")
    in_place.compile(backend="eager")
    assert list(map(private.is_compiled, (plain, wrapper, in_place))) == [False, True, True]
    assert private.children(wrapper) == {private.WRAPPED[0]: plain}
    assert private.SWITCHES_COMPILER in vars(private.eval_frame())
    assert private.BINDS_COMPILED_CALL in vars(type(wrapper))


def test_tensors():
    tensor, target = torch.tensor([0.0, 3.0]), torch.zeros(2)
    assert private.sparse_values(tensor.to_sparse()).tolist() == [3]
    assert not private.is_zero_tensor(target)
    storages = (one.untyped_storage() for one in (tensor, tensor[1:], target))
    first, view, other = map(private.storage_address, storages)
    assert first == view != other
    with private.version_keeper(target):
        private.foreach_copy([target], [tensor])
    assert (target.tolist(), target._version) == ([0, 3], 0)
    assert torch.equal(torch.from_dlpack(private.to_dlpack(tensor)), tensor)


def test_modes_can_be_set_aside():
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append("function")
            return func(*args, **kwargs or {})

    class Operations(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert isinstance(func, private.OpOverload) and private.schema(func).arguments
            seen.append("operation")
            return func(*args, **kwargs or {})

    tensor = torch.zeros(1)
    with Functions(), Operations():
        assert private.function_modes() == private.dispatch_modes() == 1
        with private.DisableTorchFunction(), private.DisableTorchDispatch():
            tensor.neg()
        modes = private.pop_function_mode(), private.pop_dispatch_mode(None)
        tensor.neg()
        private.push_function_mode(modes[0])
        private.push_dispatch_mode(modes[1])
        assert seen == []
        tensor.neg()
    assert seen[:1] == ["function"] and "operation" in seen


def test_transforms_are_noticed():
    def look(x):
        assert private.is_under_functorch() and private.functorch.is_functorch_wrapped_tensor(x)
        return x

    torch.vmap(look)(torch.zeros(2))
    assert not private.is_under_functorch() and not private.is_tracing()


def test_the_graph():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    leaf, seen = torch.ones(3, requires_grad=True), []
    handle = leaf.register_post_accumulate_grad_hook(lambda _: None)
    number, output = private.next_node_number(), Double.apply(leaf)
    node = output.grad_fn
    for _ in range(2):
        private.register_hook(output, node, lambda _: seen.append(private.graph_task_id()))
    node.register_prehook(lambda _: seen.append(private.running_node() is node))
    output.sum().backward()
    assert len(seen) == 3 and min(seen[:2]) >= 0 and seen[2] and private.graph_task_id() == -1
    assert private.node_number(node) == number and private.function_class(node) is Double
    assert [list(form.shape) for form in private.input_forms(node)] == [[3]]
    assert list(private.accumulation_hooks(leaf)) == [handle.id]
    assert issubclass(Double, private.FunctionBase)
    assert callable(getattr(checkpoint, private.STARTS_CHECKPOINT))


def test_training(monkeypatch):
    model, clipped = nn.Linear(1, 1), []
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 8.0)
    assert private.loss_scale(scaler) is None
    scaler.scale(model(torch.ones(1)).sum()).backward()
    assert private.loss_scale(scaler) == 8
    start = getattr(clip_grad, private.STARTS_CLIPPING)
    monkeypatch.setattr(
        clip_grad, private.STARTS_CLIPPING, lambda lists: clipped.extend(lists[0]) or start(lists)
    )
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    assert clipped[0] is model.weight.grad
    with register_optimizer_step_post_hook(print):
        assert print in getattr(private.optimizers, private.STEP_HOOKS[1]).values()
    parts = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ConstantLR(optimizer)]
    assert getattr(lr_scheduler.ChainedScheduler(parts), private.SCHEDULER_PARTS) == parts
    assert isinstance(iter(DataLoader([0])), private.LoaderIterator)
    assert "create_fetcher" in vars(private.DatasetKind)
