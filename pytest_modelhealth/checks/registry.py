"""The built-in checks, and the one place that runs them. It loads without pytest or pluggy."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pkgutil import walk_packages

from pytest_modelhealth.checks import CHECK_KINDS, kinds
from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence, skip
from pytest_modelhealth.dump.facts import was_measured
from pytest_modelhealth.dump.finding import Finding


@cache
def all_checks() -> tuple[Check, ...]:
    """Root causes first."""
    modules = [
        import_module(one.name) for one in walk_packages(kinds.__path__, f"{kinds.__name__}.")
    ]
    checks = [
        cls()
        for module in modules
        for cls in vars(module).values()
        if isinstance(cls, type) and issubclass(cls, Check) and cls.__module__ == module.__name__
    ]
    return tuple(sorted(checks, key=lambda check: (check.order, type(check).__name__)))


def run_checks(run: Evidence) -> Iterator[Finding]:
    """The findings, notes and skips of the kinds that the run asked for."""
    others = run.header.skipped.items()  # such as layers that the batch does not feed
    yield from (skip(kind, reason) for kind, reason in others if kind not in CHECK_KINDS)
    wanted = CHECK_KINDS if run.info.checks is None else run.info.checks
    for check in (one for one in all_checks() if one.kind in wanted):
        unseen = run.header.skipped.get(check.kind)
        missing = [fact for fact in check.needs if not was_measured(run.header, fact)]
        if reason := check.why_not(run):
            yield skip(check.kind, reason)
            continue
        if unseen or missing:
            yield skip(check.kind, unseen or f"the run did not measure {missing[0].about}")
        # A probe that gave up halfway still stands by what it saw until then.
        if all(run.facts(fact) for fact in missing):
            yield from check.judge(run)
