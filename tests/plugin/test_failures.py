from xml.etree import ElementTree

import pytest

from tests.support.project import run, section


def failure_of(result):
    result.assert_outcomes(failed=1)
    return "\n".join(section(result, "FAILURES"))


def test_a_finding_fails_a_test_with_no_body(pytester):
    result = run(pytester, "@model_health(model=Cut, seed=4)\ndef test_it(): ...", "--junitxml=j")
    assert "pytest_modelhealth" not in failure_of(result)
    result.stdout.fnmatch_lines(
        [
            "E   no-gradient in first*",
            'E     If intended: Allow("no-gradient", "first", reason="...")',
            "E   Inferred inputs:*",
            "E   Reproduce: pytest test_it.py::test_it --modelhealth-seed=4",
            "FAILED test_it.py::test_it - no-gradient in first*",
        ]
    )
    failure = ElementTree.parse(pytester.path / "j").find(".//failure")
    assert failure.get("message").startswith("no-gradient in first")


@pytest.mark.parametrize(
    ("body", "own"),
    [
        ("assert 1e-4 < health.grad_norm() < 10", "grad_norm > 1e-04 fails for 1 of 2 layers"),
        ("assert health.loss.max() < 0", "assert"),
        ("health.assert_healthy()", "AssertionError"),
        ("health.grad_norm('frist')", "Did you mean 'first'"),
    ],
)
def test_the_bodys_failure_and_the_findings_both_show_once(pytester, body, own):
    text = failure_of(run(pytester, f"@model_health(model=Cut)\ndef test_it(health): {body}"))
    assert own in text and body in text
    assert text.count("If intended") == text.count("Reproduce:") == 1
    assert "pytest_modelhealth/" not in text


def test_an_error_in_the_model_keeps_the_users_traceback(pytester):
    tests = "@model_health(model=Raises, inputs=synthetic.normal(4, 8))\ndef test_it(health): ..."
    text = failure_of(run(pytester, tests))
    assert '>       raise RuntimeError("my model broke")' in text
    assert "Reproduce:" in text and "pytest_modelhealth/" not in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("model=mlp, steps=0", "steps must be a whole number"),
        ("model='absent.yaml'", "absent.yaml"),
        ("", "modelhealth_config"),
    ],
)
def test_bad_input_is_one_message(pytester, options, message):
    text = failure_of(run(pytester, f"@model_health({options})\ndef test_it(health): ..."))
    assert message in text and "pytest_modelhealth" not in text and "\n>" not in text


@pytest.mark.parametrize(
    ("mark", "message"),
    [
        ("model_health", "keyword arguments only"),
        ("model_health(stpes=1)", "Did you mean 'steps'"),
        ("model_health(allow=Allow('nan', reason='x'))", "unknown kind 'nan'"),
    ],
)
def test_a_bad_mark_points_at_its_own_line(pytester, mark, message):
    result = run(pytester, f"@{mark}\ndef test_it(): ...")
    result.stdout.fnmatch_lines([f">   @{mark}", f"E   *{message}*", "test_it.py:5: *"])
    result.stdout.no_fnmatch_line("*pytest_modelhealth/*")


def test_a_finding_is_an_assertion_error_for_xfail(pytester):
    tests = """
        @pytest.mark.xfail(raises=AssertionError, strict=True)
        @model_health(model=Cut)
        def test_it(): ...
    """
    run(pytester, tests).assert_outcomes(xfailed=1)


def test_a_unittest_case_can_be_marked(pytester):
    tests = """
        import unittest

        @model_health(model=Cut)
        class Case(unittest.TestCase):
            def test_it(self): ...
    """
    assert "no-gradient in first" in failure_of(run(pytester, tests))


def test_the_users_error_behind_one_of_ours_keeps_its_traceback(pytester):
    tests = """
        def loss(output, targets):
            raise KeyError("my loss broke")

        @model_health(model=mlp, loss=loss)
        def test_it(): ...
    """
    text = failure_of(run(pytester, tests))
    assert '>       raise KeyError("my loss broke")' in text and "pytest_modelhealth/" not in text
