import warnings

import pytest

from pytest_modelhealth import ModelHealthError
from pytest_modelhealth.spec.config.targets import instantiate


def undeclared(value):
    return value


def text(value: str):
    return value


def adds(value):
    return value + 1


@pytest.mark.parametrize("value", ["3", "1e-3", "1_000", "False", ["64", 32]])
def test_a_quoted_value_with_no_declared_type_stays_text_with_a_warning(value):
    with pytest.warns(UserWarning, match=r"model\.value holds '.*', which is passed as text"):
        assert instantiate({"_target_": undeclared, "value": value}, "model") == value


@pytest.mark.parametrize(
    ("arguments", "key"), [({"value": "3"}, "value"), ({"_args_": ["3"]}, "_args_.0")]
)
def test_a_target_that_refuses_it_gives_an_error_with_the_key(arguments, key):
    with pytest.raises(ModelHealthError, match=f"model.{key} holds '3'.*remove the quotes"):
        instantiate({"_target_": adds, **arguments}, "model")


@pytest.mark.parametrize(("target", "value"), [(text, "3"), (undeclared, "v3"), (undeclared, 3)])
def test_what_is_plain_gives_no_warning(target, value):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert instantiate({"_target_": target, "value": value}, "model") == value
