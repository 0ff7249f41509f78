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
        pytest.param(
            "model_health",
            "keyword arguments only",
            marks=pytest.mark.skipif("sys.version_info < (3, 11)", reason="3.10 blames the def"),
        ),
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


def test_an_error_while_the_model_is_built_shows_none_of_our_frames(pytester):
    tests = """
        import torch

        @model_health(model=lambda: torch.nn.Embedding(4, 2.5))
        def test_it(): ...
    """
    text = failure_of(run(pytester, tests))
    assert "TypeError" in text and "pytest_modelhealth/" not in text


def test_inputs_that_cannot_be_inferred_show_where_the_model_refused_them(pytester):
    tests = """
        import torch

        class Picky(torch.nn.Linear):
            def forward(self, x):
                raise KeyError("not these inputs")

        @model_health(model=lambda: Picky(4, 2))
        def test_it(): ...
    """
    text = failure_of(run(pytester, tests))
    assert '>       raise KeyError("not these inputs")' in text
    assert "Pass inputs=" in text and "pytest_modelhealth/" not in text


@pytest.mark.parametrize("name", ["loss", "compute_loss", "optimizer", "scheduler"])
def test_a_function_with_the_wrong_signature_is_one_message(pytester, name):
    tests = f"@model_health(model=mlp, {name}=lambda: 0)\ndef test_it(): ..."
    text = failure_of(run(pytester, tests))
    assert f"{name} is called as {name}(" in text and "pytest_modelhealth" not in text


def test_a_decorator_may_supply_a_factorys_arguments(pytester):
    tests = """
        import functools

        def build(width): ...

        @model_health(model=functools.wraps(build)(lambda: mlp()))
        def test_it(): ...
    """
    run(pytester, tests).assert_outcomes(passed=1)


def test_the_table_of_hits_is_not_cut_short(pytester, monkeypatch):
    monkeypatch.delenv("CI", raising=False)  # where pytest cuts nothing anyway
    tests = """
        from pytest_modelhealth import TensorTooLargeWatchpoint, examine

        def test_it():
            hits = examine(mlp).dump.check_watchpoints([TensorTooLargeWatchpoint("**", max_gt=-9)])
            assert hits == [], "my own words"
    """
    text = failure_of(run(pytester, tests))
    assert text.count("> -9") == 12 and "truncated" not in text
    assert "AssertionError: my own words" in text


def test_a_promise_that_cannot_be_tested_does_not_pass_in_silence(pytester):
    result = run(pytester, "@model_health(model=mlp, causal=True)\ndef test_it(): ...")
    result.assert_outcomes(passed=1, warnings=1)
    result.stdout.fnmatch_lines(["*causal=True was not tested: *pass output=*"])
