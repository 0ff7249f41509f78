"""pytest marks each installed plugin for assert rewriting, which sets its bytecode aside."""

import pytest

# As pytest does for a wheel. Before 9.2 it leaves an editable install unmarked.
AS_INSTALLED = """
import pytest

pytest.register_assert_rewrite("pytest_modelhealth", "pytest_modelhealth_other")
"""
LISTS_REWRITTEN = """
import sys

import pytest_modelhealth_other
from pytest_modelhealth import DumpAnalyzer, model_health

def test_it():
    ours = [name for name in sys.modules if name.startswith("pytest_modelhealth.")]
    assert {"pytest_modelhealth.plugin", "pytest_modelhealth.dump.analyzer"} < set(ours)
    assert [name for name in ours if sys.modules[name].__loader__ is __loader__] == []
    assert pytest_modelhealth_other.__loader__ is __loader__
"""


@pytest.mark.parametrize("by_name", [False, True])
def test_our_modules_are_not_compiled_anew_and_those_of_others_still_are(
    pytester, monkeypatch, by_name
):
    pytester.makepyfile(LISTS_REWRITTEN, as_installed=AS_INSTALLED, pytest_modelhealth_other="")
    plugins = ["-p", "as_installed"]
    if by_name:
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        plugins += ["-p", "pytest_modelhealth.plugin"]
    pytester.runpytest_subprocess(*plugins).assert_outcomes(passed=1)


def test_naming_the_plugin_after_importing_it_does_not_warn(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeconftest(
        "from pytest_modelhealth import model_health\n"
        "pytest_plugins = ['pytest_modelhealth.plugin']"
    )
    pytester.makepyfile("def test_it(modelhealth_model): assert modelhealth_model is None")
    pytester.runpytest_subprocess().assert_outcomes(passed=1, warnings=0)
