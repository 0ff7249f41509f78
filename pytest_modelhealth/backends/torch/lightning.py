"""A LightningModule trains by its own `training_step` and `configure_optimizers`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pytest_modelhealth.dump.names import base_named
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.hookspecs import hookimpl
from pytest_modelhealth.spec.config.arguments import parameters_of
from pytest_modelhealth.spec.config.optimizers import HeldSchedule
from pytest_modelhealth.spec.options import Options

_USE_TRAIN = "Pass train=, with the code that calls Trainer.fit, to examine it as it really trains."
# What a schedule is told of the length of training, of which a run sees the first steps.
_PLANNED_STEPS, _PLANNED_EPOCHS = 1000, 10


@hookimpl
def pytest_modelhealth_model_options(model: Any, options: Options) -> Mapping[str, Any] | None:
    base = _lightning_base(model)
    if base is None:
        return None
    fit, brought = _Fit(options), dict[str, Any]()
    if _defines(model, base, "configure_model") and next(model.parameters(), None) is None:
        with fit.attached(model):
            model.configure_model()
    if _defines(model, base, "training_step") and not (options.loss or options.compute_loss):
        if not model.automatic_optimization:
            raise ModelHealthError(f"{_name(model)} uses manual optimization. {_USE_TRAIN}")
        brought["compute_loss"] = fit.compute_loss
    if _defines(model, base, "configure_optimizers") and options.optimizer is None:
        brought |= {"optimizer": fit.optimizer, "scheduler": fit.scheduler}
    return brought


class _Trainer:
    """What a module may read of `self.trainer` when there is none."""

    logger = None
    current_epoch = global_rank = local_rank = 0
    world_size = num_devices = num_nodes = 1
    is_global_zero = training = True
    sanity_checking = validating = testing = predicting = False

    def __init__(self, options: Options) -> None:
        self.max_steps = self.estimated_stepping_batches = max(_PLANNED_STEPS, options.steps)
        self.max_epochs = _PLANNED_EPOCHS
        self.num_training_batches = self.max_steps // self.max_epochs
        self.accumulate_grad_batches = options.accumulate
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

    def __init__(self, options: Options) -> None:
        self._trainer = _Trainer(options)
        self._scheduler: Any = None
        self._batch_is_guessed = options.inputs is None and options.targets is None

    @contextmanager
    def attached(self, model: Any) -> Iterator[None]:
        stand_ins = {
            "_trainer": self._trainer,
            "log": _ignore,
            "log_dict": _ignore,
            "print": _ignore,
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

    def compute_loss(self, model: Any, inputs: Any, targets: Any) -> Any:
        batch = inputs
        if targets is not None:
            batch = (*inputs, targets) if isinstance(inputs, tuple) else (inputs, targets)
        takes_index = len(parameters_of(model.training_step)) != 1
        index = [self._trainer.global_step] if takes_index else []
        try:
            with self.attached(model):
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
        return loss

    def optimizer(self, model: Any) -> Any:
        with self.attached(model):
            optimizers, schedules = _optimizers_and_schedules(model.configure_optimizers())
        if len(optimizers) != 1 or len(schedules) > 1:
            raise ModelHealthError(
                f"{_name(model)}.configure_optimizers returns {len(optimizers)} optimizers and "
                f"{len(schedules)} schedulers, and a run drives one of each. {_USE_TRAIN}"
            )
        self._trainer.optimizers = optimizers
        self._scheduler = _scheduler_of(schedules[0]) if schedules else None
        optimizers[0].register_step_post_hook(self._count_step)
        return optimizers[0]

    def scheduler(self, optimizer: Any) -> Any:
        """The scheduler that came with the optimizer, if one did."""
        return self._scheduler

    def _count_step(self, *_: Any) -> None:
        self._trainer.global_step += 1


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
