"""The marker's options as command-line flags, with their values spelled as in the marker."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import Any

from pytest_modelhealth.spec.expressions import EXAMPLES, value_of

_FLAGS = {
    "overrides": ("KEY=VALUE", "change a key of the config; may repeat"),
    "user_dir": ("DIR", "a folder to import your code from"),
    "component": ("NAME", "which model of the config or run is meant"),
    "inputs": ("RECIPE", f"the batch, such as '{EXAMPLES['inputs']}'"),
    "targets": ("RECIPE", f"such as '{EXAMPLES['targets']}'"),
    "loss": ("FUNCTION", "the dotted name of loss(output, targets)"),
    "compute_loss": ("FUNCTION", "the dotted name of compute_loss(model, inputs, targets)"),
    "output": ("KEY", "the prediction: a key, an index or a module path"),
    "optimizer": ("CONFIG", "such as '{_target_: torch.optim.SGD, lr: 0.1}'"),
    "scheduler": ("CONFIG", "such as '{_target_: torch.optim.lr_scheduler.LinearLR}'"),
    "clip_norm": ("NORM", "clip the gradients to this global norm"),
    "accumulate": ("N", "micro-batches a step"),
    "precision": ("NAME", "bf16 or fp16 autocast"),
    "dropout": ("RATE", "the rate of every dropout layer"),
    "steps": ("N", "training steps (default: 3)"),
    "seed": ("N", "the seed of weights and synthetic data (default: 0)"),
    "device": ("NAME", "such as cpu or cuda:1"),
    "checks": ("KINDS", "the kinds of check to run, with commas between them"),
    "allow": ("WAIVER", f"such as '{EXAMPLES['allow']}'; may repeat"),
    "watch": ("RULE", f"such as '{EXAMPLES['watch']}'; may repeat"),
    "compare": ("ROUTES", f"such as '{EXAMPLES['compare']}'; may repeat"),
    "causal": ("BOOL", "check that no position reads a later one"),
    "padding_mask": ("KEY", "the input whose zeros mark padding"),
    "batch_dim": ("AXIS", "the axis of independent samples, or None"),
    "keep": ("GLOB", "keep the full values of these layers; may repeat"),
}
_REPEATING = ("overrides", "allow", "watch", "compare", "keep")


def add_options(
    parser: argparse.ArgumentParser, names: Iterable[str] = _FLAGS, **short: str
) -> None:
    """Add `--clip-norm` (also as `--clip_norm`) and so on. `short` gives further spellings."""
    group = parser.add_argument_group("options of the model_health marker")
    for name in names:
        metavar, meaning = _FLAGS[name]
        how: dict[str, Any] = {"dest": name, "metavar": metavar}
        if name in _REPEATING:
            how["action"] = "append"
        if name == "causal":
            how |= {"nargs": "?", "const": "true"}
        flags = [f"--{name.replace('_', '-')}", *([short[name]] if name in short else [])]
        group.add_argument(*flags, help=meaning, **how)
        if "_" in name:
            group.add_argument(f"--{name}", help=argparse.SUPPRESS, **how)


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that were given, ready for `run.examine.resolve`."""
    written = {name: getattr(arguments, name, None) for name in _FLAGS}
    return {name: _value(name, text) for name, text in written.items() if text is not None}


def _value(name: str, text: Any) -> Any:
    if name in ("allow", "watch", "compare"):
        return [value_of(one, name, f"--{name}") for one in text]
    if name in ("inputs", "targets"):
        return value_of(text, name, f"--{name}")
    if name in ("loss", "compute_loss"):
        return _late_function(text, f"--{name.replace('_', '-')}")
    if name in ("optimizer", "scheduler"):
        from pytest_modelhealth.spec.config.formats import parse

        return parse(text, ".yaml", f"--{name}") if "{" in text else {"_target_": text}
    if name == "checks" and text != "all":
        return [kind.strip() for kind in text.split(",") if kind.strip()]
    if name in ("output", "padding_mask") and text.isdecimal():
        return int(text)
    return None if name in ("batch_dim", "padding_mask") and text.lower() == "none" else text


def _late_function(dotted: str, flag: str) -> Any:
    """It is looked up when called, by which time `user_dir` is on the path."""
    from pytest_modelhealth.spec.config.targets import function_from

    return lambda *arguments: function_from(dotted, flag)(*arguments)
