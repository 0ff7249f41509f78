import sys
from pathlib import Path

import pytest

pytest.importorskip("hydra")

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from torch import nn

from pytest_modelhealth import ModelHealthError
from tests.support.configs import build, options_of, write

CONFIG = "conf/config.yaml"


@pytest.fixture(autouse=True)
def project(in_an_empty_project):
    write(
        CONFIG,
        """
        defaults:
          - model: linear
          - _self_
        width: 4
        data: ???
        logs: ${hydra:runtime.output_dir}/${unregistered:x}
        """,
    )
    write(
        "conf/model/linear.yaml",
        "_target_: torch.nn.Linear\nin_features: ${width}\nout_features: 2\nbias: no",
    )
    write("conf/model/plain.yaml", "_target_: builtins.dict\nname: a\nat: ${hydra:runtime.cwd}")


def test_defaults_and_interpolation():
    model = build(CONFIG)
    assert (model.in_features, model.bias) == (4, None)


@pytest.mark.parametrize("overrides", [["width=8"], {"width": 8}, {"model": {"in_features": 8}}])
def test_overrides_reach_interpolations(overrides):
    assert build(CONFIG, overrides).in_features == 8


@pytest.mark.filterwarnings("ignore:.*passed as text")
@pytest.mark.parametrize("value", ["it's 1,5\\", "3", 1e-3, None, [1, {"a": True}], nn.ReLU])
def test_a_group_is_chosen_and_any_value_survives(value):
    built = build(CONFIG, {"model": "plain", "model.name": value})
    assert built == {"name": value, "at": str(Path.cwd())}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["widht=8"], "no such key. Did you mean 'width'"),
        (["model=lineal"], "(?s)Could not find 'model/lineal'.*linear"),
        (["width=${nothing}"], "model.in_features cannot be resolved"),
        (["width=${data}"], "model.in_features"),
        (["width=[1"], "Hydra cannot compose"),
    ],
)
def test_mistakes(overrides, message):
    with pytest.raises(ModelHealthError, match=message):
        build(CONFIG, overrides)


def test_group_files_are_read_like_any_config():
    group = Path("conf/model/linear.yaml")
    text = group.read_text()
    group.write_text(text, encoding="utf-16")
    Path(CONFIG).rename("conf/MAIN.YML")
    assert build("conf/MAIN.YML").in_features == 4
    group.write_text(f"{text}\nbias: true")
    with pytest.raises(ModelHealthError, match=r"conf/model/linear.yaml, line 5: duplicate"):
        build("conf/MAIN.YML")
    group.write_text(text.replace("2", "2,5"))
    with pytest.raises(ModelHealthError, match=r"linear.yaml, line 3: 2,5 .*decimal comma"):
        build("conf/MAIN.YML")


def test_hydra_s_state_is_left_as_found():
    build(CONFIG)
    assert not GlobalHydra.instance().is_initialized()
    assert not HydraConfig.initialized()
    with initialize_config_dir(str(Path("conf").resolve()), version_base=None):
        own = GlobalHydra.instance().hydra
        build(CONFIG)
        assert GlobalHydra.instance().hydra is own
        composed = compose("config", ["width=6"])
    assert build(composed).in_features == 6


def test_an_option_file_may_compose_or_name_a_hydra_config():
    write("conf/a.modelhealth.yaml", "defaults: [{model: plain}]\noverrides: [model.name=b]")
    assert build("conf/a.modelhealth.yaml")["name"] == "b"
    write("b.modelhealth.yaml", f"model: {CONFIG}\nsteps: 5\nseed: ${{steps}}")
    assert build("b.modelhealth.yaml", ["width=3"]).in_features == 3
    assert options_of("b.modelhealth.yaml")["seed"] == 5


def test_a_mapping_interpolates_too():
    config = {"width": 2, "model": {"_target_": dict, "size": "${width}", "kind": nn.ReLU}}
    assert build(config, {"width": 5}) == {"size": 5, "kind": nn.ReLU}


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "hydra", None)
    with pytest.raises(ModelHealthError, match=r"pytest-modelhealth\[hydra\]"):
        build(CONFIG)


@pytest.mark.parametrize("convert", ["", "_convert_: partial", "_convert_: all"])
def test_sections_arrive_in_the_containers_that_hydra_gives(convert):
    from hydra.utils import instantiate
    from omegaconf import OmegaConf

    text = f"""
width: 3
model:
  _target_: types.SimpleNamespace
  sizes: {{hidden: "${{width}}"}}
  layers: [{{_target_: torch.nn.Tanh}}]
  inner: {{_target_: types.SimpleNamespace, sizes: [1]}}
  {convert}
"""

    def kinds(made):
        parts = made.sizes, made.layers, made.layers[0], made.inner.sizes
        return [(OmegaConf.is_config(one), isinstance(one, dict | list)) for one in parts]

    ours = build(write("config.yaml", text))
    assert kinds(ours) == kinds(instantiate(OmegaConf.create(text).model))
    assert ours.sizes.hidden == 3
