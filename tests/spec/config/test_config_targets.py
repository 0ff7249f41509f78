"""`_target_`, overrides, components and `user_dir`."""

import sys
import traceback
from functools import partial

import pytest
import torch
from torch import nn

from pytest_modelhealth import ModelHealthError
from pytest_modelhealth.spec.config.optimizers import optimizer_factory, scheduler_factory
from pytest_modelhealth.spec.config.targets import instantiate
from tests.support.configs import build, options_of, write

LINEAR = {"_target_": "torch.nn.Linear", "in_features": 2, "out_features": 3}
STACK = {"_target_": "torch.nn.Sequential", "_args_": [LINEAR, {"_target_": "torch.nn.ReLU"}]}


def test_each_call_of_the_factory_builds_a_fresh_model():
    factory = options_of({"model": STACK, "steps": 100_000})["model"]
    first, second = factory(), factory()
    assert [type(layer) for layer in first] == [nn.Linear, nn.ReLU]
    assert first[0] is not second[0]


def test_a_production_file_supplies_no_options():
    write("net.yaml", "steps: 100000\nmodel: {_target_: torch.nn.ReLU}")
    assert set(options_of("net.yaml")) == {"model"}


def test_a_partial_waits_for_the_rest():
    make = instantiate({"_target_": "torch.nn.Linear", "_partial_": True, "in_features": 2}, "x")
    assert make(out_features=5).weight.shape == (5, 2)


@pytest.mark.parametrize(
    "overrides",
    [
        {"model._args_.0.out_features": 7, "+model._args_.0.bias": False},
        ["model._args_[0].out_features=7.0", "++model._args_.0.bias=false"],
        ["model._args_.0={out_features:7,bias:false}"],
    ],
)
def test_overrides_change_a_copy(overrides):
    layer = build({"model": STACK}, overrides)[0]
    assert (layer.out_features, layer.bias) == (7, None)
    assert LINEAR["out_features"] == 3


def test_an_override_removes_a_key():
    assert len(build({"model": STACK}, ["~model._args_.1"])) == 1


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        (LINEAR, {"model.out_feature": 1}, "no such key. Did you mean 'model.out_features'"),
        (LINEAR, {"out_features": 1}, "Did you mean 'model.out_features'"),
        (LINEAR, ["model.in_features.x=1"], "no such key"),
        (LINEAR, ["model.in_features"], "has no value"),
        (LINEAR, ["model.in_features=1,5"], "decimal comma"),
        (LINEAR, ["model.in_features=wide"], "model.in_features is 'wide', but it must be a num"),
        (LINEAR, ["~model.in_features"], "model.in_features is missing"),
        (STACK, ["+model._args_.0.bais=1"], r"model._args_.0.bais is not an argument.*'bias'"),
        (LINEAR, ["model._target_=torch.nn.Linaer"], "model._target_: cannot import.*'Linear'"),
        (LINEAR, ["model._target_=nowhere.Net"], "No module named 'nowhere'.*user_dir"),
        (LINEAR, ["model._target_=torch.nn.LSTM"], "model.in_features is not an argument of LSTM"),
        (LINEAR, ["model._target_=torch.nn"], "not a class or a function"),
    ],
)
def test_a_mistake_is_named_by_its_key(model, overrides, message):
    with pytest.raises(ModelHealthError, match=message):
        build({"model": model}, overrides)


def test_a_component_is_chosen_by_name():
    config = {"models": {"generator": STACK, "critic": LINEAR}}
    assert isinstance(build(config, component="critic"), nn.Linear)
    with pytest.raises(ModelHealthError, match=r"component=.*models.generator"):
        build(config)
    with pytest.raises(ModelHealthError, match="no component 'judge'"):
        build(config, component="judge")


def test_an_error_in_the_constructor_keeps_its_traceback():
    write("code/broken.py", "def build(width):\n    return len(width)\n")
    with pytest.raises(TypeError, match="has no len") as caught:
        build({"_target_": "broken.build", "width": 1}, user_dir="code")
    assert not isinstance(caught.value, ModelHealthError)
    assert traceback.extract_tb(caught.tb)[-1].name == "build"


@pytest.mark.parametrize("file", ["nets.py", "nets/__init__.py"])
def test_two_user_dirs_keep_their_own_code(file):
    for name in "ab":
        write(f"{name}/{file}", "def build():\n    import sizes\n    return sizes.NAME, build\n")
        write(f"{name}/sizes.py", f"NAME = {name!r}")
    path = list(sys.path)
    built = [build({"_target_": "nets.build"}, user_dir=name) for name in "aba"]
    assert [name for name, _ in built] == ["a", "b", "a"]
    assert built[0][1] is built[2][1], "imported once"
    assert sys.path == path
    assert "nets" not in sys.modules


def test_a_module_of_the_same_name_that_the_test_imported_is_put_back(monkeypatch):
    write("tests/rival.py", "def build():\n    return 'test'")
    write("code/rival.py", "def build():\n    return 'user'")
    monkeypatch.syspath_prepend("tests")
    imported = __import__("rival")
    assert build({"_target_": "rival.build"}, user_dir="code") == "user"
    assert sys.modules.pop("rival") is imported


def test_a_user_dir_that_is_a_package_is_imported_by_name():
    write("src/zoo/__init__.py", "from .nets import build")
    write("src/zoo/nets.py", "def build():\n    return 1")
    assert build({"_target_": "zoo.build"}, user_dir="src/zoo") == 1
    with pytest.raises(ModelHealthError, match="user_dir 'zoo' is not a folder"):
        build(LINEAR, user_dir="zoo")


@pytest.mark.parametrize(
    "option",
    [
        {"_target_": "torch.optim.SGD", "lr": "1e-2"},
        {"_target_": "torch.optim.SGD", "lr": 0.01, "_partial_": True},
        partial(torch.optim.SGD, lr=0.01),
        lambda model: torch.optim.SGD(model.parameters(), lr=0.01),
    ],
)
def test_optimizers_and_schedulers(option):
    optimizer = optimizer_factory(option)(nn.Linear(2, 2))
    schedule = {"_target_": "torch.optim.lr_scheduler.LinearLR", "start_factor": 0.5}
    scheduler_factory(schedule)(optimizer)
    assert optimizer.param_groups[0]["lr"] == 0.005
