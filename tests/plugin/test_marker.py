import inspect

import pytest

from pytest_modelhealth import model_health
from pytest_modelhealth.plugin.marker import MarkOptions
from pytest_modelhealth.spec.options import NAMES
from tests.support.project import run

STEPS_AND_SEED = """
        def ran(health):
            return len(health.loss.steps), health._record.header.run.seed
"""


def test_the_signature_is_keyword_only_and_types_every_option():
    assert tuple(MarkOptions.__annotations__) == NAMES
    kinds = {one.kind for one in inspect.signature(model_health).parameters.values()}
    assert kinds == {inspect.Parameter.VAR_KEYWORD}


def test_positions_and_unknown_keys_are_type_errors():
    with pytest.raises(TypeError, match="keyword arguments only"):
        model_health(dict)
    with pytest.raises(TypeError, match="Did you mean 'steps'"):
        model_health(stpes=3)


def test_the_innermost_mark_wins_key_by_key(pytester):
    tests = """
        pytestmark = model_health(model=mlp, steps=1, seed=1, checks=())

        def test_module(health):
            assert ran(health) == (1, 1)

        @model_health(steps=2, seed=2)
        class Base:
            pass

        @model_health(steps=3)
        class TestSub(Base):
            def test_class(self, health):
                assert ran(health) == (3, 2)

            @model_health(steps=4, seed=4)
            @pytest.mark.parametrize("seed", [4, pytest.param(5, marks=model_health(seed=5))])
            def test_param(self, health, seed):
                assert ran(health) == (4, seed)
    """
    run(pytester, STEPS_AND_SEED + tests, "--strict-markers").assert_outcomes(passed=4)


def test_flags_beat_marks_which_beat_the_config_which_beats_ini(pytester):
    pytester.makeini(
        "[pytest]\nmodelhealth_config = m.modelhealth.toml\n"
        "modelhealth_steps = 1\nmodelhealth_seed = 7"
    )
    pytester.makefile(".modelhealth.toml", m='steps = 2\n[model]\n_target_ = "nets.mlp"')
    tests = """
        def test_unmarked(health):
            assert isinstance(health, Health)
            print("unmarked", ran(health))

        @model_health(steps=4, seed=1)
        def test_marked(health):
            print("marked", ran(health))
    """
    result = run(pytester, STEPS_AND_SEED + tests, "-s")
    result.stdout.fnmatch_lines(["*unmarked (2, 7)", "*.marked (4, 1)"])
    result = pytester.runpytest("-s", "--modelhealth-seed=0", "--modelhealth-steps=5")
    result.stdout.fnmatch_lines(["*unmarked (5, 0)", "*.marked (5, 0)"])


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="[tool.pytest] came with pytest 9")
def test_a_native_toml_number_is_accepted(pytester):
    pytester.makepyprojecttoml("[tool.pytest]\nmodelhealth_steps = 2\nmodelhealth_seed = 0")
    tests = """
        @model_health(model=mlp)
        def test_it(health):
            assert ran(health) == (2, 0)
    """
    run(pytester, STEPS_AND_SEED + tests).assert_outcomes(passed=1)


def test_waivers_accumulate(pytester):
    tests = """
        pytestmark = model_health(model=Cut, allow=[Allow("no-gradient", "first", reason="probe")])

        @model_health(allow=[Allow("nonfinite", reason="not needed")])
        def test_it(): ...
    """
    run(pytester, tests).assert_outcomes(passed=1)


def test_a_parametrised_fixture_multiplies_marked_tests_only(pytester):
    tests = """
        @pytest.fixture(params=[mlp, Cut])
        def modelhealth_model(request):
            return request.param

        @model_health()
        def test_no_body(): ...

        @pytest.mark.parametrize("n", [pytest.param(1, marks=model_health())])
        def test_param(n): ...

        class Shared:
            def test_method(self): ...

        @model_health()
        class TestMarked(Shared): ...

        class TestPlain(Shared): ...

        def test_plain(): ...
    """
    run(pytester, tests).assert_outcomes(passed=5, failed=3)
    pytester.runpytest("-m", "not model_health").assert_outcomes(passed=2, deselected=6)


def test_fixtures_give_what_the_mark_does_not(pytester):
    tests = """
        @pytest.fixture
        def modelhealth_inputs():
            return torch.randn(5, 8)

        @pytest.fixture
        def modelhealth_targets():
            return torch.tensor([0, 1, 2, 3, 0])

        def loss(output, targets):
            assert targets.tolist() == [0, 1, 2, 3, 0]
            return torch.nn.functional.cross_entropy(output, targets)

        @pytest.fixture(params=[pytest.param(1, marks=model_health(model=mlp, loss=loss))])
        def marked_late():
            pass

        def test_late_mark(marked_late): ...

        @model_health(model=mlp, inputs=synthetic.normal(6, 8), targets=synthetic.normal(6, 4))
        def test_mark_first(health):
            assert health.prediction.shape == (6, 4)
    """
    result = run(pytester, tests, "--modelhealth")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["2 models examined*"])


def test_a_users_own_health_fixture_is_left_alone(pytester):
    tests = """
        @pytest.fixture
        def health():
            return "200 OK"

        def test_server(health):
            assert health == "200 OK"
    """
    run(pytester, tests).assert_outcomes(passed=1)
