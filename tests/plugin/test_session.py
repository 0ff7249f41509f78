import json

import pytest
import torch

from pytest_modelhealth import DumpAnalyzer
from pytest_modelhealth.files import file_name_of
from tests.support.project import IMPORTS, MODELS, run, section, write

HEALTHY = "@model_health(model=mlp)\ndef test_it(): ..."
ON_CUDA = '@model_health(model=mlp, steps=3, seed=0, device="cuda")\ndef test_it(health): ...'
without_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


def test_a_run_with_no_model_loads_next_to_nothing(pytester):
    pytester.makepyfile(
        """
        import sys

        def test_it():
            heavy = {"torch", "numpy", "pytest_modelhealth.spec", "pytest_modelhealth.dump"}
            assert not heavy & set(sys.modules)
        """
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["modelhealth: statistics by *"])
    result.stdout.no_fnmatch_line("*modelhealth summary*")


def test_the_gate_fails_when_no_model_was_examined(pytester):
    result = run(pytester, "def test_plain(): ...", "--modelhealth")
    result.assert_outcomes(passed=1)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*no model was examined*"])
    assert pytester.runpytest("--modelhealth", "--collect-only").ret == pytest.ExitCode.OK


def test_config_files_are_tests_under_the_flag_or_when_named(pytester):
    write(pytester, "")
    (pytester.path / "a.modelhealth.toml").write_text('[model]\n_target_ = "nets.mlp"')
    (pytester.path / "b é.ModelHealth.YML").write_text("model: {_target_: nets.Cut}")
    (pytester.path / "c.modelhealth.json").write_text(json.dumps({"_target_": "nets.mlp"}))
    (pytester.path / "other.toml").write_text("not a config")
    pytester.runpytest().assert_outcomes()
    pytester.runpytest("a.modelhealth.toml").assert_outcomes(passed=1)
    result = pytester.runpytest("--modelhealth", "-m", "model_health")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["E   Reproduce: pytest 'b é.ModelHealth.YML::model_health' *"])


def test_xdist_gives_the_same_summary_even_in_ascii(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    tests = """
        @pytest.mark.parametrize("modelhealth_model", [mlp, Cut])
        @model_health()
        def test_it(health):
            assert health.grad_norm() > 1e-6
    """
    alone = run(pytester, tests, "--modelhealth")
    spread = pytester.runpytest_subprocess("--modelhealth", "-n", "2")
    spread.assert_outcomes(passed=1, failed=1)
    summary = section(alone, "modelhealth summary")
    assert section(spread, "modelhealth summary") == summary
    assert summary[-1] == "2 models examined: 1 with no finding, 1 with findings."
    spread.stdout.fnmatch_lines(["E *last *|#*"])


@without_cuda
def test_a_missing_device_is_said_skipped_or_failed(pytester):
    result = run(pytester, ON_CUDA)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["cuda is missing: 1 test ran on the CPU*"])
    pytester.makeini("[pytest]\nmodelhealth_missing_device = skip")
    pytester.runpytest("-rs").stdout.fnmatch_lines(["SKIPPED *test_it.py:*cuda*"])
    pytester.runpytest("--modelhealth-missing-device=fail").assert_outcomes(failed=1)
    pytester.runpytest("--modelhealth-device=cpu").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--modelhealth-steps=0", "--modelhealth-steps: *1 or more*"),
        ("--modelhealth-device=GPU 1", "--modelhealth-device: *'cuda:1'*"),
        ("-omodelhealth_seed=-1", "modelhealth_seed: *"),
        ("-omodelhealth_missing_device=x", "must be cpu, skip or fail*"),
        ("--modelhealth-dump=nets.py", "needs a folder*"),
    ],
)
def test_a_bad_flag_is_a_usage_error(pytester, argument, message):
    result = run(pytester, HEALTHY, argument)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: *{message}"])


def test_each_test_gets_its_own_dump_and_events(pytester):
    pytest.importorskip("tensorboard")
    tests = """
        @pytest.mark.parametrize("case", ["a/b", "A/b"])
        @model_health(model=mlp)
        def test_it(case): ...
    """
    result = run(pytester, tests, "--modelhealth-dump=dumps", "--modelhealth-tensorboard=events")
    result.assert_outcomes(passed=2)
    for case in ("a/b", "A/b"):
        name = file_name_of(f"test_it.py::test_it[{case}]")
        assert list(DumpAnalyzer(pytester.path / "dumps" / name).get_iterations()) == [0, 1, 2]
        assert any((pytester.path / "events" / name).rglob("events.out.tfevents*"))


def test_a_conftest_check_applies_to_its_own_folder(pytester):
    write(pytester, HEALTHY)
    strict = pytester.mkdir("strict")
    (strict / "test_strict.py").write_text((pytester.path / "test_it.py").read_text())
    (strict / "conftest.py").write_text(
        "from pytest_modelhealth import Finding\n"
        "def pytest_modelhealth_check(dump):\n"
        "    return [Finding('exploding', '0', message='house rule')]"
    )
    result = pytester.runpytest("-o", "pythonpath=.", "-c", str(pytester.makeini("[pytest]")))
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["FAILED strict/test_strict.py::test_it*"])


def test_no_model_outlives_its_test(pytester):
    tests = """
        import gc, weakref

        alive = weakref.WeakSet()

        def tracked(kind):
            model = kind()
            alive.add(model)
            return model

        @pytest.mark.parametrize(
            "modelhealth_model", [lambda k=k: tracked(k) for k in [Cut, Raises, mlp, mlp]]
        )
        @model_health()
        def test_it(health):
            assert health.prediction is not None and alive

        def test_afterwards():
            gc.collect()
            gc.collect()  # what a finalizer let go of
            assert not alive
    """
    write(pytester, tests)
    # In this process, pytester would itself keep the arguments of every hook.
    pytester.runpytest_subprocess().assert_outcomes(passed=3, failed=2)


def test_a_user_can_drive_the_plugin_through_pytester_twice(pytester):
    pytester.makepyfile(
        f"""
        import pytest, torch, torch._dynamo

        @pytest.mark.parametrize("attempt", [1, 2])
        def test_inner(pytester, attempt):
            pytester.makepyfile(nets={MODELS!r}, test_it={IMPORTS + HEALTHY!r})
            pytester.runpytest().assert_outcomes(passed=1, warnings=0)
        """
    )
    pytester.runpytest_subprocess("-p", "pytester").assert_outcomes(passed=2)
