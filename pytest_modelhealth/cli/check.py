"""`modelhealth check DUMP`."""

from __future__ import annotations

import argparse

HELP = "Print the findings of a saved dump. It needs no torch."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dump", metavar="DUMP", help="a folder from record() or --modelhealth-dump")
    parser.add_argument("--all", action="store_true", help="show every layer, finding and note")


def run(arguments: argparse.Namespace) -> int:
    from pytest_modelhealth.cli.output import print_health
    from pytest_modelhealth.dump.analyzer import DumpAnalyzer
    from pytest_modelhealth.health.health import Health
    from pytest_modelhealth.run.hooks import current_hooks
    from pytest_modelhealth.run.judging import judge

    dump = DumpAnalyzer(arguments.dump)
    return print_health(Health(dump, judge(dump, current_hooks())), complete=arguments.all)
