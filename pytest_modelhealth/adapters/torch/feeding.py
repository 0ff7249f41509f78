"""The forward pass and the loss of each micro-batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.job import Job
from pytest_modelhealth.adapters.locations import starts_user_code
from pytest_modelhealth.adapters.torch.inference.calling import (
    LABELS,
    Forward,
    arguments,
    fit_fields,
    is_settled,
)
from pytest_modelhealth.adapters.torch.inference.huggingface import labels_for, unfed_towers
from pytest_modelhealth.adapters.torch.inference.inputs import infer_inputs
from pytest_modelhealth.adapters.torch.inference.losses import InferredLoss, UserLoss, scalar_loss
from pytest_modelhealth.adapters.torch.inference.placing import Placer
from pytest_modelhealth.adapters.torch.inference.tryouts import reads_mask_reversed
from pytest_modelhealth.adapters.torch.trees import copied, tensors_in
from pytest_modelhealth.dump.names import common_ancestor
from pytest_modelhealth.errors import ModelHealthError, add_note
from pytest_modelhealth.spec.fields import Fields
from pytest_modelhealth.spec.options import Options
from pytest_modelhealth.spec.recipes import recipes_in

_PASS = "Pass tensors, a DataLoader, or a recipe such as synthetic.normal(4, 16)."
starts_user_code(__file__)

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Batch:
    """`model(*args, **kwargs)`. `inputs` holds the same values in the form the user gave."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    targets: Any
    inputs: Any

    def with_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        """This batch with other values for the same arguments."""
        if isinstance(self.inputs, Mapping):
            inputs: Any = dict(kwargs)
        elif len(self.args) == 1 and self.args[0] is self.inputs:
            inputs = args[0]
        else:
            inputs = getattr(self.inputs, "_make", tuple)(args) if args else self.inputs
        return Batch(tuple(args), dict(kwargs), self.targets, inputs)


