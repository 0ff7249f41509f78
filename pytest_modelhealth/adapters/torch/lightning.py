"""A LightningModule trains by its own `training_step` and `configure_optimizers`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from pytest_modelhealth.dump.names import base_named
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.hookimpl import hookimpl
from pytest_modelhealth.spec.config.arguments import parameters_of
from pytest_modelhealth.spec.config.optimizers import Clipping, HeldSchedule
from pytest_modelhealth.spec.options import Options

_USE_TRAIN = "Pass train=, with the code that calls Trainer.fit, to examine it as it really trains."
# What a schedule is told of the length of training, of which a run sees the first steps.
_PLANNED_STEPS, _PLANNED_EPOCHS = 1000, 10
# Hooks that take the place of a part of the Trainer's loop, by the option that would replace them.
_NEED_A_TRAINER = {
    "compute_loss": ("backward",),
    "optimizer": ("optimizer_step", "optimizer_zero_grad", "configure_callbacks"),
}


@hookimpl
def pytest_modelhealth_model_options(model: Any, options: Options) -> Mapping[str, Any] | None:
    base = _lightning_base(model)
    if base is None:
        return None
    fit, brought = _Fit(options, base), dict[str, Any]()
    if next(model.parameters(), None) is None:
        with fit.attached(model):
            fit.set_up(model)
            model.configure_model()
    if _defines(model, base, "training_step") and not (options.loss or options.compute_loss):
        if not model.automatic_optimization:
            raise ModelHealthError(f"{_name(model)} uses manual optimization. {_USE_TRAIN}")
        brought["compute_loss"] = fit.compute_loss
    if _defines(model, base, "configure_optimizers") and options.optimizer is None:
        brought |= {"optimizer": fit.optimizer, "scheduler": fit.scheduler}
    for option, hooks in _NEED_A_TRAINER.items():
        for hook in hooks if option in brought else ():
            if _defines(model, base, hook):
                raise ModelHealthError(
                    f"{_name(model)}.{hook} needs a Trainer. {_USE_TRAIN} "
                    f"To do without that hook, pass {option}=."
                )
    return brought


class _Trainer:
    """What a module may read of `self.trainer` when there is none."""

    current_epoch = global_rank = local_rank = 0
    world_size = num_devices = num_nodes = 1
    is_global_zero = training = True
    sanity_checking = validating = testing = predicting = False

    def __init__(self, options: Options, base: type) -> None:
        loggers = import_module(base.__module__.replace("core.module", "loggers.logger"))
        self.logger = loggers.DummyLogger()
        self.max_steps = self.estimated_stepping_batches = max(_PLANNED_STEPS, options.steps)
        self.max_epochs = _PLANNED_EPOCHS
        self.num_training_batches = self.max_steps // self.max_epochs
        self.accumulate_grad_batches = options.accumulate
        self.gradient_clip_val = options.clip_norm
        by_value = getattr(options.clip_norm, "kind", None) == "value"
        self.gradient_clip_algorithm = "value" if by_value else None
        self.callback_metrics: dict[str, Any] = {}
        self.global_step = 0
        self.loggers: list[Any] = []
        self.optimizers: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ModelHealthError(
            f"The module reads trainer.{name}, which needs a Trainer. {_USE_TRAIN}"
        )


class _Fit:
    """The part of `Trainer.fit` that a few steps need."""

    def __init__(self, options: Options, base: type) -> None:
        self._trainer, self._base = _Trainer(options, base), base
        self._is_set_up = False
        self._last: tuple[Any, Any] = None, None  # what training_step gave, and its batch
        self._scheduler: Any = None
        self._batch_is_guessed = options.inputs is None and options.targets is None

    @contextmanager
    def attached(self, model: Any) -> Iterator[None]:
        stand_ins = {
            "_trainer": self._trainer,
            "log": _ignore,
            "log_dict": _ignore,
            "print": _ignore,
            "clip_gradients": _clip_gradients,
            "optimizers": lambda *_, **__: next(iter(self._trainer.optimizers), None),
            "lr_schedulers": lambda: self._scheduler,
        }
        own = vars(model)
        before = {name: own[name] for name in stand_ins if name in own}
        own.update(stand_ins)
        try:
            yield
        finally:
            for name in stand_ins:
                del own[name]
            own.update(before)

    def set_up(self, model: Any) -> None:
        """A module that brings its own data loads it in `setup`, and a run has no use for that."""
        if not self._is_set_up and not _defines(model, self._base, "train_dataloader"):
            model.setup("fit")
        self._is_set_up = True

    def compute_loss(self, model: Any, inputs: Any, targets: Any) -> Any:
        batch = inputs
        if targets is not None:
            batch = (*inputs, targets) if isinstance(inputs, tuple) else (inputs, targets)
        takes_index = len(parameters_of(model.training_step)) != 1
        index = [self._trainer.global_step] if takes_index else []
        try:
            with self.attached(model):
                batch = model.on_after_batch_transfer(model.on_before_batch_transfer(batch, 0), 0)
                model.on_train_batch_start(batch, self._trainer.global_step)
                result = model.training_step(batch, *index)
        except (ValueError, TypeError, LookupError) as error:
            if not self._batch_is_guessed or isinstance(error, ModelHealthError):
                raise
            raise ModelHealthError(
                f"{_name(model)}.training_step does not take the inferred batch ({error}). "
                "Pass one as inputs=(x, y), or as inputs= and targets=, or pass a DataLoader."
            ) from error
        loss = result.get("loss") if isinstance(result, Mapping) else result
        if loss is None:
            raise ModelHealthError(
                f"{_name(model)}.training_step returned no loss. "
                "Return the loss, or a dict with a 'loss' key."
            )
        self._last = result if isinstance(result, Mapping) else {"loss": loss}, batch
        with self.attached(model):
            model.on_before_backward(loss)
        return loss

    def optimizer(self, model: Any) -> Any:
        with self.attached(model):
            self.set_up(model)
            model.on_fit_start()
            optimizers, schedules = _optimizers_and_schedules(model.configure_optimizers())
        if len(optimizers) != 1 or len(schedules) > 1:
            raise ModelHealthError(
                f"{_name(model)}.configure_optimizers returns {len(optimizers)} optimizers and "
                f"{len(schedules)} schedulers, and a run drives one of each. {_USE_TRAIN}"
            )
        self._trainer.optimizers = optimizers
        self._scheduler = _scheduler_of(schedules[0]) if schedules else None
        if _defines(model, self._base, "lr_scheduler_step") and self._scheduler is not None:
            self._scheduler = _OwnSchedule(self._scheduler, partial(self._schedule, model))
        optimizers[0].register_step_pre_hook(lambda one, *_: self._before_step(model, one))
        optimizers[0].register_step_post_hook(lambda one, *_: self._after_step(model, one))
        with self.attached(model):
            model.on_train_start()
            model.on_train_epoch_start()
        return optimizers[0]

    def scheduler(self, optimizer: Any) -> Any:
        """The scheduler that came with the optimizer, if one did."""
        return self._scheduler

    def _schedule(self, model: Any, scheduler: Any) -> None:
        with self.attached(model):
            model.lr_scheduler_step(scheduler, None)

    def _before_step(self, model: Any, optimizer: Any) -> None:
        trainer = self._trainer
        with self.attached(model):
            model.on_after_backward()
            model.on_before_optimizer_step(optimizer)
            if _defines(model, self._base, "configure_gradient_clipping"):
                model.configure_gradient_clipping(
                    optimizer,
                    gradient_clip_val=trainer.gradient_clip_val,
                    gradient_clip_algorithm=trainer.gradient_clip_algorithm,
                )

    def _after_step(self, model: Any, optimizer: Any) -> None:
        self._trainer.global_step += 1
        with self.attached(model):
            model.on_train_batch_end(*self._last, self._trainer.global_step - 1)
            model.on_before_zero_grad(optimizer)
        self._last = None, None


class _OwnSchedule(HeldSchedule):
    """A schedule that the module's `lr_scheduler_step` moves."""

    def __init__(self, scheduler: Any, step: Callable[[Any], None]) -> None:
        super().__init__(scheduler)
        self._step = step

    def step(self) -> None:
        if not isinstance(self.scheduler, HeldSchedule):
            self._step(self.scheduler)


