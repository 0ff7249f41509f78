"""A model under probing: passes that leave it, and the random state, as they were."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from traceback import walk_tb
from typing import Any

import torch
from torch import nn

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.devices import RandomState, repeatable, reseed
from pytest_modelhealth.adapters.locations import starts_user_code
from pytest_modelhealth.adapters.tensors.modes import no_dispatch_modes
from pytest_modelhealth.adapters.tensors.state import ModelState
from pytest_modelhealth.adapters.torch.capture.recorder import ModelCall
from pytest_modelhealth.adapters.torch.intercept import announcing_forward, listening_alone
from pytest_modelhealth.adapters.torch.layout import Layout
from pytest_modelhealth.adapters.torch.private_draws import private_draws
from pytest_modelhealth.adapters.torch.probes.calls import Stack
from pytest_modelhealth.adapters.torch.trees import copied
from pytest_modelhealth.checks.probing import ProbeLog, describe
from pytest_modelhealth.compare.adapter import CannotProbe, Mode, ModelRaised
from pytest_modelhealth.errors import ModelHealthError

starts_user_code(__file__)


@dataclass(frozen=True)
class InputSpec:
    """What the user said about the batch and the output."""

    causal: bool | None = None
    padding_mask: str | int | None = None
    batch_dim: int | None = 0
    output: str | int | None = None


@dataclass(frozen=True)
class Replay:
    """How to repeat a step's forward pass and loss."""

    loss: Callable[[], torch.Tensor]
    random_state: RandomState  # as it was when the step began

    def __call__(self) -> torch.Tensor:
        self.random_state.restore()
        return self.loss()


class Subject(ProbeLog):
    def __init__(
        self,
        layout: Layout,
        input_spec: InputSpec,
        autocast: Callable[[], AbstractContextManager[Any]],
        build: Callable[[], nn.Module] | None = None,
    ) -> None:
        super().__init__(layout.header)
        self.layout = layout
        self.input_spec = input_spec
        self.autocast = autocast
        self.build = build  # makes a fresh model

    def require_whole(self) -> None:
        if self.layout.is_sharded:
            raise CannotProbe("a further pass of a sharded model would need every rank")

    @contextmanager
    def trial(self, mode: Mode) -> Iterator[Trial]:
        model = self.layout.model
        self.require_whole()
        may_sync = mode != "eval" and self.header.run.world_size > 1
        if may_sync and any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
            raise CannotProbe("a further pass through SyncBatchNorm would need every rank")
        modules = self.layout.modules()
        with no_dispatch_modes(), private_draws(modules), _put_back(model, mode) as state:
            trial = Trial(self, state)
            with (
                warnings.catch_warnings(),
                torch.compiler.set_stance("force_eager"),
                listening_alone(trial.stack.listener),
                announcing_forward(modules),
                torch.enable_grad(),
                repeatable(self.header.run.device),
            ):
                warnings.simplefilter("ignore")
                _set_mode(model, mode)
                yield trial


class Trial:
    """Passes made between one saving and one restoring of the model's state."""

    def __init__(self, subject: Subject, state: ModelState) -> None:
        self.subject = subject
        self.state = state
        self.stack = Stack(subject.layout)
        self.seeded: RandomState  # as the latest pass started

    def forward(self, call: ModelCall, seed: int = 0) -> Any:
        """Make the call. Equal seeds draw equal random numbers."""
        args, kwargs = copied((call.args, call.kwargs))
        reseed(self.subject.seed + seed)
        self.seeded = RandomState()
        with self.subject.autocast():
            return call.layer.module(*args, **kwargs)


@contextmanager
def _put_back(model: nn.Module, mode: Mode) -> Iterator[ModelState]:
    was_training, state = model.training, ModelState(model, through_code=True)
    with ExitStack() as stack:
        stack.callback(RandomState().restore)
        stack.callback(state.restore)
        stack.enter_context(state.guarded())
        if mode != "train":
            stack.callback(model.train, was_training)  # an override may do more than set a flag
        yield state


@contextmanager
def blaming(layout: Layout) -> Iterator[None]:
    """Around the user's code: what it raises is no fault of a probe's."""
    try:
        yield
    except (CannotProbe, ModelHealthError):
        raise
    except Exception as error:
        owners = (frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__))
        layers = [layout.layers[id(one)].name for one in owners if id(one) in layout.layers]
        layer = layers[-1] if layers else layout.root
        raise ModelRaised(describe(error), layer, layout.locator.of_error(error)) from error


def _set_mode(model: nn.Module, mode: Mode) -> None:
    if mode == "train":
        return
    on_batch_statistics = [
        module
        for module in (model.modules() if mode == "no_dropout" else ())
        if module.training and isinstance(module, private.NormBase)
    ]
    model.eval()
    for norm in on_batch_statistics:
        norm.train()
    for module in model.modules():
        if "observer_enabled" in private.buffers(
            module
        ):  # a quantiser, which learns its range in any mode
            module.get_buffer("observer_enabled").zero_()
        elif mode == "no_dropout" and isinstance(module, nn.RNNBase):
            module.train().dropout = 0.0  # cuDNN has no backward pass in eval mode
