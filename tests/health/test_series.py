import math
import operator

import numpy as np
import pytest
import torch

from pytest_modelhealth import ModelHealthError
from tests.support.handmade import with_gradients

HEALTH = with_gradients({"a": [1, 2], "b": [4, 8], "c": [2, 2], "nan": [1, math.nan]})
SERIES = HEALTH.grad_norm(["a", "b"])


def test_a_chain_checks_both_ends():
    assert 0.5 < SERIES < 9
    with pytest.raises(AssertionError, match="grad_norm > 1 fails for 1 of 2 layers; worst: a"):
        assert 1 < SERIES < 9
    with pytest.raises(AssertionError, match=r"grad_norm < 3 .* b, 8.0e\+00 at step 1"):
        assert 0.5 < SERIES < 3


def test_not_cannot_pass_by_accident():
    with pytest.raises(AssertionError, match="grad_norm > 5 fails"):
        assert not SERIES > 5


@pytest.mark.parametrize(
    ("relation", "limit"), [("lt", 2), ("le", 2), ("gt", 0), ("ge", 0), ("eq", 1), ("ne", 0)]
)
def test_nan_fails_every_comparison(relation, limit):
    assert getattr(operator, relation)(HEALTH.grad_norm("nan", step=0), limit)
    with pytest.raises(AssertionError, match="nan at step 1"):
        assert getattr(operator, relation)(HEALTH.grad_norm("nan"), limit)


def test_not_equal_must_hold_in_every_cell():
    with pytest.raises(AssertionError, match="grad_norm != 2 fails"):
        assert SERIES != 2


@pytest.mark.parametrize("limit", [np.float32(0.5), torch.tensor(0.5), np.array([0.5, 1.5])])
def test_limits_from_numpy_and_torch_work_on_either_side(limit):
    assert limit < SERIES
    with pytest.raises(AssertionError, match="fails for 2 of 2"):
        assert limit > SERIES


def test_approx():
    assert HEALTH.grad_norm("c") == pytest.approx(2.01, rel=0.1)
    with pytest.raises(AssertionError, match="fails for 1 of 1"):
        assert HEALTH.grad_norm("a") == pytest.approx(2.01, rel=0.1)


def test_reductions_and_values():
    assert (SERIES.min(), SERIES.max(), SERIES.spread()) == (1, 8, 8)
    assert type(SERIES.spread()) is float
    assert math.isnan(HEALTH.grad_norm().max())
    assert with_gradients({"a": [0, 1]}).grad_norm().spread() == math.inf
    assert SERIES["b"].tolist() == [4, 8]
    assert float(HEALTH.grad_norm("b", step=1)) == 8
    SERIES.to_numpy()[:] = 0
    assert np.asarray(SERIES).tolist() == [[1, 2], [4, 8]]


def test_division_aligns_by_label_or_broadcasts():
    assert SERIES / HEALTH.grad_norm(["b", "a"]) == 1
    assert (SERIES / HEALTH.grad_norm("a")).to_numpy().tolist() == [[1, 1], [4, 4]]
    assert (HEALTH.grad_norm("a") / SERIES)["b"].tolist() == [0.25, 0.25]
    assert HEALTH.grad_norm(["a", "b"], 1) / HEALTH.grad_norm(["a", "b"], 0) == 2
    assert (8 / SERIES / 2)["a"].tolist() == [4, 2]
    assert HEALTH.grad_norm("b") > 3 * abs(HEALTH.grad_norm("a"))


def test_a_ratio_names_both_layers():
    with pytest.raises(AssertionError, match=r"grad_norm / grad_norm of b > 1 fails .* worst: a"):
        assert HEALTH.grad_norm("a") / HEALTH.grad_norm("b") > 1


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (bool, "neither true nor false"),
        (list, "two axes"),
        (lambda series: 0 not in series, "assert grad_norm != 0"),
        (lambda series: pytest.approx(0) not in series, "names none"),
        (lambda series: (series * -1).spread(), "negative"),
        (lambda _: HEALTH.grad_norm("a")[2:], "no measured step"),
        (float, "4 values"),
        (lambda series: series["aa"], "Did you mean 'a'"),
        (lambda series: series < "1", "not with '1'"),
        (lambda series: series < None, "not with None"),
        (lambda series: series < [1, 2, 3], "each of its 2 steps"),
        (lambda series: series / HEALTH.grad_norm(["a", "c"]), "only one has b, c"),
    ],
)
def test_misuse_is_an_error(misuse, message):
    with pytest.raises(ModelHealthError, match=message):
        misuse(SERIES)


@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_approx_of_one_number_a_step(kind):
    assert HEALTH.grad_norm("b") == pytest.approx(kind([4.1, 7.9]), rel=0.1)
    assert HEALTH.grad_norm("b") != pytest.approx(kind([8, 4]), rel=0.1)
    with pytest.raises(AssertionError, match="fails for 1 of 2 layers; worst: a"):
        assert operator.eq(SERIES, pytest.approx(kind([4.1, 7.9]), rel=0.1))


def test_a_single_row_is_a_sequence_of_its_steps():
    row = HEALTH.grad_norm("b")
    assert (list(row), len(row), max(row)) == ([4, 8], 2, 8)
    assert list(reversed(row)) == [8, 4]


@pytest.mark.parametrize("reduce", [max, min, all, lambda row: any(x > 9 for x in row)])
def test_python_s_own_reductions_do_not_pass_over_nan(reduce):
    row = HEALTH.grad_norm("nan")
    assert [math.isnan(value) for value in row] == [False, True]
    with pytest.raises(AssertionError, match="holds NaN"):
        reduce(row)


@pytest.mark.parametrize(
    "claim",
    [
        lambda: operator.ne(SERIES > 5, False),
        lambda: np.all(SERIES > 5),
        lambda: not np.any(SERIES > 5),
    ],
)
def test_no_wrapping_turns_a_failure_into_a_pass(claim):
    with pytest.raises(AssertionError, match="fails for"):
        claim()