class Feed:
    """The data and the loss of one run. What had to be inferred is described in `inferred`."""

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        device: torch.device | str,
        inferred: dict[str, str],
    ) -> None:
        self.batch_dim = options.batch_dim
        self.padding_mask = options.padding_mask
        self.same_batch = not isinstance(options.inputs, DataLoader)
        self.skipped: dict[str, str] = {}  # the kinds that this data cannot show, and why
        self._model, self._options, self._inferred = model, options, inferred
        self._forward = Forward(model)
        self._placer = Placer(model, torch.device(device), options.seed)
        self._targets = self._placer.place(options.targets, "targets")
        if isinstance(self._targets, Fields):
            self._targets = next(iter(self._targets.values()))
        self._loss: InferredLoss | UserLoss = (
            InferredLoss(model, options, inferred)
            if options.loss is None
            else UserLoss(options, torch.device(device), inferred)
        )
        self._source = self._fixed() if self.same_batch else self._cycle(options.inputs)
        # A loader shuffles now, just after the model is built, as it would in a plain loop.
        self._batches = [next(self._source)]
        if options.compute_loss is None:
            self._forward.check(self._batches[0].args, self._batches[0].kwargs)
            if self.same_batch:
                self._freeze_unfed(self._batches[0])

    def batch(self, index: int) -> Batch:
        """Micro-batch `index` of the run, as tensors that nobody else holds."""
        index = 0 if self.same_batch else index
        while len(self._batches) <= index:
            self._batches.append(next(self._source))
        kept = self._batches[index]
        args, kwargs = copied((kept.args, kept.kwargs))
        return replace(kept.with_arguments(args, kwargs), targets=copied(kept.targets))

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        __tracebackhide__ = True
        try:
            return model(*batch.args, **batch.kwargs)
        except (TypeError, AttributeError) as error:
            if not tensors_in((batch.args, batch.kwargs)):
                add_note(
                    error, f"inputs= is a {type(batch.inputs).__name__}, with no tensor. {_PASS}"
                )
            raise

    def loss(self, output: Any, batch: Batch) -> Tensor:
        given = self._forward.named(batch.args, batch.kwargs)
        sees_targets = any(LABELS.search(name) and given[name] is not None for name in given)
        return scalar_loss(self._loss(output, batch.targets, sees_targets), self._loss.origin)

    def _freeze_unfed(self, batch: Batch) -> None:
        """A tower that gets no input gets no gradient, which is no fault of the model."""
        unfed = unfed_towers(self._model, self._forward.named(batch.args, batch.kwargs))
        for parameter in unfed.values():
            parameter.requires_grad_(False)
        if unfed:
            where = common_ancestor(unfed) or "the model"
            self._inferred["frozen"] = f"{len(unfed)} parameters that text alone does not reach"
            self.skipped["unfed-layers"] = (
                f"the batch has no image or sound, so {len(unfed)} parameters of {where} "
                "outside the language model were not checked. Pass inputs= with one"
            )

    def _fixed(self) -> Iterator[Batch]:
        given = self._options.inputs
        if given is None:
            yield self._guessed()
            return
        if self.batch_dim == 0 and any(recipe.name == "graphs" for recipe in recipes_in(given)):
            self.batch_dim = None
            self._inferred["batch_dim"] = "None, as the rows of a graph are its nodes"
        yield self._prepared(self._placer.place(given, "inputs"), self._targets)

    def _guessed(self) -> Batch:
        try:
            guess = infer_inputs(self._model, self._placer, self._options)
        except ModelHealthError:
            if self._options.compute_loss is None:
                raise
            self._inferred["inputs"] = "None, as they could not be inferred"
            return Batch((), {}, self._targets, None)
        self._inferred["inputs"] = guess.description
        if self.batch_dim == 0 and guess.batch_dim != 0:
            self.batch_dim = guess.batch_dim
            self._inferred["batch_dim"] = str(guess.batch_dim)
        return self._prepared(self._placer.place(guess.inputs, "inputs"), self._targets)

    def _cycle(self, loader: DataLoader[Any]) -> Iterator[Batch]:
        while True:
            is_empty = True
            for item in loader:
                is_empty = False
                inputs, targets = self._split(self._placer.move(item))
                yield self._prepared(inputs, self._targets if targets is None else targets)
            if is_empty:
                raise ModelHealthError(
                    "The DataLoader in inputs gives no batch. Check that its dataset is not empty "
                    "or used up, and that drop_last does not drop the only batch."
                )

    def _split(self, item: Any) -> tuple[Any, Any]:
        """A loader's item as inputs and targets."""
        if not isinstance(item, tuple | list) or not item:
            return item, None
        if len(item) == 1:
            return item[0], None
        if len(item) == 2:
            return item[0], item[1]
        if len(item) == len(self._forward.required) or self._targets is not None:
            return tuple(item), None
        return tuple(item[:-1]), item[-1]

    def _prepared(self, inputs: Any, targets: Any) -> Batch:
        if isinstance(inputs, Fields):
            fitted = fit_fields(inputs, self._model, self._options)
            if "attention_mask" in inputs:
                self._settle_mask(fitted.inputs, fitted.mask_name, inputs["attention_mask"] != 0)
            inputs, self.padding_mask = fitted.inputs, fitted.padding_mask
            targets = fitted.targets if targets is None else targets
        elif isinstance(inputs, list) and self._forward.spreads(inputs):
            inputs = tuple(inputs)
        batch = Batch(*arguments(inputs), targets, inputs)
        made_here = self._options.inputs is None
        if self._options.compute_loss is None or made_here:
            return self._with_labels(batch)
        return batch

    def _settle_mask(self, inputs: Any, name: str | None, real: Tensor) -> None:
        """Libraries disagree on whether a mask is true at padding, so the model is asked."""
        if name is None:
            if not bool(real.all()):
                self._inferred["mask"] = "left out, as forward has no parameter for it"
                if self.padding_mask is not False:
                    self.skipped["padding-leak"] = (
                        "forward has no parameter for the mask of the padded inputs. "
                        "If it has one, name it in padding_mask="
                    )
        elif not is_settled(name) and not self._options.padding_mask and not bool(real.all()):
            if reads_mask_reversed(self._model, inputs, name, real):
                inputs[name] = ~inputs[name]
            marked = "real tokens" if torch.equal(inputs[name], real) else "padding"
            self._inferred["mask"] = f"{name} is true at {marked}"

    def _with_labels(self, batch: Batch) -> Batch:
        """Give a Hugging Face model what it needs to compute its own loss."""
        given = self._forward.named(batch.args, batch.kwargs)
        extra = labels_for(self._model, given, batch.targets, self._placer)
        if not extra:
            return batch
        self._inferred["targets"] = f"synthetic {', '.join(extra)}"
        inputs = {**batch.kwargs, **extra} if isinstance(batch.inputs, Mapping) else batch.inputs
        targets = extra.get("labels") if batch.targets is None else batch.targets
        return Batch(batch.args, {**batch.kwargs, **extra}, targets, inputs)


def set_dropout(model: nn.Module, rate: float) -> None:
    for module in model.modules():
        if isinstance(module, private.Dropout):
            module.p = rate
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = rate


class Objective:
    def __init__(self, model: nn.Module, job: Job) -> None:
        self.model = model
        self._options = job.options
        self._device = torch.device(job.record.header.run.device)
        self.feed = Feed(model, job.options, self._device, job.record.header.run.inferred)
        job.record.header.skipped.update(self.feed.skipped)

    def autocast(self) -> AbstractContextManager[Any]:
        if self._options.precision is None:
            return nullcontext()
        return torch.autocast(self._device.type, _AUTOCAST[self._options.precision])

    def loss(self, batch: Any, model: nn.Module | None = None) -> torch.Tensor:
        """`model` may be a copy of the one that is trained."""
        __tracebackhide__ = True
        model = self.model if model is None else model
        with self.autocast():
            if self._options.compute_loss is None:
                return self.feed.loss(self.feed.forward(model, batch), batch)
            loss = self._options.compute_loss(model, batch.inputs, batch.targets)
        return scalar_loss(loss, "The value of compute_loss")
