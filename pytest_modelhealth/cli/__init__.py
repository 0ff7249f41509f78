"""The `modelhealth` command. Exit status: 0 healthy, 1 findings, 2 bad usage or input.

A command is a module here with `HELP`, `add_arguments(parser)` and `run(arguments) -> int`. It
imports what it needs inside `run`, so that `--help` loads no framework.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.redaction import redact
from pytest_modelhealth.report.text import Style

_COMMANDS = [
    "init",
    "debug",
    "run",
    "check",
    "diff",
]


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except ModelHealthError as error:
        print(
            Style.of(sys.stderr).plain(f"modelhealth: error: {redact(str(error))}"), file=sys.stderr
        )
        return 2
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="modelhealth",
        description="Catch neural network bugs in three training steps.",
        epilog="Exit status: 0 healthy, 1 findings, 2 bad usage or input.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
