"""`modelhealth run -- COMMAND...`."""

from __future__ import annotations

import argparse
import signal
import sys
from pathlib import Path

from pytest_modelhealth.cli.options import add_options, given_options
from pytest_modelhealth.errors import ModelHealthError

HELP = "Run your training command unchanged for a few steps, and print its layers and findings."
_OPTIONS = (
    "steps",
    "seed",
    "component",
    "user_dir",
    "checks",
    "allow",
    "watch",
    "compare",
    "causal",
    "padding_mask",
    "batch_dim",
    "output",
    "keep",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "modelhealth run [options] -- COMMAND..."
    parser.add_argument(
        "command", metavar="COMMAND", nargs=argparse.REMAINDER, help="such as: python train.py"
    )
    parser.add_argument("--dump", metavar="DIR", type=Path, help="keep the dump in this folder")
    parser.add_argument("--all", action="store_true", help="show every layer, finding and note")
    add_options(parser, _OPTIONS)


def run(arguments: argparse.Namespace) -> int:
    from pytest_modelhealth.cli.output import print_health
    from pytest_modelhealth.run.context import RunContext
    from pytest_modelhealth.run.hooks import current_hooks
    from pytest_modelhealth.run.training import run_training
    from pytest_modelhealth.spec.options import Options, validated

    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ModelHealthError(
            "There is no command to run. Try: modelhealth run -- python train.py"
        )
    options = Options(**validated({**given_options(arguments), "train": command}))
    # The command has a session of its own, so being terminated must unwind to where it is ended.
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        health = run_training(options, RunContext(current_hooks(), dump_to=arguments.dump))
    finally:
        signal.signal(signal.SIGTERM, previous)
    return print_health(health, complete=arguments.all)