def _clip_gradients(
    optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
) -> None:
    if gradient_clip_val:
        kind: float | str = "value" if gradient_clip_algorithm == "value" else 2
        weights = [one for group in optimizer.param_groups for one in group["params"]]
        Clipping(gradient_clip_val, kind)(weights)


def _optimizers_and_schedules(configured: Any) -> tuple[list[Any], list[Any]]:
    """Flatten any of the shapes that `configure_optimizers` may return."""
    if configured is None:
        return [], []
    if isinstance(configured, Mapping):
        schedule = configured.get("lr_scheduler")
        return [configured["optimizer"]], [] if schedule is None else [schedule]
    if not isinstance(configured, list | tuple):
        return [configured], []
    if len(configured) == 2 and isinstance(configured[0], list | tuple):
        optimizers, schedules = configured
        is_list = isinstance(schedules, list | tuple)
        return list(optimizers), list(schedules) if is_list else [schedules]
    parts = [_optimizers_and_schedules(one) for one in configured]
    return [one for part in parts for one in part[0]], [one for part in parts for one in part[1]]


def _scheduler_of(schedule: Any) -> Any:
    """Lightning steps a scheduler once an epoch unless it is told otherwise."""
    config = schedule if isinstance(schedule, Mapping) else {"scheduler": schedule}
    each_step = config.get("interval") == "step" and config.get("frequency", 1) == 1
    needs_metric = "metrics" in parameters_of(config["scheduler"].step)
    return (
        config["scheduler"] if each_step and not needs_metric else HeldSchedule(config["scheduler"])
    )


def _lightning_base(model: object) -> type | None:
    packages = ("lightning.pytorch", "pytorch_lightning")
    return base_named(model, *(f"{one}.core.module.LightningModule" for one in packages))


def _defines(model: object, base: type, method: str) -> bool:
    return getattr(type(model), method, None) is not getattr(base, method, None)


def _name(model: object) -> str:
    return type(model).__name__


def _ignore(*args: Any, **kwargs: Any) -> None:
    """Logging and printing need a Trainer, and do not affect training."""
