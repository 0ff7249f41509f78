"""Files named `*.modelhealth.*`."""

import pytest
import torch

from pytest_modelhealth import ModelHealthError, examine
from tests.support.configs import build, options_of, write

MODEL = '[model]\n_target_ = "torch.nn.Linear"\nin_features = 2\nout_features = 3\n'


def test_the_file_s_options_drive_the_run():
    write(
        "net.modelhealth.toml",
        'steps = "2"\nloss = "torch.nn.functional.cross_entropy"\n'
        'optimizer = {_target_ = "torch.optim.SGD", lr = 0.0}\n'
        'inputs = {_target_ = "pytest_modelhealth.synthetic.normal", shape = [5, 2]}\n'
        'targets = {_target_ = "pytest_modelhealth.synthetic.labels", shape = [5], classes = 3}\n'
        f"{MODEL}",
    )
    health = examine("net.modelhealth.toml", checks=[])
    assert health.loss.to_numpy().size == 2
    assert health.loss.min() == health.loss.max()
    assert health.prediction.shape == (5, 3)


@pytest.mark.parametrize(
    "loss",
    [
        "{_target_: torch.nn.L1Loss, reduction: sum}",
        "{_target_: torch.nn.functional.l1_loss, reduction: sum}",
    ],
)
def test_a_loss_is_a_class_or_a_function(loss):
    write("net.modelhealth.yaml", f"model: {{_target_: torch.nn.ReLU}}\nloss: {loss}\ncausal: yes")
    options = options_of("net.modelhealth.yaml")
    assert options["loss"](torch.ones(3), torch.zeros(3)) == 3
    assert options["causal"] is True


def test_the_model_may_be_another_config_with_overrides_and_code():
    write("lib/mine.py", "def build(width, depth):\n    return width, depth")
    write("checks/prod.yaml", "steps: 9999\nmodel: {_target_: mine.build, width: 512, depth: 48}")
    config = write(
        "checks/net.modelhealth.toml",
        """
        model = "prod.yaml"
        user_dir = "lib"
        steps = 2
        [overrides]
        model.width = 8
        "model.depth" = 4
        """,
    )
    assert build(config, {"model.depth": 2}) == (8, 2)
    options = options_of(config, {"steps": 5})
    assert options["steps"] == 5
    assert "overrides" not in options


def test_code_beside_the_file_imports_and_the_model_may_be_the_top_level():
    write("checks/mine.py", "def build(dropout):\n    return dropout")
    config = write("checks/a.modelhealth.yaml", "_target_: mine.build\ndropout: 0.5\nsteps: 2")
    assert build(config) == 0.5
    assert options_of(config)["steps"] == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"step = 2\n{MODEL}", "Unknown option 'step'. Did you mean 'steps'"),
        (f"steps = 0\n{MODEL}", "steps=0 is not valid"),
        (f"{MODEL}[optimizer]\nlr = 1", "optimizer has no _target_"),
        ("steps = 2", "names no model"),
        ("model = 3", "model must be a section"),
        ('model = "net.modelhealth.toml"', "leads back to this same file"),
    ],
)
def test_a_mistake_names_the_file(text, message):
    with pytest.raises(ModelHealthError, match=f"net.modelhealth.toml.*{message}"):
        options_of(write("net.modelhealth.toml", text))


def test_values_may_be_written_as_in_the_marker():
    write(
        "net.modelhealth.toml",
        'inputs = "synthetic.normal(5, 2)"\n'
        """allow = ['Allow("no-gradient", "pooler", reason="unused")']\n"""
        f"""watch = 'TensorTooLargeWatchpoint("weight", max_gt=-9)'\n{MODEL}""",
    )
    health = examine("net.modelhealth.toml")
    assert [finding.kind for finding in health.findings] == ["watchpoint"]
    assert "matches no layer (unused)" in health.notes[0].message
    assert health.stat("count", of="input", step=0).max() == 10


def test_quoted_numbers_in_a_list_are_numbers():
    write(
        "net.modelhealth.toml",
        'optimizer = {_target_ = "torch.optim.Adam", betas = ["0.5", "0.9"]}\n'
        'inputs = {_target_ = "pytest_modelhealth.synthetic.normal", shape = ["5", "2"]}\n'
        f"{MODEL}",
    )
    assert examine("net.modelhealth.toml").stat("count", of="input").max() == 10


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('inputs = "torch.randn(4, 2)"', "torch.randn is not one of the plugin's public names"),
        ('inputs = {_target_ = "synthetic.normal"}', "Write 'pytest_modelhealth.synthetic.normal'"),
        ('optimizer = {_target_ = "torch.optim.Adam", betas = "(0.9, 0.99)"}', "betas.*a list"),
    ],
)
def test_a_spelling_from_python_gets_the_one_that_works(line, message):
    write("net.modelhealth.toml", f"{line}\n{MODEL}")
    with pytest.raises(ModelHealthError, match=message):
        examine("net.modelhealth.toml")


def test_the_model_section_may_be_a_hugging_face_config():
    pytest.importorskip("transformers")
    write(
        "net.modelhealth.toml",
        'overrides = {n_layer = "1"}\n[model]\nmodel_type = "gpt2"\nn_embd = 16\nn_head = 2\n'
        "vocab_size = 50\n",
    )
    assert examine("net.modelhealth.toml", checks=()).grad_norm("h.*").layers == ("h.0",)


def test_an_option_with_no_effect_is_refused_with_the_file_s_name():
    write("net.modelhealth.toml", 'train = "python train.py"\nclip_norm = 1.0')
    with pytest.raises(ModelHealthError, match=r"net.modelhealth.toml: .*clip_norm"):
        examine("net.modelhealth.toml")
