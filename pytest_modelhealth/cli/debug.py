"""`modelhealth debug CONFIG`: spaCy's `debug model` for any config, and then the findings."""

from __future__ import annotations

import argparse
import re
import sys
import traceback
from typing import TYPE_CHECKING, Any

from pytest_modelhealth.cli.options import add_options, given_options
from pytest_modelhealth.errors import ArgumentError, ModelHealthError
from pytest_modelhealth.redaction import redact

if TYPE_CHECKING:
    from pytest_modelhealth.health.health import Health

HELP = "Train the model of a config for a few steps, show its layers, and print the findings."
_DETAILS = {"dimensions": "-DIM", "parameters": "-PAR", "gradients": "-GRAD", "attributes": "-ATTR"}
_STAGES = ("before initialisation", "after initialisation", "after training", "the prediction")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a config file, or a Hugging Face folder")
    parser.add_argument(
        "words", metavar="COMPONENT|KEY=VALUE", nargs="*", help="as --component and --overrides"
    )
    shown = parser.add_argument_group("what to show")
    shown.add_argument("--layers", "-l", help="positions or globs, with commas between them")
    for name, short in _DETAILS.items():
        shown.add_argument(f"--{name}", short, action="store_true", help=f"each layer's {name}")
    for number, stage in enumerate(_STAGES):
        flags = f"--print-step{number}", f"-P{number}"
        shown.add_argument(*flags, dest="stages", action="append_const", const=number, help=stage)
    shown.add_argument("--all", action="store_true", help="every layer, finding and note")
    parser.add_argument(
        "--use-gpu", "--gpu-id", "-g", type=int, metavar="ID", help="-1 for the CPU, else cuda:ID"
    )
    parser.add_argument(
        "--break", dest="stop", action="store_true", help="stop in the debugger in the guilty layer"
    )
    parser.add_argument("--break-at", metavar="GLOB", help="stop in the debugger in this layer")
    add_options(parser, seed="-s")
    _accept_words_anywhere(parser)


def _accept_words_anywhere(parser: argparse.ArgumentParser) -> None:
    """argparse leaves over the words after a flag, and spaCy's `--dotted.key VALUE` overrides."""
    parse = parser.parse_known_args

    def parse_known_args(args: list[str], namespace: Any = None) -> tuple[Any, list[str]]:
        words, dotted, rest = iter(args), [], []
        for word in words:
            if re.match(r"--\w+\.", word):
                dotted.append(word[2:] if "=" in word else f"{word[2:]}={next(words, '')}")
            else:
                rest.append(word)
        arguments, left = parse(rest, namespace)
        arguments.words += [word for word in left if not word.startswith("-")] + dotted
        return arguments, [word for word in left if word.startswith("-")]

    vars(parser)["parse_known_args"] = parse_known_args


def run(arguments: argparse.Namespace) -> int:
    from pytest_modelhealth.cli.output import print_health

    try:
        health = _examine(arguments)
    except (ModelHealthError, BrokenPipeError):
        raise
    except Exception as error:  # the model's own: status 1 would claim that it was judged
        _print_traceback(error)
        return 2
    return print_health(health, complete=arguments.all)


def _examine(arguments: argparse.Namespace) -> Health:
    given = _given(arguments)
    from pytest_modelhealth.cli.stages import Stages
    from pytest_modelhealth.run import examine
    from pytest_modelhealth.run.context import RunContext
    from pytest_modelhealth.run.debugger import Debugger
    from pytest_modelhealth.run.hooks import current_hooks

    context = RunContext(current_hooks())
    options = examine.resolve([given], context)
    examine.warn_of_missing_device(options)
    details = [name for name in _DETAILS if getattr(arguments, name)]
    # Asking for details or layers with no stage means the one in which all of them exist.
    numbers = arguments.stages or ([2] if details or arguments.layers else [])
    stages = Stages(numbers, details, arguments.layers, options)
    context = context.followed_by(stages)
    if arguments.stop or arguments.break_at is not None:
        debugger = Debugger(options, context, arguments.break_at, print)
        health = debugger.run()
        debugger.stop(health)
    else:
        health = examine.run(options, context)
    stages.finish(health)
    return health


def _given(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {"model": arguments.config, **given_options(arguments)}
    for word in arguments.words:
        if "=" in word or word.startswith("~"):
            given.setdefault("overrides", []).append(word)
        elif given.setdefault("component", word) != word:
            raise ArgumentError(f"{word!r} is a second component. An override is KEY=VALUE.")
    if arguments.use_gpu is not None:
        if "device" in given:
            raise ArgumentError("--use-gpu and --device say the same thing. Pass one of them.")
        given["device"] = "cpu" if arguments.use_gpu < 0 else f"cuda:{arguments.use_gpu}"
    return given


def _print_traceback(error: Exception) -> None:
    report = traceback.TracebackException.from_exception(error)
    package = sys.modules["pytest_modelhealth"].__path__[0]
    report.stack[:] = [
        f for f in report.stack if not f.filename.startswith(package)
    ] or report.stack
    print(redact("".join(report.format())), end="", file=sys.stderr)
