"""How BasicTS's runners call a model and its loss, with synthetic series in place of a data set."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from pytest_modelhealth.spec import synthetic
from pytest_modelhealth.spec.config.arguments import parameters_of

_BATCH = 4
# For a model whose config does not say, because it takes any.
_SERIES, _LENGTH, _TIMESTAMPS = 7, 12, 4
_SERIES_KEYS = ("num_features", "num_nodes", "node_num", "enc_in", "num_of_vertices", "n_vertex")


def old_batch(tree: Mapping[str, Any]) -> dict[str, Any]:
    """0.x: every argument by keyword, shaped [batch, length, nodes, channels]."""
    model, param = tree["MODEL"], tree["MODEL"].get("PARAM", {})
    places = (
        param,
        tree.get("DATASET", {}).get("PARAM", {}),
        {key.removeprefix("DATASET_").lower(): value for key, value in tree.items()},
    )
    past = _size(places, ("input_len", "seq_len"), _LENGTH)
    future = _size(places, ("output_len", "pred_len", "horizon"), _LENGTH)
    nodes = _size(places, _SERIES_KEYS, _SERIES)
    channels = len(model.get("FORWARD_FEATURES") or range(_size(places, ("input_dim",), 1)))
    # Each channel but the first is a time in 0 to 1, which models turn into an index.
    inputs = {
        "history_data": synthetic.uniform(_BATCH, past, nodes, channels),
        "future_data": synthetic.uniform(_BATCH, future, nodes, channels),
        "batch_seen": 0,
        "epoch": 1,
        "train": True,
    }
    targets = synthetic.uniform(_BATCH, future, nodes, len(model.get("TARGET_FEATURES") or [0]))
    return {"inputs": inputs, "targets": targets}


def new_batch(tree: Mapping[str, Any]) -> dict[str, Any]:
    """1.x: the arguments that the signature names, shaped [batch, length, features]."""
    config = tree["model_config"] if isinstance(tree["model_config"], Mapping) else {}
    places = (config, tree.get("dataset_params") or {})
    past, future = _size(places, ("input_len",), _LENGTH), _size(places, ("output_len",), _LENGTH)
    features = _size(places, _SERIES_KEYS, _SERIES)
    stamps = len(config.get("timestamp_sizes") or ())
    stamps = stamps or _size(places, ("num_timestamps",), _TIMESTAMPS)
    targets = synthetic.series(_BATCH, future, features)
    if config.get("num_classes"):
        targets = synthetic.labels(_BATCH, classes=config["num_classes"])
    offered = {
        "targets": targets,
        "inputs_timestamps": synthetic.uniform(_BATCH, past, stamps),
        "targets_timestamps": synthetic.uniform(_BATCH, future, stamps),
        "targets_mask": synthetic.uniform(_BATCH, future, features, low=1, high=1),
        "step": 1,
        "epoch": 1,
        "train": True,
    }
    named = parameters_of(getattr(tree["model"], "forward", tree["model"]))
    inputs = {key: value for key, value in offered.items() if key in named}
    return {
        "inputs": {"inputs": synthetic.series(_BATCH, past, features), **inputs},
        "targets": targets,
    }


def told_its_mode(model: Any) -> Any:
    """Keep the model's `train` argument in step with its mode, as the runner does."""
    if "train" in parameters_of(getattr(model, "forward", model)):
        model.register_forward_pre_hook(_pass_mode, with_kwargs=True)
    return model


def _pass_mode(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {**kwargs, "train": model.training} if "train" in kwargs else kwargs


@dataclass(frozen=True)
class Loss:
    """A BasicTS loss, which takes what it names out of the model's result."""

    function: Callable[..., Any]
    constants: Mapping[str, Any]
    auxiliary: Any = None  # the AddAuxiliaryLoss callback, which may put a loss in the result

    def __call__(self, output: Any, targets: Any) -> Any:
        result = dict(output) if isinstance(output, Mapping) else {"prediction": output}
        if self.auxiliary is not None:
            runner = SimpleNamespace(
                loss=self.function, _metric_forward=lambda _, given: self._computed(given, targets)
            )
            self.auxiliary.on_compute_loss(runner, forward_return=result)
        return self._computed(result, targets)

    def _computed(self, result: Mapping[str, Any], targets: Any) -> Any:
        if "loss" in result:
            return result["loss"]
        offered = {**self.constants, "target": targets, "targets": targets, **result}
        names = list(parameters_of(getattr(self.function, "forward", self.function)))
        keywords = {name: offered[name] for name in names if name in offered}
        if "prediction" in keywords and keywords.keys() >= set(names[:2]):
            return self.function(**keywords)
        later = {name: value for name, value in keywords.items() if name in names[2:]}
        return self.function(result["prediction"], targets, **later)


def _size(places: tuple[Mapping[str, Any], ...], keys: tuple[str, ...], default: int) -> int:
    sizes = (place.get(key) for place in places for key in keys)
    return next((size for size in sizes if type(size) is int), default)
