"""The private names of pytest that the plugin needs. Each assumption has a test.

One more, `_must_rewrite`, is in the package's `__init__.py`, which must run before any import.
"""

from __future__ import annotations

from types import TracebackType

import pytest

# There is no public way to build a failure that --tb, --junitxml and xdist all understand.
from _pytest._code.code import ExceptionChainRepr, ReprEntry, ReprFileLocation, ReprTraceback
from _pytest.terminal import TerminalReporter  # public from pytest 8.4 on

__all__ = [
    "ExceptionChainRepr",
    "ReprEntry",
    "ReprFileLocation",
    "ReprTraceback",
    "TerminalReporter",
    "links_of",
    "skip_at_test",
]


def links_of(excinfo: pytest.ExceptionInfo[BaseException]) -> list[TracebackType]:
    """The links of the traceback, as far as pytest has not cut it."""
    return [entry._rawentry for entry in excinfo.traceback]


def skip_at_test(reason: str) -> BaseException:
    """A skip that is reported at the test's line, and not at ours."""
    return pytest.skip.Exception(reason, _use_item_location=True)
