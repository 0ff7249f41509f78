"""What the plugin assumes of pytest's private names. `_must_rewrite` is in test_bytecode.py."""

import pytest

from pytest_modelhealth.plugin import private
from pytest_modelhealth.plugin.failures import message_only


def test_the_links_of_a_traceback_follow_its_cuts():
    with pytest.raises(ZeroDivisionError) as excinfo:
        (lambda: 1 / 0)()
    assert private.links_of(excinfo) == [excinfo.tb, excinfo.tb.tb_next]
    excinfo.traceback = excinfo.traceback[1:]
    assert private.links_of(excinfo) == [excinfo.tb.tb_next]


def test_a_failure_built_by_hand_prints_and_travels_between_workers(request):
    longrepr = message_only(ValueError("said"), request.node)
    report = pytest.TestReport("id", request.node.location, {}, "failed", longrepr, "call")
    hook, config = request.config.hook, request.config
    data = hook.pytest_report_to_serializable(config=config, report=report)
    copy = hook.pytest_report_from_serializable(config=config, data=data)
    assert "E   said" in copy.longreprtext and copy.longrepr.reprcrash.message == "said"


def test_a_skip_is_reported_at_the_test(pytester):
    pytester.makeconftest(
        """
        from pytest_modelhealth.plugin.private import skip_at_test

        def pytest_runtest_call(): raise skip_at_test("why")
        """
    )
    pytester.makepyfile(test_it="def test_it(): ...")
    pytester.runpytest("-rs").stdout.fnmatch_lines(["SKIPPED * test_it.py:1: why"])
